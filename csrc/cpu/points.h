// out = in + scale * z, for one sample: noise, perturb and stack.
#pragma once

#include "cpu/tile.h"

namespace zogx::cpu {
namespace {

// From registers straight to the tensors. Returns the number of elements done.
template <bool kReads, bool kMirrored, class T, class D>
int stream_points(const Draws<D>& draws, int count, float scale, const T* in, T* out, T* mirror) {
  const F plus = Lanes::splat(scale), minus = Lanes::splat(-scale);
  const auto put = [&](int i, F z) __attribute__((always_inline)) {
    if constexpr (kReads) {
      const F x = load(in + i);
      store(out + i, Lanes::fma(plus, z, x));
      if constexpr (kMirrored) store(mirror + i, Lanes::fma(minus, z, x));
    } else {
      store(out + i, plus * z);
    }
  };
  int i = 0;
  for (; i + kStep <= count; i += kStep) {
    const Pair<F> z = draws.at(i);
    put(i, z.even);
    put(i + kWidth, z.odd);
  }
  return i;
}

// For any layout, type and alignment, through buffers.
template <class T>
void buffer_point(const Tile<T>& tile, int64_t row, Compute<T> scale, const float* z) {
  using C = Compute<T>;
  alignas(64) C buffer[kTile];
  C* y = tile.destination(row, buffer);
  if (tile.in()) {
    const C* x = tile.read(buffer);
    ZOGX_INDEPENDENT
    for (int i = 0; i < tile.count; ++i) y[i] = fused(scale, C(z[i]), x[i]);
  } else {
    for (int i = 0; i < tile.count; ++i) y[i] = scale * C(z[i]);
  }
  tile.write(row, y);
}

template <class T, class D>
void points(const Job& job, int64_t k, Tile<T> tile) {
  using C = Compute<T>;
  int64_t row = job.row(k, 0), mirror = job.row(k, 1);
  C scale = C(job.factor());
  if (row < 0) row = mirror, mirror = -1, scale = -scale;

  const int skip = int(tile.element() % Draws<D>::kAlign), end = skip + tile.count;
  const Draws<D> draws(job, k, tile.piece.leaf, tile.element() - skip, end, tile.prefetch(row));

  int done = 0;
  if constexpr (std::is_same_v<C, float>) {
    if (skip == 0 && !tile.shape) {
      T* out = tile.out(row) + tile.start;
      if (tile.in() && mirror >= 0) {
        done = stream_points<true, true>(draws, end, scale, tile.in() + tile.start, out,
                                         tile.out(mirror) + tile.start);
      } else if (tile.in()) {
        done = stream_points<true, false>(draws, end, scale, tile.in() + tile.start, out, out);
      } else if (mirror < 0) {
        done = stream_points<false, false, T>(draws, end, scale, nullptr, out, out);
      }
      if (done == end) return;
      tile.start += done;
      tile.count -= done;
    }
  }
  alignas(64) float z[kTile];
  spill(draws, done, end, z);
  buffer_point(tile, row, scale, z + skip);
  if (mirror >= 0) buffer_point(tile, mirror, -scale, z + skip);
}

}  // namespace
}  // namespace zogx::cpu
