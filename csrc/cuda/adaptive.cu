// What the strategies with one sigma for each element need: their points, and their two sums.
#include "cuda/finish.h"
#include "cuda/kernels.h"
#include "cuda/place.h"

namespace zogx::cuda {
namespace {

// Threads run over a piece's groups, and then over the samples.
template <class T>
__global__ void __launch_bounds__(kThreads)
    points_by_element_kernel(const __grid_constant__ Table<PointsJob> table) {
  using C = Compute<T>;
  const PointsJob& job = table.job;
  const Share share = table.share();
  const Piece& piece = share.piece;
  const uint64_t groups = count_runs<kGroup>(piece);
  const uint64_t number = uint64_t(share.block) * kThreads + threadIdx.x;
  const int64_t k = number < groups ? 0 : number / groups;
  if (k >= job.noise.samples) return;
  const Place place(piece, number - k * groups);
  const T* in = static_cast<const T*>(piece.in);
  const C* sigmas = static_cast<const C*>(piece.sigmas());

  Eight<C> x{}, sigma{};
  if (place.whole) {
    x = widen_all(load(in + place.start));
    sigma = load(sigmas + place.start);
  } else {
    each_inside(piece, place, [&](int i, int64_t index) {
      x.at[i] = widen(in[share.locate(kIn, index)]);
      sigma.at[i] = sigmas[index];
    });
  }
  const Eight<float> z = draw_group(job.noise, job.noise.seed.get(), k, piece, place);
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    const int64_t row = job.row(k, side);
    if (row < 0) continue;
    T* out = static_cast<T*>(piece.out) + row * piece.point_stride;
    const Eight<C> y = group_of(
        [&](int i) { return fused(side ? -sigma.at[i] : sigma.at[i], C(z.at[i]), x.at[i]); });
    if (place.whole) {
      store(out + place.start, narrow_all<T>(y));
    } else {
      each_inside(piece, place,
                  [&](int i, int64_t index) { narrow(y.at[i], out[share.locate(kOut, index)]); });
    }
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads)
    both_sums_kernel(const __grid_constant__ Table<SumsJob> table) {
  const SumsJob& job = table.job;
  const Share share = table.share();
  const Piece& piece = share.piece;
  const Place place(piece, int64_t(share.block) * kThreads + threadIdx.x);
  if (place.start >= piece.size) return;
  const uint64_t key = job.noise.seed.get();
  const int64_t samples = job.noise.samples;

  Eight<C> total{}, squares{};
#pragma unroll 1
  for (int64_t begin = 0; begin < samples; begin += kSampleBlock) {
    Eight<C> first{}, second{};
#pragma unroll 1
    for (int64_t k = begin; k < smaller(begin + kSampleBlock, samples); ++k) {
      const C a = C(job.weight(k)), b = C(job.weight(samples + k));
      if (a == 0 && b == 0) continue;
      const Eight<float> z = draw_group(job.noise, key, k, piece, place);
      add_sample(first, a, z);
      second = group_of([&](int i) { return fused(b, C(z.at[i]) * C(z.at[i]), second.at[i]); });
    }
    total = begin ? total + first : first;
    squares = begin ? squares + second : second;
  }

  C *out = static_cast<C*>(piece.out), *other = static_cast<C*>(piece.squares());
  if (place.whole) {
    store(out + place.start, total);
    store(other + place.start, squares);
  } else {
    each_inside(piece, place, [&](int i, int64_t index) {
      out[share.locate(kOut, index)] = total.at[i];
      other[index] = squares.at[i];
    });
  }
}

}  // namespace

bool launch_points_by_element(const PointsJob& job, const Batch& batch, cudaStream_t stream) {
  const auto blocks_for = [&](const Piece& piece) {
    return ceil_div(count_runs<kGroup>(piece) * job.noise.samples, kThreads);
  };
  bool fits = false;
  with_dtype(batch.dtype, [&](auto type) {
    using T = decltype(type);
    fits = plan<T>(job, batch, blocks_for, [&](const Table<PointsJob>& table) {
      points_by_element_kernel<T><<<table.blocks(), kThreads, 0, stream>>>(table);
    });
  });
  return fits;
}

bool launch_both_sums(const SumsJob& job, const Batch& batch, cudaStream_t stream) {
  const auto blocks_for = [](const Piece& piece) {
    return ceil_div(count_runs<kGroup>(piece), kThreads);
  };
  const auto launch = [&](auto type) {
    using C = decltype(type);
    return plan<C>(job, batch, blocks_for, [&](const Table<SumsJob>& table) {
      both_sums_kernel<C><<<table.blocks(), kThreads, 0, stream>>>(table);
    });
  };
  return batch.dtype == Dtype::kFloat64 ? launch(double{}) : launch(float{});
}

}  // namespace zogx::cuda
