// A call's seed, scale and weights, where the kernels of one device can read them.
#pragma once

#include "ops/call.h"

namespace zogx::ops {

void check_numbers(const Call& call);

// Numbers on the host travel inside the job where they fit, and those on the device are read
// there. So nothing waits for a GPU unless a number is on one and its tensors are not.
struct Numbers {
  Numbers(const Call& call, int32_t device);

  int32_t device;
  Job job;

 private:
  template <class T>
  const T* place(const Tensor& tensor, T* room, int64_t capacity);

  Tensors kept_;
};

}  // namespace zogx::ops
