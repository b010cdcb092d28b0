// out = in + scale * z: noise, perturb and stack.
#include "cuda/kernels.h"
#include "cuda/line.h"

namespace zogx::cuda {
namespace {

// The k-th low-rank noise of the group from `element` on, which may reach past the matrix.
ZOGX_DEVICE Eight<float> multiply_factors(const Factors& f, int64_t k, uint64_t element) {
  const int64_t row = element / uint64_t(f.columns), column = element - row * f.columns;
  const bool in_one_row = f.columns % kGroup == 0 && reinterpret_cast<uintptr_t>(f.right) % 16 == 0;
  Eight<float> z = group_of([](int) { return -0.0f; });  // adding it changes no product
#pragma unroll 1
  for (int64_t term = k * f.rank; term < (k + 1) * f.rank && row < f.rows; ++term) {
    const float* left = f.left + term * f.rows;
    const float* right = f.right + term * f.columns;
    if (in_one_row) {
      const float a = left[row];
      const Eight<float> b = load(right + column);
      z = group_of([&](int i) { return fused(a, b.at[i], z.at[i]); });
      continue;
    }
    int32_t r = int32_t(row), c = int32_t(column);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      z.at[i] = fused(left[r], right[c], z.at[i]);
      if (++c == f.columns) {
        c = 0;
        r += r + 1 < f.rows;
      }
    }
  }
  return group_of([&](int i) { return z.at[i] * f.scale; });
}

// Stands in for the input of a job that reads none: adding -0 changes not even a zero's sign.
template <class T>
ZOGX_DEVICE T negative_zero() {
  T zero;
  narrow(Compute<T>(-0.0), zero);
  return zero;
}

// A line of one sample. Items run over the samples too, so that many points of a small tensor still
// fill the blocks.
struct Item {
  int64_t k;
  Line line;
};

template <class T, class D>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 4)
    points_kernel(const __grid_constant__ Table<PointsJob> table) {
  using C = Compute<T>;
  __shared__ Lines<float> draws;
  __shared__ Item items[kBlockLines];
  const PointsJob& job = table.job;
  const Share share = table.share();
  const Piece& piece = share.piece;
  const T* in = static_cast<const T*>(piece.in);
  const auto out = [&](int64_t row) {
    return static_cast<T*>(piece.out) + row * piece.point_stride;
  };
  const C scale = C(job.scale.get());

  const uint64_t lines = count_runs<kLine>(piece);
  const uint64_t number = uint64_t(share.block) * kBlockLines + own_line();
  const int64_t k = number < lines ? 0 : number / lines;
  const bool present = k < job.noise.samples;
  const Line line(piece, number - k * lines);
  const int64_t start = line.start + own_offset();

  if (present) {
    // All loads are issued before the first draw, so that the arithmetic hides their latency.
    Eight<T> x[kThreadGroups];
#pragma unroll
    for (int g = 0; g < kThreadGroups; ++g) {
      x[g] = line.whole && in ? load(in + start + g * kGroupStride)
                              : group_of([](int) { return negative_zero<T>(); });
    }
    Eight<float> z[kThreadGroups];
    if constexpr (std::is_same_v<D, Factors>) {
#pragma unroll
      for (int g = 0; g < kThreadGroups; ++g) {
        z[g] = multiply_factors(job.factors, k, piece.first + start + g * kGroupStride);
      }
    } else {
      draw_line<D>(
          job.noise.stream(job.noise.seed.get(), k, piece.leaf), piece.first + line.start,
          [&](int g, const Eight<float>& drawn) { z[g] = looked_up<D>(job.noise, drawn); });
    }
    if (line.whole) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int64_t row = job.row(k, side);
        if (row < 0) continue;
#pragma unroll
        for (int g = 0; g < kThreadGroups; ++g) {
          const Eight<C> wide = widen_all(x[g]);
          store(out(row) + start + g * kGroupStride, narrow_all<T>(group_of([&](int i) {
                  return fused(side ? -scale : scale, C(z[g].at[i]), wide.at[i]);
                })));
        }
      }
    } else {
#pragma unroll
      for (int g = 0; g < kThreadGroups; ++g) draws.own(g) = z[g];
    }
  }

  if (own_offset() == 0) items[own_line()] = {k, line};
  if (!__syncthreads_or(present && !line.whole)) return;
#pragma unroll 1
  for (int l = 0; l < kBlockLines && items[l].k < job.noise.samples; ++l) {
    const int64_t index = items[l].line.start + threadIdx.x;
    if (items[l].line.whole || uint64_t(index) >= uint64_t(piece.size)) continue;
    const C x = widen(in ? in[share.locate(kIn, index)] : negative_zero<T>());
    const int64_t at = share.locate(kOut, index);
    for (int side = 0; side < 2; ++side) {
      const int64_t row = job.row(items[l].k, side);
      if (row >= 0) narrow(fused(side ? -scale : scale, C(draws.element(l)), x), out(row)[at]);
    }
  }
}

}  // namespace

bool launch_points(const PointsJob& job, const Batch& batch, cudaStream_t stream) {
  const auto blocks_for = [&](const Piece& piece) {
    return ceil_div(count_runs<kLine>(piece) * job.noise.samples, kBlockLines);
  };
  bool fits = false;
  with_dtype(batch.dtype, [&](auto type) {
    with_source(job, [&](auto source) {
      using T = decltype(type);
      using D = decltype(source);
      fits = plan<T>(job, batch, blocks_for, [&](const Table<PointsJob>& table) {
        points_kernel<T, D><<<table.blocks(), kThreads, 0, stream>>>(table);
      });
    });
  });
  return fits;
}

}  // namespace zogx::cuda
