// What the strategies with one sigma for each element need: their points, and their two sums.
#pragma once

#include "cpu/tile.h"

namespace zogx::cpu {
namespace {

// out = in + sigma * z, for one sample.
template <class T, class D>
void points_by_element(const PointsJob& job, int64_t k, const Tile<T>& tile) {
  using C = Compute<T>;
  const int skip = int(tile.element() % Draws<D>::kAlign), count = tile.count;
  const Draws<D> draws(job, k, tile.piece.leaf, tile.element() - skip, skip + count,
                       tile.prefetch(job.row(k, job.row(k, 0) < 0)));
  alignas(64) float z[kTile];
  alignas(64) C inputs[kTile], outputs[kTile];
  spill(draws, 0, skip + count, z);
  const C* sigma = static_cast<const C*>(tile.piece.sigmas()) + tile.start;
  const C* x = tile.read(inputs);
  for (int side = 0; side < 2; ++side) {
    const int64_t row = job.row(k, side);
    if (row < 0) continue;
    const C sign = side ? -1 : 1;
    C* y = tile.destination(row, outputs);
    ZOGX_INDEPENDENT
    for (int i = 0; i < count; ++i) y[i] = fused(sign * sigma[i], C(z[skip + i]), x[i]);
    tile.write(row, y);
  }
}

// In blocks of samples, as every weighted sum is.
template <class C, class D>
void both_sums(const SumsJob& job, const Tile<C>& tile) {
  const int skip = int(tile.element() % Draws<D>::kAlign), count = tile.count;
  const int64_t samples = job.noise.samples;
  alignas(64) float z[kTile];
  alignas(64) C total[kTile], first[kTile], second[kTile];
  C* squares = static_cast<C*>(tile.piece.squares()) + tile.start;
  for (int64_t begin = 0; begin < samples; begin += kSampleBlock) {
    for (int i = 0; i < count; ++i) first[i] = second[i] = 0;
    for (int64_t k = begin; k < smaller(begin + kSampleBlock, samples); ++k) {
      const C a = C(job.weight(k)), b = C(job.weight(samples + k));
      if (a == 0 && b == 0) continue;
      const Draws<D> draws(job, k, tile.piece.leaf, tile.element() - skip, skip + count);
      spill(draws, 0, skip + count, z);
      for (int i = 0; i < count; ++i) {
        const C draw = z[skip + i];
        first[i] = fused(a, draw, first[i]);
        second[i] = fused(b, draw * draw, second[i]);
      }
    }
    for (int i = 0; i < count; ++i) {
      total[i] = begin ? total[i] + first[i] : first[i];
      squares[i] = begin ? squares[i] + second[i] : second[i];
    }
  }
  C* y = tile.destination(0, total);
  if (y != total) memcpy(y, total, count * sizeof(C));
  tile.write(0, y);
}

}  // namespace
}  // namespace zogx::cpu
