// out = in + scale * z, for one sample: noise, perturb and stack.
#pragma once

#include "cpu/tile.h"

namespace zogx::cpu {
namespace {

// How kStep elements and their draws lie in two vectors: in order.
template <class T, class D, bool = std::is_same_v<T, BFloat16> && !std::is_same_v<D, Factors>>
struct Step {
  static ZOGX_INLINE Pair<F> draw(const Draws<D>& draws, int i) { return draws.at(i); }
  static ZOGX_INLINE Pair<F> get(const T* from) { return {load(from), load(from + kWidth)}; }
  static ZOGX_INLINE void put(T* to, F first, F second) {
    store(to, first);
    store(to + kWidth, second);
  }
};

// Two bf16 values share a lane as two draws share a word, so nothing needs to be shuffled.
template <class T, class D>
struct Step<T, D, true> {
  static ZOGX_INLINE Pair<F> draw(const Draws<D>& draws, int i) { return draws.apart(i); }
  static ZOGX_INLINE Pair<F> get(const T* from) {
    const U both = load_unaligned<U>(from);
    return {bit_cast<F>(both << 16), bit_cast<F>(both & 0xffff0000u)};
  }
  // Any NaN here is the processor's own, or comes from a bf16 or from `points`' plain one.
  static ZOGX_INLINE void put(T* to, F even, F odd) {
    const U low = round_bits(bit_cast<U>(even)), high = round_bits(bit_cast<U>(odd));
    store_unaligned<U>(to, low >> 16 | (high & 0xffff0000u));
  }
};

// From registers straight to the tensors. Returns the number of elements done.
template <bool kReads, bool kMirrored, class T, class D>
int stream_points(const Draws<D>& draws, int count, float scale, const T* in, T* out, T* mirror) {
  using S = Step<T, D>;
  const F plus = Lanes::splat(scale), minus = Lanes::splat(-scale);
  const int whole = count / kStep * kStep;
  for (int i = 0; i < whole; i += kStep) {
    const Pair<F> z = S::draw(draws, i);
    if constexpr (kReads) {
      const Pair<F> x = S::get(in + i);
      S::put(out + i, Lanes::fma(plus, z.even, x.even), Lanes::fma(plus, z.odd, x.odd));
      if constexpr (kMirrored) {
        S::put(mirror + i, Lanes::fma(minus, z.even, x.even), Lanes::fma(minus, z.odd, x.odd));
      }
    } else {
      S::put(out + i, plus * z.even, plus * z.odd);
    }
  }
  return whole;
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
void points(const PointsJob& job, int64_t k, Tile<T> tile) {
  using C = Compute<T>;
  int64_t row = job.row(k, 0), mirror = job.row(k, 1);
  C scale = C(job.scale.get());
  if (scale != scale) scale = __builtin_nanf("");
  if (row < 0) {
    row = mirror;
    mirror = -1;
    scale = -scale;
  }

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
