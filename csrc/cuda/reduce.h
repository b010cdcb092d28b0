// Sums over the threads of a warp or of a block.
#pragma once

#include "cuda/table.h"

namespace zogx::cuda {

constexpr int kWarp = 32;
constexpr int kMostThreads = 1024;

template <class C>
ZOGX_DEVICE C warp_sum(C value) {
#pragma unroll
  for (int gap = kWarp / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(~0u, value, gap);
  return value;
}

// All threads of a block of whole warps call it, and all get the sum.
template <class C>
ZOGX_DEVICE C block_sum(C value) {
  __shared__ C sums[kMostThreads / kWarp];
  value = warp_sum(value);
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  const uint32_t lane = threadIdx.x % kWarp;
  return warp_sum(lane < blockDim.x / kWarp ? sums[lane] : C(0));
}

}  // namespace zogx::cuda
