// Makes zogx's operators take every tensor for one on cuda:0. These functions of torch's stable C
// interface replace torch's own if they are loaded globally before zogx is. Torch does not call
// them itself, so its operators go on working in the same memory, as CPU tensors.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <dlfcn.h>

#include <cstddef>

extern "C" {

void ptx_add_buffer(const void* begin, size_t size);
void ptx_clear_buffers();

// An operator takes all its addresses, and then launches. Its kernels may touch no other storage.
static bool launched;

AOTITorchError torch_get_mutable_data_ptr(AtenTensorHandle tensor, void** data) {
  int64_t offset, size;
  int32_t type;
  if (aoti_torch_get_data_ptr(tensor, data) || aoti_torch_get_storage_offset(tensor, &offset) ||
      aoti_torch_get_storage_size(tensor, &size) || aoti_torch_get_dtype(tensor, &type)) {
    return AOTI_TORCH_FAILURE;
  }
  if (launched) ptx_clear_buffers();
  launched = false;
  ptx_add_buffer(static_cast<char*>(*data) - offset * aoti_torch_dtype_element_size(type), size);
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError torch_get_const_data_ptr(AtenTensorHandle tensor, const void** data) {
  return torch_get_mutable_data_ptr(tensor, const_cast<void**>(data));
}

AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  launched = true;
  *stream = nullptr;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_get_device_type(AtenTensorHandle, int32_t* type) {
  *type = aoti_torch_device_type_cuda();
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_get_device_index(AtenTensorHandle, int32_t* index) {
  *index = 0;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_empty_strided(int64_t dims, const int64_t* sizes, const int64_t* strides,
                                        int32_t type, int32_t, int32_t, AtenTensorHandle* made) {
  static const auto torchs = reinterpret_cast<decltype(&aoti_torch_empty_strided)>(
      dlsym(RTLD_NEXT, "aoti_torch_empty_strided"));
  return torchs(dims, sizes, strides, type, aoti_torch_device_type_cpu(), -1, made);
}

AOTITorchError aoti_torch_create_device_guard(int32_t, DeviceGuardHandle* guard) {
  *guard = nullptr;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_delete_device_guard(DeviceGuardHandle) { return AOTI_TORCH_SUCCESS; }

}  // extern "C"
