// Hands a batch to the CPU's threads or to the CUDA library.
#pragma once

#include "cuda/launch.h"

namespace zogx::ops {

// The CUDA library is loaded from Python, and only where torch has CUDA. A null `launch` leaves
// `problem` as the reason that CUDA tensors are refused.
void set_cuda_backend(decltype(zogx_cuda_launch)* launch, const char* problem);

void require_backend(int32_t device);
void run_batch(const Job& job, const Batch& batch, int32_t device);

}  // namespace zogx::ops
