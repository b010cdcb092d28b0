// What becomes of one element, given its weighted sum of noise. Replay depends on these bits.
#pragma once

#include "core/scalar.h"

namespace zogx {

enum class RuleId : int32_t { kAssign, kAdd, kSgd, kMomentum, kAdam };
constexpr int kRules = 5;
constexpr int kMaxMoments = 2;
constexpr int kMaxCoefficients = 8;

// A rule reads its coefficients from `c`, and `apply` returns the element's new value.
template <class C>
struct Assign {
  static constexpr int kMoments = 0, kCoefficients = 0;
  static constexpr bool kReads = false, kStochastic = false;
  ZOGX_INLINE explicit Assign(const double*) {}
  ZOGX_INLINE C apply(C, C sum, C&, C&) const { return sum; }
};

template <class C>
struct Add {
  static constexpr int kMoments = 0, kCoefficients = 0;
  static constexpr bool kReads = true, kStochastic = false;
  ZOGX_INLINE explicit Add(const double*) {}
  ZOGX_INLINE C apply(C x, C sum, C&, C&) const { return x + sum; }
};

// Both leave out an infinite element, such as a mask, which would turn into a NaN. A rate or a
// decay of zero keeps even the sign of a zero.
template <class C>
ZOGX_INLINE C descend(C x, C rate, C direction) {
  const C moved = fused(-rate, direction, x);
  return int(is_finite(x)) & int(rate != 0) ? moved : x;
}

template <class C>
ZOGX_INLINE C with_decay(C gradient, C decay, C x) {
  const C decayed = fused(decay, x, gradient);
  return int(is_finite(x)) & int(decay != 0) ? decayed : gradient;
}

template <class C>
struct Sgd {
  static constexpr int kMoments = 0, kCoefficients = 2;
  static constexpr bool kReads = true, kStochastic = true;
  C lr, decay;
  ZOGX_INLINE explicit Sgd(const double* c) : lr(C(c[0])), decay(C(c[1])) {}
  ZOGX_INLINE C apply(C x, C gradient, C&, C&) const {
    return descend(x, lr, with_decay(gradient, decay, x));
  }
};

template <class C>
struct Momentum {
  static constexpr int kMoments = 1, kCoefficients = 3;
  static constexpr bool kReads = true, kStochastic = true;
  C lr, decay, momentum;
  ZOGX_INLINE explicit Momentum(const double* c) : lr(C(c[0])), decay(C(c[1])), momentum(C(c[2])) {}
  ZOGX_INLINE C apply(C x, C gradient, C& velocity, C&) const {
    velocity = fused(momentum, velocity, with_decay(gradient, decay, x));
    return descend(x, lr, velocity);
  }
};

// The caller folds the bias corrections into `rate` and `correction`.
template <class C>
struct Adam {
  static constexpr int kMoments = 2, kCoefficients = 6;
  static constexpr bool kReads = true, kStochastic = true;
  C rate, shrink, beta1, rest1, beta2, rest2, correction, eps;
  ZOGX_INLINE explicit Adam(const double* c)
      : rate(C(c[0])),
        shrink(C(c[1])),
        beta1(C(c[2])),
        rest1(C(1 - c[2])),
        beta2(C(c[3])),
        rest2(C(1 - c[3])),
        correction(C(c[4])),
        eps(C(c[5])) {}
  ZOGX_INLINE C apply(C x, C gradient, C& mean, C& square) const {
    mean = fused(beta1, mean, rest1 * gradient);
    square = fused(beta2, square, (rest2 * gradient) * gradient);
    const C shrunk = x * shrink;
    const C moved = fused(-rate, mean / fused(root(square), correction, eps), shrunk);
    return is_finite(x) ? (rate == 0 ? shrunk : moved) : x;
  }
};

// Stands in for any rule in a step that has no direction left.
template <class C>
struct Keep {
  static constexpr int kMoments = 0, kCoefficients = 0;
  static constexpr bool kReads = true, kStochastic = false;
  ZOGX_INLINE C apply(C x, C, C&, C&) const { return x; }
};

ZOGX_HOST_OR_DEVICE
template <class C, class Body>
ZOGX_INLINE void with_rule(RuleId id, const double* coefficients, const Body& body) {
  switch (id) {
    case RuleId::kAssign:
      return body(Assign<C>(coefficients));
    case RuleId::kAdd:
      return body(Add<C>(coefficients));
    case RuleId::kSgd:
      return body(Sgd<C>(coefficients));
    case RuleId::kMomentum:
      return body(Momentum<C>(coefficients));
    case RuleId::kAdam:
      return body(Adam<C>(coefficients));
  }
}

// Stochastic rounding: one of the two nearest values of the half type, with mean x. The result is
// still a float, which `narrow` then takes exactly. `random` holds 16 bits.
ZOGX_INLINE float round_randomly(BFloat16, float x, uint32_t random) {
  const float rounded = bit_cast<float>((bit_cast<uint32_t>(x) + random) & 0xffff0000u);
  return x != x ? x : rounded;
}

ZOGX_INLINE float round_randomly(Float16, float x, uint32_t random) {
  const uint32_t sign = bit_cast<uint32_t>(x) & 0x80000000u;
  const float size = bit_cast<float>(bit_cast<uint32_t>(x) ^ sign);
  // Subnormals are spaced as the lowest binade is, so they are rounded there.
  const float lift = size < 0x1p-14f ? 0x1p-14f : 0.0f;
  const uint32_t lifted = (bit_cast<uint32_t>(size + lift) + (random >> 3)) & 0xffffe000u;
  const float rounded = bit_cast<float>(bit_cast<uint32_t>(bit_cast<float>(lifted) - lift) | sign);
  return x != x ? x : rounded;
}

}  // namespace zogx
