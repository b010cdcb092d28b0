// out = in + scale * z: noise, perturb and stack, as a function of the block and the thread.
#pragma once

#include "cuda/group.h"

namespace zogx::cuda {

template <class T>
ZOGX_INLINE Eight<T> point(bool reads, const Eight<T>& x, Compute<T> scale, const Eight<float>& z) {
  using C = Compute<T>;
  Eight<C> y;
  ZOGX_UNROLL
  for (int i = 0; i < kGroup; ++i) {
    // Adding -0 changes no product, not even a zero's sign.
    y.at[i] = fused(scale, C(z.at[i]), reads ? widen(x.at[i]) : C(-0.0));
  }
  return narrow_all<T>(y);
}

// One point of a block's worth of whole, aligned groups. All loads are issued before the first
// draw, so that the arithmetic hides their latency.
template <bool kReads, class T, class D>
ZOGX_INLINE void stream_points(const Job& job, const Piece& piece, int64_t start,
                               Compute<T> scale) {
  constexpr int kCount = groups_per_thread(sizeof(T)), kStride = kThreads * kGroup;
  const uint64_t key = job.key();
  Eight<T> x[kCount] = {};
  ZOGX_UNROLL
  for (int i = 0; kReads && i < kCount; ++i) {
    x[i] = load_aligned(static_cast<const T*>(piece.in) + start + i * kStride);
  }
  ZOGX_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int64_t at = start + i * kStride;
    const Source<D> source(job, key, piece.leaf, uint64_t(piece.first + at));
    store_aligned(static_cast<T*>(piece.out) + at, point(kReads, x[i], scale, source(0)));
  }
}

template <class T, class D>
ZOGX_INLINE void points(const Table& table, uint32_t block, int thread) {
  using C = Compute<T>;
  constexpr int kPerBlock = kThreads * groups_per_thread(sizeof(T));
  const Job& job = table.job;
  const int index = table.piece_of(block);
  const Piece& piece = table.pieces[index];
  const int64_t first = int64_t(block - table.first_block[index]) * kPerBlock;
  const C scale = C(job.factor());

  if (job.points == 1 && job.skipped == 0 && piece.shape == kContiguous &&
      uint64_t(piece.first) % kGroup == 0 && (first + kPerBlock) * kGroup <= piece.size &&
      is_aligned(piece.in) && is_aligned(piece.out)) {
    const int64_t start = (first + thread) * kGroup;
    if (piece.in) return stream_points<true, T, D>(job, piece, start, scale);
    return stream_points<false, T, D>(job, piece, start, scale);
  }

  // Items run over the samples too, so that many points of a small tensor still fill the blocks.
  const int64_t groups = count_groups(piece);
  const int64_t end = smaller(first + kPerBlock, groups * job.samples);
  ZOGX_ROLLED
  for (int64_t item = first + thread; item < end; item += kThreads) {
    const int64_t k = job.samples == 1 ? 0 : item / groups;
    const Group group(table, piece, item - k * groups);
    Eight<T> x{};
    if (piece.in) x = group.load(static_cast<const T*>(piece.in), group.shape);
    const Eight<float> z = Source<D>(job, job.key(), piece.leaf, group.element())(k);
    ZOGX_ROLLED
    for (int side = 0; side < 2; ++side) {
      const int64_t row = job.row(k, side);
      if (row < 0) continue;
      group.store(static_cast<T*>(piece.out) + row * piece.point_stride, group.shape,
                  point(piece.in != nullptr, x, side == 0 ? scale : -scale, z));
    }
  }
}

}  // namespace zogx::cuda
