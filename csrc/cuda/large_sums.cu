// out = rule(in, sum of weight[k] * z[k]) for many elements: a thread takes all of their samples.
#include "cuda/finish.h"
#include "cuda/kernels.h"
#include "cuda/line.h"

namespace zogx::cuda {
namespace {

// In the order that the format fixes. The total of the earlier blocks of samples waits in shared
// memory, so that a job with one block pays no registers for it.
template <class D, class C>
ZOGX_DEVICE void weighted_sums(const SumsJob& job, uint64_t key, uint32_t leaf, uint64_t first,
                               Lines<C>& earlier, Eight<C> (&sums)[kThreadGroups]) {
  const uint32_t last = uint32_t(job.noise.samples - 1);
#pragma unroll
  for (int g = 0; g < kThreadGroups; ++g) sums[g] = {};
#pragma unroll 1
  for (uint32_t k = 0;; ++k) {
    if (const C weight = C(job.weight(k)); weight != 0) {
      draw_line<D>(job.noise.stream(key, k, leaf), first,
                   [&](int g, const Eight<float>& z) { add_sample(sums[g], weight, z); });
    }
    if (k != last && k % kSampleBlock != kSampleBlock - 1) continue;
    if (k >= kSampleBlock) {
#pragma unroll
      for (int g = 0; g < kThreadGroups; ++g) sums[g] = earlier.own(g) + sums[g];
    }
    if (k == last) return;
#pragma unroll
    for (int g = 0; g < kThreadGroups; ++g) earlier.own(g) = sums[g], sums[g] = {};
  }
}

// With four blocks on a multiprocessor, sm_120 would spill a few of fp32's registers.
#if __CUDA_ARCH__ >= 1200
constexpr int kFloatBlocks = 3;
#else
constexpr int kFloatBlocks = 4;
#endif

template <class T, class D>
__global__ void __launch_bounds__(kThreads,
                                  sizeof(T) == 8 ? 2 : (sizeof(T) == 4 ? kFloatBlocks : 4))
    large_sums_kernel(const __grid_constant__ Table<SumsJob> table) {
  using C = Compute<T>;
  __shared__ Lines<C> totals;
  const SumsJob& job = table.job;
  const Share share = table.share();
  const Piece& piece = share.piece;
  const uint64_t key = job.noise.seed.get();
  const int64_t first_line = int64_t(share.block) * kBlockLines;
  const Line line(piece, first_line + own_line());
  const int64_t start = line.start + own_offset();
  const bool present = line.start < piece.size;

  if (present) {
    Eight<T> x[kThreadGroups] = {};  // loaded early, so that the draws hide the latency
    if (line.whole && piece.in) {
#pragma unroll
      for (int g = 0; g < kThreadGroups; ++g) {
        x[g] = load(static_cast<const T*>(piece.in) + start + g * kGroupStride);
      }
    }
    Eight<C> sums[kThreadGroups];
    weighted_sums<D>(job, key, piece.leaf, piece.first + line.start, totals, sums);
    if (line.whole) {
      with_rule<C>(job, [&](auto rule) {
#pragma unroll
        for (int g = 0; g < kThreadGroups; ++g) {
          finish_group(rule, piece, key, start + g * kGroupStride, x[g], sums[g]);
        }
      });
    } else {
#pragma unroll
      for (int g = 0; g < kThreadGroups; ++g) totals.own(g) = sums[g];
    }
  }

  if (!__syncthreads_or(present && !line.whole)) return;
#pragma unroll 1
  for (int l = 0; l < kBlockLines; ++l) {
    const Line other(piece, first_line + l);
    if (other.start >= piece.size) break;
    if (!other.whole) finish_element<T>(job, share, other.start + threadIdx.x, totals.element(l));
  }
}

}  // namespace

bool launch_large_sums(const SumsJob& job, const Batch& batch, cudaStream_t stream) {
  const auto blocks_for = [](const Piece& piece) {
    return ceil_div(count_runs<kLine>(piece), kBlockLines);
  };
  bool fits = false;
  with_dtype(batch.dtype, [&](auto type) {
    with_distribution(job.noise.distribution, [&](auto distribution) {
      using T = decltype(type);
      using D = decltype(distribution);
      fits = plan<T>(job, batch, blocks_for, [&](const Table<SumsJob>& table) {
        large_sums_kernel<T, D><<<table.blocks(), kThreads, 0, stream>>>(table);
      });
    });
  });
  return fits;
}

}  // namespace zogx::cuda
