// Many members' layer norms and RMS norms, with a warp for each vector.
#include "cuda/kernels.h"
#include "cuda/reduce.h"

namespace zogx::cuda {
namespace {

constexpr int kVectors = kThreads / kWarp;

__global__ void __launch_bounds__(kThreads) norm_kernel(const __grid_constant__ NormJob job) {
  const int64_t vector = int64_t(blockIdx.x) * kVectors + threadIdx.x / kWarp;
  if (vector >= job.members * job.rows) return;
  const float* x = job.x + vector * job.width;
  const auto sum_of = [&](const auto& term) {
    float sum = 0;
    for (int64_t i = threadIdx.x % kWarp; i < job.width; i += kWarp) sum += term(x[i]);
    return warp_sum(sum);
  };
  const auto moments = job.moments(vector, sum_of);
  const int64_t first = vector / job.rows * job.width;
  for (int64_t i = threadIdx.x % kWarp; i < job.width; i += kWarp) {
    job.out[vector * job.width + i] = job.output(moments, x[i], first + i);
  }
}

}  // namespace

bool launch_norm(const NormJob& job, cudaStream_t stream) {
  const int64_t blocks = ceil_div(job.members * job.rows, kVectors);
  if (blocks > kMaxBlocks) return false;
  norm_kernel<<<int(blocks), kThreads, 0, stream>>>(job);
  return true;
}

}  // namespace zogx::cuda
