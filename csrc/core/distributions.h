// From words to draws, in IEEE operations alone. This is a stored format: see docs/stream.md.
//
// A distribution either has `pair`, which makes two draws of a word, or takes one bit a draw.
#pragma once

#include "core/lane.h"

namespace zogx {

template <class F>
struct Pair {
  F even, odd;
};

// Box-Muller. Radius and angle come from one word, as a point of a rank-1 lattice, which covers
// the plane more evenly than two bit fields would: each coordinate gets a fine resolution.
struct Normal {
  static constexpr uint32_t kId = 0;
  static constexpr int kPerWord = 2;

  // -2 ln(u) for u in (0, 1], within 2.4e-5 and always positive.
  template <class L, class U>
  static ZOGX_INLINE auto squared_radius(U word) {
    const auto u = L::to_float((word & 0x7fffffffu) | 1u);  // scaled by 2^31
    const auto m = L::mantissa(u);
    auto p = L::fma(L::splat(-0x1.0083fcp-4f), m, L::splat(0x1.29cfb2p-1f));
    p = L::fma(p, m, L::splat(-0x1.236e44p+1f));
    p = L::fma(p, m, L::splat(0x1.3cca56p+2f));
    p = L::fma(p, m, L::splat(-0x1.c53ba0p+2f));
    const auto rest = L::fma(L::exponent(u), L::splat(-0x1.62e430p+0f), L::splat(0x1.76eb20p+5f));
    return L::fma(p, m, rest);
  }

  // The cosine (within 7e-6) and sine (within 8e-7) of t pi/2, times a radius with a random sign.
  template <class L, class U, class F>
  static ZOGX_INLINE Pair<F> rotate(U word, F radius) {
    const F r = bit_cast<F>(bit_cast<U>(radius) | (word & 0x80000000u));
    const F t = bit_cast<F>(((word * 0x004f1be7u) & 0x007fffffu) | 0x40000000u) - 3.0f;
    const F q = t * t;
    F c = L::fma(L::splat(-0x1.38de84p-6f), q, L::splat(0x1.02a486p-2f));
    c = L::fma(c, q, L::splat(-0x1.3bc5a8p+0f));
    c = L::fma(c, q, L::splat(0x1.ffff20p-1f));
    F s = L::fma(L::splat(-0x1.1bf7f0p-8f), q, L::splat(0x1.455cd2p-4f));
    s = L::fma(s, q, L::splat(-0x1.4ab276p-1f));
    s = L::fma(s, q, L::splat(0x1.921f5cp+0f));
    return {r * c, r * (s * t)};
  }

  template <class L>
  static ZOGX_INLINE Pair<typename L::F> pair(typename L::U word) {
    return rotate<L>(word, L::sqrt(squared_radius<L>(word)));
  }
};

// A set bit is -1.
struct Rademacher {
  static constexpr uint32_t kId = 1;
  static constexpr int kPerWord = 32;

  template <class F, class U>
  static ZOGX_INLINE F from_top_bit(U bits) {
    return bit_cast<F>((bits & 0x80000000u) | 0x3f800000u);
  }
};

// 2^16 evenly spaced values, scaled to variance 1.
struct Uniform {
  static constexpr uint32_t kId = 2;
  static constexpr int kPerWord = 2;

  template <class L>
  static ZOGX_INLINE Pair<typename L::F> pair(typename L::U word) {
    return {(L::to_float(word & 0xffffu) - 32767.5f) * 0x1.bb67aep-15f,
            (L::to_float(word >> 16) - 32767.5f) * 0x1.bb67aep-15f};
  }
};

constexpr uint32_t kDistributions = 3;

ZOGX_HOST_OR_DEVICE
template <class Body>
ZOGX_INLINE void with_distribution(uint32_t id, const Body& body) {
  switch (id) {
    case Normal::kId:
      return body(Normal{});
    case Rademacher::kId:
      return body(Rademacher{});
    case Uniform::kId:
      return body(Uniform{});
  }
}

// Not a distribution of noise: 16 raw bits an element, held in a float's lanes, for rounding.
struct RoundingBits {
  static constexpr uint32_t kId = 0;
  static constexpr int kPerWord = 2;

  template <class L>
  static ZOGX_INLINE Pair<typename L::F> pair(typename L::U word) {
    return {bit_cast<typename L::F>(word & 0xffffu), bit_cast<typename L::F>(word >> 16)};
  }
};

// The same 16 bits, looked up in a table of draws. Gumbel noise is made so.
struct Tabulated : RoundingBits {
  static constexpr int kEntries = 1 << 16;
};

}  // namespace zogx
