// out = sum of weight[k][row] * z[k], where each row of a tensor has weights of its own.
#pragma once

#include "cpu/sums.h"

namespace zogx::cpu {
namespace {

// In blocks of samples, as every weighted sum is.
template <class T, class D>
void row_sums(const SumsJob& job, const Tile<T>& tile) {
  using C = Compute<T>;
  const int skip = int(tile.element() % Draws<D>::kAlign), count = tile.count;
  const int64_t samples = job.noise.samples, first_row = tile.element() / job.row_size;
  const int64_t first_end = job.row_size - tile.element() % job.row_size;
  alignas(64) float z[kTile];
  alignas(64) C total[kTile], later[kTile];
  for (int64_t begin = 0; begin < samples; begin += kSampleBlock) {
    C* sum = begin == 0 ? total : later;
    memset(sum, 0, count * sizeof(C));
    for (int64_t k = begin; k < smaller(begin + kSampleBlock, samples); ++k) {
      const Draws<D> draws(job, k, tile.piece.leaf, tile.element() - skip, skip + count);
      spill(draws, 0, skip + count, z);
      int64_t row = first_row, row_end = first_end;
      for (int i = 0; i < count; ++row, row_end += job.row_size) {
        const C weight = C(job.weight(k * job.rows + row));
        const int end = int(smaller(row_end, count));
        for (; i < end; ++i) sum[i] = fused(weight, C(z[skip + i]), sum[i]);
      }
    }
    if (begin == 0) continue;
    for (int i = 0; i < count; ++i) total[i] += later[i];
  }
  finish(job, tile, total);
}

}  // namespace
}  // namespace zogx::cpu
