// A small linear layer of many members, each with weights and rows of its own, in float32.
#pragma once

#include "core/lane.h"

namespace zogx {

enum class Activation : int32_t { kNone, kTanh, kRelu };
constexpr int kActivations = 3;

// Three axes, the first of which is the members'. Strides are in elements, and may be 0.
struct Stacked {
  const float* data;
  int64_t member, row, column;
};

// out[m] = activation(x[m] weight[m] + bias[m]). Back ends add in different orders, so they agree
// up to rounding. A member's result never depends on the other members.
struct LayerJob {
  int64_t members, rows, inputs, outputs;
  Stacked x;       // [members, rows, inputs]
  Stacked weight;  // [members, inputs, outputs]
  Stacked bias;    // [members, rows, outputs]; its data is null if there is none
  float* out;      // the same shape, contiguous
  Activation activation;
};

// x P(x^2) / Q(x^2), with the least greatest relative error on [0, 9], past which tanh rounds to 1.
// With rounding, that error is below 4e-7.
template <class L>
ZOGX_INLINE typename L::F rational_tanh(typename L::F x) {
  using F = typename L::F;
  const F one = L::splat(1.0f), s = L::at_most(L::splat(81.0f), x * x);
  F p = L::fma(L::splat(1.34198261e-08f), s, L::splat(2.06612658e-05f));
  F q = L::fma(L::splat(7.80473101e-07f), s, L::splat(3.29103874e-04f));
  p = L::fma(p, s, L::splat(3.49899614e-03f)), q = L::fma(q, s, L::splat(2.58902069e-02f));
  p = L::fma(p, s, L::splat(1.33839801e-01f)), q = L::fma(q, s, L::splat(4.67173010e-01f));
  p = L::fma(p, s, one), q = L::fma(q, s, one);
  return L::at_least(-one, L::at_most(one, x * p / q));
}

template <class L>
ZOGX_INLINE typename L::F activate(Activation activation, typename L::F x) {
  if (activation == Activation::kTanh) return rational_tanh<L>(x);
  return activation == Activation::kRelu ? L::at_least(L::splat(0.0f), x) : x;
}

}  // namespace zogx
