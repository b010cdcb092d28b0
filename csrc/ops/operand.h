// A tensor argument, read once and checked. It borrows from the tensor, which must outlive it.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <tuple>
#include <vector>

#include "core/job.h"
#include "ops/refusal.h"

namespace zogx::ops {

using torch::stable::Tensor;

// A tensor that the caller keeps alive. Counting a reference would cost more than all its checks.
struct Ref {
  AtenTensorHandle handle;

  Ref(AtenTensorHandle handle = nullptr) : handle(handle) {}
  Ref(const Tensor& tensor) : handle(tensor.get()) {}

  Tensor owned() const;
  int64_t dims() const;
  int32_t type() const;  // torch's code
};

using Tensors = std::vector<Ref>;
using MaybeTensor = std::optional<Ref>;
using Integers = std::vector<int64_t>;
using Reals = std::vector<double>;

constexpr int32_t kHost = -1;  // any other device is the index of a CUDA one

struct Name {
  const char* argument;
  int64_t index = -1;  // within the argument, if it is a list
};

struct Operand {
  Ref tensor;
  Name name;
  bool written;
  int32_t device;
  int32_t type;      // torch's code
  int32_t floating;  // its Dtype, or kDtypes for any other type
  int64_t width;     // of an element, in bytes
  char* data;
  int64_t size;
  int64_t extent;  // bytes from `data` to the end of the last element
  bool contiguous;
  int64_t dims;
  const int64_t* sizes;
  const int64_t* strides;

  Operand(Ref tensor, Name name, bool written);

  bool is_aligned() const { return reinterpret_cast<uintptr_t>(data) % width == 0; }
  // Whether it has the strides of a new tensor, even on its axes of length 1.
  bool is_row_major() const;
  // Whether it has the other's shape, after so many more axes.
  bool ends_like(const Operand& other, int64_t more) const {
    return dims == other.dims + more && std::equal(sizes + more, sizes + dims, other.sizes);
  }
  bool is_floating() const { return floating < kDtypes; }
  // Refuses all but the four floating types.
  Dtype dtype() const {
    if (!is_floating())
      refuse(name, " must be float32, float64, bfloat16 or float16; convert it with .float()");
    return Dtype(floating);
  }
  std::string describe() const;
};

// A new contiguous tensor.
class Fresh {
 public:
  Fresh(const Integers& sizes, Dtype dtype, int32_t device);
  // Of the shape, the type and the device of `like`.
  explicit Fresh(const Operand& like);

  template <class T>
  T* data() const {
    return static_cast<T*>(data_);
  }

  const Tensor tensor;

 private:
  void* data_;
};

// Asks Linux for huge pages, if the memory is large. Faults on small pages would take several
// times as long as a kernel takes to fill it.
void advise_huge_pages(void* data, int64_t bytes);

std::ostream& operator<<(std::ostream& stream, const Name& name);

}  // namespace zogx::ops
