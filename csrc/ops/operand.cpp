#include "ops/operand.h"

namespace zogx::ops {
namespace {

// Torch's codes, fetched once: each is a call into its library.
struct Codes {
  int32_t strided = aoti_torch_layout_strided();
  int32_t cpu = aoti_torch_device_type_cpu();
  int32_t cuda = aoti_torch_device_type_cuda();
  int32_t dtypes[kDtypes] = {aoti_torch_dtype_float32(), aoti_torch_dtype_float64(),
                             aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float16()};
  const char* names[kDtypes] = {"float32", "float64", "bfloat16", "float16"};
};

const Codes& codes() {
  static const Codes found;
  return found;
}

template <class T>
T get(AOTITorchError (*getter)(AtenTensorHandle, T*), const Tensor& tensor, const Name& name) {
  T value;
  if (getter(tensor.get(), &value) != AOTI_TORCH_SUCCESS) {
    refuse(name, " has no plain memory for the kernels to use; pass an ordinary dense tensor");
  }
  return value;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Name& name) {
  if (name.index >= 0) stream << "tensor " << name.index << " of ";
  return stream << name.argument;
}

Operand::Operand(const Tensor& tensor, Name name, bool written) : name(name), written(written) {
  if (get(aoti_torch_get_layout, tensor, name) != codes().strided) {
    refuse(name, " is sparse or otherwise not strided; convert it with .to_dense()");
  }
  const int32_t kind = get(aoti_torch_get_device_type, tensor, name);
  if (kind != codes().cpu && kind != codes().cuda) {
    refuse(name, " is on a device without zogx kernels; move it to the CPU or a CUDA device");
  }
  device = kind == codes().cpu ? kHost : get(aoti_torch_get_device_index, tensor, name);
  type = get(aoti_torch_get_dtype, tensor, name);
  width = int64_t(aoti_torch_dtype_element_size(type));
  dims = get(aoti_torch_get_dim, tensor, name);
  sizes = get(aoti_torch_get_sizes, tensor, name);
  strides = get(aoti_torch_get_strides, tensor, name);

  size = 1;
  contiguous = true;
  int64_t last = 0;
  for (int64_t axis = dims - 1; axis >= 0; --axis) {
    contiguous &= sizes[axis] == 1 || strides[axis] == size;
    size *= sizes[axis];
    last += (sizes[axis] - 1) * strides[axis];
  }
  if (size == 0) {
    data = nullptr;
    extent = 0;
    contiguous = true;
    return;
  }
  extent = (last + 1) * width;
  const int64_t needed = get(aoti_torch_get_storage_offset, tensor, name) * width + extent;
  if (const int64_t held = get(aoti_torch_get_storage_size, tensor, name); held < needed) {
    refuse(name, " needs ", needed, " bytes of storage and has ", held,
           "; if it is sharded or offloaded, gather it first");
  }
  const void* address = written ? get(torch_get_mutable_data_ptr, tensor, name)
                                : get(torch_get_const_data_ptr, tensor, name);
  data = static_cast<char*>(const_cast<void*>(address));
  if (!data) refuse(name, " has no memory; pass an ordinary dense tensor");
  if (device != kHost && !is_aligned()) {
    refuse(name, " starts at an address that is no multiple of ", width, "; pass a .clone() of it");
  }
}

Dtype Operand::dtype() const {
  for (int i = 0; i < kDtypes; ++i) {
    if (type == codes().dtypes[i]) return Dtype(i);
  }
  refuse(name, " must be float32, float64, bfloat16 or float16; convert it with .float()");
}

std::string Operand::describe() const {
  std::ostringstream text;
  text << codes().names[int(dtype())] << " of shape [";
  for (int64_t axis = 0; axis < dims; ++axis) text << (axis ? ", " : "") << sizes[axis];
  text << "] on " << (device == kHost ? "cpu" : "cuda:" + std::to_string(device));
  return text.str();
}

}  // namespace zogx::ops
