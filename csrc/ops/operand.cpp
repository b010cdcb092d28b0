#include "ops/operand.h"

#include <sys/mman.h>

namespace zogx::ops {
namespace {

// Torch's codes, fetched once: each is a call into its library.
struct Codes {
  int32_t strided = aoti_torch_layout_strided();
  int32_t cpu = aoti_torch_device_type_cpu();
  int32_t cuda = aoti_torch_device_type_cuda();
  int32_t dtypes[kDtypes] = {aoti_torch_dtype_float32(), aoti_torch_dtype_float64(),
                             aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float16()};
  int64_t widths[kDtypes] = {4, 8, 2, 2};
  const char* names[kDtypes] = {"float32", "float64", "bfloat16", "float16"};
};

const Codes codes;

template <class T>
T get(AOTITorchError (*getter)(AtenTensorHandle, T*), Ref tensor, const Name& name) {
  T value;
  if (getter(tensor.handle, &value) != AOTI_TORCH_SUCCESS) {
    refuse(name, " has no plain memory for the kernels to use; pass an ordinary dense tensor");
  }
  return value;
}

AtenTensorHandle allocate(const Integers& sizes, int32_t type, int32_t device) {
  Integers strides(sizes.size(), 1);
  for (size_t axis = sizes.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<int64_t>(sizes[axis - 1], 1);
  }
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(int64_t(sizes.size()), sizes.data(), strides.data(), type,
                               device == kHost ? codes.cpu : codes.cuda, device,
                               &handle) != AOTI_TORCH_SUCCESS) {
    throw OutOfMemory(device == kHost);
  }
  return handle;
}

}  // namespace

Tensor Ref::owned() const { return Tensor(get(aoti_torch_new_tensor_handle, *this, {"a tensor"})); }
int64_t Ref::dims() const { return get(aoti_torch_get_dim, *this, {"a tensor"}); }
int32_t Ref::type() const { return get(aoti_torch_get_dtype, *this, {"a tensor"}); }

Fresh::Fresh(const Integers& sizes, Dtype dtype, int32_t device)
    : tensor(allocate(sizes, codes.dtypes[int(dtype)], device)),
      data_(get(torch_get_mutable_data_ptr, tensor, {"a new tensor"})) {
  int64_t bytes = codes.widths[int(dtype)];
  for (const int64_t size : sizes) bytes *= size;
  if (device == kHost) advise_huge_pages(data_, bytes);
}

Fresh::Fresh(const Operand& like)
    : tensor(allocate({like.sizes, like.sizes + like.dims}, like.type, like.device)),
      data_(get(torch_get_mutable_data_ptr, tensor, {"a new tensor"})) {
  if (like.device == kHost) advise_huge_pages(data_, like.size * like.width);
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  if (uintptr_t(bytes) < 2 * kPage) return;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kPage - 1) / kPage * kPage;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) / kPage * kPage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // it may decline
#endif
}

std::ostream& operator<<(std::ostream& stream, const Name& name) {
  if (name.index >= 0) stream << "tensor " << name.index << " of ";
  return stream << name.argument;
}

Operand::Operand(Ref tensor, Name name, bool written)
    : tensor(tensor), name(name), written(written) {
  if (get(aoti_torch_get_layout, tensor, name) != codes.strided) {
    refuse(name, " is sparse or otherwise not strided; convert it with .to_dense()");
  }
  const int32_t kind = get(aoti_torch_get_device_type, tensor, name);
  if (kind != codes.cpu && kind != codes.cuda) {
    refuse(name, " is on a device without zogx kernels; move it to the CPU or a CUDA device");
  }
  device = kind == codes.cpu ? kHost : get(aoti_torch_get_device_index, tensor, name);
  type = get(aoti_torch_get_dtype, tensor, name);
  floating = int32_t(std::find(codes.dtypes, codes.dtypes + kDtypes, type) - codes.dtypes);
  width = is_floating() ? codes.widths[floating] : int64_t(aoti_torch_dtype_element_size(type));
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

bool Operand::is_row_major() const {
  int64_t stride = 1;
  for (int64_t axis = dims - 1; axis >= 0; stride *= sizes[axis--]) {
    if (strides[axis] != stride) return false;
  }
  return true;
}

std::string Operand::describe() const {
  std::ostringstream text;
  text << codes.names[int(dtype())] << " of shape [";
  for (int64_t axis = 0; axis < dims; ++axis) text << (axis ? ", " : "") << sizes[axis];
  text << "] on " << (device == kHost ? "cpu" : "cuda:" + std::to_string(device));
  return text.str();
}

}  // namespace zogx::ops
