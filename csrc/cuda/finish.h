// From an element's weighted sum to memory: the rule, its moments, and the rounding.
#pragma once

#include "cuda/group.h"

namespace zogx::cuda {

template <class T, class Rule>
constexpr bool kRoundsRandomly = sizeof(T) == 2 && Rule::kStochastic;

// For an aligned group inside the piece. `input` was loaded from `start` too, if the rule reads.
template <class T, class Rule>
ZOGX_DEVICE void finish_group(const Rule& rule, const Piece& piece, uint64_t key, int64_t start,
                              const Eight<T>& input, const Eight<Compute<T>>& sum) {
  using C = Compute<T>;
  Eight<C> x = widen_all(input), moments[kMaxMoments] = {};
#pragma unroll
  for (int m = 0; m < Rule::kMoments; ++m) {
    moments[m] = load(static_cast<const C*>(piece.moment[m]) + start);
  }
  x = group_of(
      [&](int i) { return rule.apply(x.at[i], sum.at[i], moments[0].at[i], moments[1].at[i]); });
#pragma unroll
  for (int m = 0; m < Rule::kMoments; ++m) {
    store(static_cast<C*>(piece.moment[m]) + start, moments[m]);
  }
  if constexpr (kRoundsRandomly<T, Rule>) {
    const auto bits = draw<RoundingBits>(rounding_stream(key, piece.leaf), piece.first + start);
    x = group_of(
        [&](int i) { return round_randomly(T{}, x.at[i], bit_cast<uint32_t>(bits.at[i])); });
  }
  store(static_cast<T*>(piece.out) + start, narrow_all<T>(x));
}

// For one element, in any layout. It does nothing if the index is outside the piece.
template <class T>
ZOGX_DEVICE void finish_element(const SumsJob& job, const Share& share, int64_t index,
                                Compute<T> sum) {
  using C = Compute<T>;
  const Piece& piece = share.piece;
  if (uint64_t(index) >= uint64_t(piece.size)) return;
  C x = piece.in ? widen(static_cast<const T*>(piece.in)[share.locate(kIn, index)]) : C(0);
  bool rounds_randomly = false;
  with_rule<C>(job, [&](auto rule) {
    using Rule = decltype(rule);
    C moments[kMaxMoments] = {};
    for (int m = 0; m < Rule::kMoments; ++m) moments[m] = static_cast<C*>(piece.moment[m])[index];
    x = rule.apply(x, sum, moments[0], moments[1]);
    for (int m = 0; m < Rule::kMoments; ++m) static_cast<C*>(piece.moment[m])[index] = moments[m];
    rounds_randomly = kRoundsRandomly<T, Rule>;
  });
  if constexpr (sizeof(T) == 2) {
    if (rounds_randomly) {
      const uint64_t element = piece.first + index;
      const auto output = rounding_stream(job.noise.seed.get(), piece.leaf).call(element / kGroup);
      const uint32_t word = select_word(output, element % kGroup / 2);
      x = round_randomly(T{}, x, element % 2 ? word >> 16 : word & 0xffffu);
    }
  }
  narrow(x, static_cast<T*>(piece.out)[share.locate(kOut, index)]);
}

template <class C>
ZOGX_DEVICE void add_sample(Eight<C>& sum, C weight, const Eight<float>& z) {
  sum = group_of([&](int i) { return fused(weight, C(z.at[i]), sum.at[i]); });
}

template <class C>
ZOGX_DEVICE Eight<C> operator+(const Eight<C>& a, const Eight<C>& b) {
  return group_of([&](int i) { return a.at[i] + b.at[i]; });
}

}  // namespace zogx::cuda
