// out = rule(in, sum of weight[k] * z[k]): accumulate and the optimizers' updates.
#pragma once

#include "cpu/tile.h"

namespace zogx::cpu {
namespace {

template <class D>
ZOGX_INLINE void add_sample(const Draws<D>& draws, int count, float weight, float* sum) {
  const F w = Lanes::splat(weight);
  for (int i = 0; i < count; i += kStep) {
    const Pair<F> z = draws.at(i);
    store(sum + i, Lanes::fma(w, z.even, load(sum + i)));
    store(sum + i + kWidth, Lanes::fma(w, z.odd, load(sum + i + kWidth)));
  }
}

template <class D>
ZOGX_INLINE void add_sample(const Draws<D>& draws, int count, double weight, double* sum) {
  alignas(64) float z[kTile];
  spill(draws, 0, count, z);
  for (int i = 0; i < count; ++i) sum[i] = fused(weight, double(z[i]), sum[i]);
}

// In the order that the format fixes. `prefetch` runs beside the last sample.
template <class D, class C>
void weighted_sum(const SumsJob& job, uint32_t leaf, int64_t first, int count, Prefetch prefetch,
                  C* total) {
  alignas(64) C later[kTile];
  for (int64_t begin = 0; begin < job.noise.samples; begin += kSampleBlock) {
    C* sum = begin == 0 ? total : later;
    memset(sum, 0, ceil_div(count, kStep) * kStep * sizeof(C));
    for (int64_t k = begin; k < smaller(begin + kSampleBlock, job.noise.samples); ++k) {
      const C weight = C(job.weight(k));
      if (weight == 0) continue;
      const Draws<D> draws(job, k, leaf, first, count,
                           k + 1 == job.noise.samples ? prefetch : Prefetch{});
      add_sample(draws, count, weight, sum);
    }
    if (begin == 0) continue;
    for (int i = 0; i < count; ++i) total[i] += later[i];
  }
}

template <class T>
void round_tile_randomly(const SumsJob& job, const Tile<T>& tile, float* values) {
  const int skip = int(tile.element() % Draws<RoundingBits>::kAlign), end = skip + tile.count;
  const Draws<RoundingBits> draws(rounding_stream(job.noise.seed.get(), tile.piece.leaf),
                                  tile.element() - skip, end);
  alignas(64) float bits[kTile];
  spill(draws, 0, end, bits);
  for (int i = 0; i < tile.count; ++i) {
    values[i] = round_randomly(T{}, values[i], bit_cast<uint32_t>(bits[skip + i]));
  }
}

template <class T, class Rule>
void apply_rule(const SumsJob& job, const Rule rule, const Tile<T>& tile, const Compute<T>* sum) {
  using C = Compute<T>;
  alignas(64) C buffer[kTile];
  const C* x = Rule::kReads ? tile.read(buffer) : sum;
  C* y = tile.destination(0, buffer);
  C* first = Rule::kMoments > 0 ? static_cast<C*>(tile.piece.moment[0]) + tile.start : nullptr;
  C* second = Rule::kMoments > 1 ? static_cast<C*>(tile.piece.moment[1]) + tile.start : nullptr;
  const int count = tile.count;
  ZOGX_INDEPENDENT
  for (int i = 0; i < count; ++i) {
    C unused = 0;
    y[i] = rule.apply(x[i], sum[i], Rule::kMoments > 0 ? first[i] : unused,
                      Rule::kMoments > 1 ? second[i] : unused);
  }
  if constexpr (kIsHalf<T> && Rule::kStochastic) round_tile_randomly(job, tile, y);
  tile.write(0, y);
}

template <class T>
void finish(const SumsJob& job, const Tile<T>& tile, const Compute<T>* sum) {
  with_rule<Compute<T>>(job, [&](auto rule) { apply_rule(job, rule, tile, sum); });
}

template <class T, class D>
void sums(const SumsJob& job, const Tile<T>& tile) {
  const int skip = int(tile.element() % Draws<D>::kAlign);
  alignas(64) Compute<T> total[kTile];
  weighted_sum<D>(job, tile.piece.leaf, tile.element() - skip, skip + tile.count, tile.prefetch(0),
                  total);
  finish(job, tile, total + skip);
}

}  // namespace
}  // namespace zogx::cpu
