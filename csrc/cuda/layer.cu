// Many members' small layers. Neighbouring threads read neighbouring weights in either layout.
#include "cuda/kernels.h"

namespace zogx::cuda {
namespace {

constexpr int kLayerThreads = 256;
constexpr int kSharing = 8;  // threads for one output, where its weights are contiguous

template <int kThreadsEach>
__global__ void __launch_bounds__(kLayerThreads)
    layer_kernel(const __grid_constant__ LayerJob job) {
  const uint32_t thread = blockIdx.x * kLayerThreads + threadIdx.x;
  const uint32_t index = thread / kThreadsEach, part = thread % kThreadsEach;
  const bool exists = index < job.members * job.rows * job.outputs;
  const uint32_t vector = index / uint32_t(job.outputs), j = index % uint32_t(job.outputs);
  const uint32_t m = vector / uint32_t(job.rows), r = vector % uint32_t(job.rows);

  float sum = 0;
  if (exists) {
    const float* x = job.x.data + m * job.x.member + r * job.x.row;
    const float* weight = job.weight.data + m * job.weight.member + j * job.weight.column;
#pragma unroll 4
    for (int64_t i = part; i < job.inputs; i += kThreadsEach) {
      sum = fused(x[i * job.x.column], weight[i * job.weight.row], sum);
    }
  }
  ZOGX_UNROLL
  for (int gap = kThreadsEach / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
  if (!exists || part != 0) return;
  const Stacked& bias = job.bias;
  if (bias.data) sum += bias.data[m * bias.member + r * bias.row + j * bias.column];
  job.out[index] = sum;
}

}  // namespace

bool launch_layer(const LayerJob& job, cudaStream_t stream) {
  const int64_t outputs = job.members * job.rows * job.outputs;
  if (outputs > INT32_MAX) return false;  // threads count in 32 bits
  if (job.weight.row == 1 && job.inputs >= 2 * kSharing && outputs <= INT32_MAX / kSharing) {
    const int blocks = int(ceil_div(outputs * kSharing, kLayerThreads));
    layer_kernel<kSharing><<<blocks, kLayerThreads, 0, stream>>>(job);
  } else {
    layer_kernel<1><<<int(ceil_div(outputs, kLayerThreads)), kLayerThreads, 0, stream>>>(job);
  }
  return true;
}

}  // namespace zogx::cuda
