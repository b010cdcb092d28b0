// Adds the members' low-rank terms to a layer's output.
//
// A block takes a few vectors of one direction, with a warp for each. It draws a tile of the
// factors into shared memory, from where all of its warps read them. A wide output is cut into
// spans, whose blocks each compute the dot products again.
#include "cuda/group.h"
#include "cuda/kernels.h"
#include "cuda/reduce.h"

namespace zogx::cuda {
namespace {

constexpr int kVectors = 8;
constexpr int kLayerThreads = kVectors * kWarp;
constexpr int kFactorTile = kLayerThreads * kGroup;  // five take 40 of a block's 48 KB
constexpr int kSpan = 4 * kFactorTile;

// The whole block writes `count` draws from `element` on.
ZOGX_DEVICE void draw_tile(const Stream& stream, uint64_t element, int count, float* to) {
  const int skip = int(element % kGroup);
#pragma unroll 1
  for (int at = int(threadIdx.x) * kGroup - skip; at < count; at += kFactorTile) {
    Eight<float> z;
    with_distribution(stream.distribution, [&](auto distribution) {
      z = draw<decltype(distribution)>(stream, element + at);
    });
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (uint32_t(at + i) < uint32_t(count)) to[at + i] = z.at[i];
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kLayerThreads)
    low_rank_layer_kernel(const __grid_constant__ LowRankLayerJob job, uint32_t spans) {
  using C = Compute<T>;
  __shared__ float z[kMostFusedRank + 1][kFactorTile];
  const auto block = job.block(blockIdx.x / spans, kVectors);
  if (block.begin >= block.end) return;
  const int64_t vector = block.begin + threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp, terms = job.terms();
  const bool exists = vector < block.end;

  C weights[kMostFusedRank + 1] = {};
#pragma unroll 1
  for (int64_t start = 0; start < job.inputs; start += kFactorTile) {
    const int count = int(smaller(kFactorTile, job.inputs - start));
#pragma unroll 1
    for (int j = 0; j < job.rank; ++j) {
      draw_tile(job.input_stream(block.sample), j * job.inputs + start, count, z[j]);
    }
    __syncthreads();
#pragma unroll 4
    for (int i = lane; exists && i < count; i += kWarp) {
      const C x = widen(static_cast<const T*>(job.x)[vector * job.inputs + start + i]);
#pragma unroll
      for (int j = 0; j < kMostFusedRank; ++j) {
        if (j < job.rank) weights[j] = fused(x, C(z[j][i]), weights[j]);
      }
    }
    __syncthreads();
  }
  const C sign = job.is_negative(block, vector) ? -1 : 1;
#pragma unroll
  for (int j = 0; j <= kMostFusedRank; ++j) {
    weights[j] = sign * (j < job.rank ? C(job.scale) * warp_sum(weights[j]) : C(job.bias_scale));
  }

  const int64_t first = int64_t(blockIdx.x % spans) * kSpan;
#pragma unroll 1
  for (int64_t start = first; start < smaller(first + kSpan, job.outputs); start += kFactorTile) {
    const int count = int(smaller(kFactorTile, job.outputs - start));
#pragma unroll 1
    for (int j = 0; j < terms; ++j) {
      draw_tile(job.output_stream(block.sample, j), job.output_offset(j) + start, count, z[j]);
    }
    __syncthreads();
#pragma unroll 4
    for (int i = lane; exists && i < count; i += kWarp) {
      T& out = static_cast<T*>(job.out)[vector * job.outputs + start + i];
      C y = widen(out);
#pragma unroll
      for (int j = 0; j <= kMostFusedRank; ++j) {
        if (j < terms) y = fused(weights[j], C(z[j][i]), y);
      }
      narrow(y, out);
    }
    __syncthreads();
  }
}

}  // namespace

bool launch_low_rank_layer(const LowRankLayerJob& job, cudaStream_t stream) {
  const int64_t spans = ceil_div(job.outputs, kSpan), blocks = job.blocks(kVectors) * spans;
  if (blocks > kMaxBlocks) return false;
  with_dtype(job.dtype, [&](auto type) {
    using T = decltype(type);
    low_rank_layer_kernel<T><<<int(blocks), kLayerThreads, 0, stream>>>(job, uint32_t(spans));
  });
  return true;
}

}  // namespace zogx::cuda
