// A tensor argument, read once and checked. It borrows from the tensor, which must outlive it.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "core/job.h"
#include "ops/refusal.h"

namespace zogx::ops {

using torch::stable::Tensor;
using Tensors = std::vector<Tensor>;
using MaybeTensor = std::optional<Tensor>;
using Integers = std::vector<int64_t>;

constexpr int32_t kHost = -1;  // any other device is the index of a CUDA one

struct Name {
  const char* argument;
  int64_t index = -1;  // within the argument, if it is a list
};

struct Operand {
  Name name;
  bool written;
  int32_t device;
  int32_t type;   // torch's code
  int64_t width;  // of an element, in bytes
  char* data;
  int64_t size;
  int64_t extent;  // bytes from `data` to the end of the last element
  bool contiguous;
  int64_t dims;
  const int64_t* sizes;
  const int64_t* strides;

  Operand(const Tensor& tensor, Name name, bool written);

  bool is_aligned() const { return reinterpret_cast<uintptr_t>(data) % width == 0; }
  // Refuses all but the four floating types.
  Dtype dtype() const;
  std::string describe() const;
};

std::ostream& operator<<(std::ostream& stream, const Name& name);

}  // namespace zogx::ops
