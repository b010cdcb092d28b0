// out = rule(in, sum of weight[k] * z[k]) for too few elements to fill the device.
//
// `slices` threads share a group. In each round every one of them sums a block of samples, and then
// the blocks' sums are added in order.
#include "cuda/finish.h"
#include "cuda/kernels.h"

namespace zogx::cuda {
namespace {

template <class C>
ZOGX_DEVICE Eight<C> block_sum(const SumsJob& job, uint32_t leaf, uint64_t element, int64_t begin) {
  const uint64_t key = job.noise.seed.get();
  const int count = int(smaller(kSampleBlock, job.noise.samples - begin));
  Eight<C> sum{};
  with_distribution(job.noise.distribution, [&](auto distribution) {
#pragma unroll 1
    for (int j = 0; j < count; ++j) {
      const C weight = C(job.weight(begin + j));
      if (weight == 0) continue;
      const Stream stream = job.noise.stream(key, begin + j, leaf);
      add_sample(sum, weight, draw<decltype(distribution)>(stream, element));
    }
  });
  return sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    small_sums_kernel(const __grid_constant__ Table<SumsJob> table, int slices) {
  using C = Compute<T>;
  __shared__ Eight<C> partial[kThreads];  // [slice][group]
  __shared__ C totals[kThreads * kGroup];
  const SumsJob& job = table.job;
  const Share share = table.share();
  const Piece& piece = share.piece;
  const int groups = kThreads / slices, group = threadIdx.x % groups, slice = threadIdx.x / groups;
  const int64_t start = int64_t(share.block) * groups * kGroup - piece.first % kGroup;
  const int elements = int(smaller(groups * kGroup, piece.size - start));
  const int64_t sample_blocks = ceil_div(job.noise.samples, kSampleBlock);

  for (int64_t done = 0; done < sample_blocks; done += slices) {
    const int present = int(smaller(slices, sample_blocks - done));
    if (slice < present && group * kGroup < elements) {
      partial[threadIdx.x] = block_sum<C>(job, piece.leaf, piece.first + start + group * kGroup,
                                          (done + slice) * kSampleBlock);
    }
    __syncthreads();
    for (int e = threadIdx.x; e < elements; e += kThreads) {
      C total = done == 0 ? C(-0.0) : totals[e];  // -0 + s is s, whatever s is
      for (int s = 0; s < present; ++s) total += partial[s * groups + e / kGroup].at[e % kGroup];
      totals[e] = total;
    }
    __syncthreads();
  }
#pragma unroll 1
  for (int e = threadIdx.x; e < elements; e += kThreads) {
    finish_element<T>(job, share, start + e, totals[e]);
  }
}

}  // namespace

bool launch_small_sums(const SumsJob& job, const Batch& batch, int slices, cudaStream_t stream) {
  const auto blocks_for = [&](const Piece& piece) {
    return ceil_div(count_runs<kGroup>(piece), kThreads / slices);
  };
  bool fits = false;
  with_dtype(batch.dtype, [&](auto type) {
    using T = decltype(type);
    fits = plan<T>(job, batch, blocks_for, [&](const Table<SumsJob>& table) {
      small_sums_kernel<T><<<table.blocks(), kThreads, 0, stream>>>(table, slices);
    });
  });
  return fits;
}

}  // namespace zogx::cuda
