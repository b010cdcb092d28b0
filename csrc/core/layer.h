// A small linear layer and a norm of many members, each with its weights and its rows, in float32.
#pragma once

#include "core/lane.h"

namespace zogx {

// Three axes, the first of which is the members'. Strides are in elements, and may be 0.
struct Stacked {
  const float* data;
  int64_t member, row, column;
};

// out[m] = x[m] weight[m] + bias[m]. Back ends add in different orders, so they agree
// up to rounding. A member's result never depends on the other members.
struct LayerJob {
  int64_t members, rows, inputs, outputs;
  Stacked x;       // [members, rows, inputs]
  Stacked weight;  // [members, inputs, outputs]
  Stacked bias;    // [members, rows, outputs]; its data is null if there is none
  float* out;      // the same shape, contiguous
};

// out[m][r] = normalised(x[m][r]) * scale[m] + shift[m], all contiguous. It rounds likewise.
struct NormJob {
  int64_t members, rows, width;
  bool centres;  // a layer norm does, and an RMS norm does not
  float eps;
  const float* x;
  const float *scale, *shift;  // [members, width]; the second may be null
  float* out;

  struct Moments {
    float origin, mean, factor;
  };

  // `sum_of(term)` adds up term(x) over the vector's elements. The mean is taken of the distances
  // from the first element, so that a large offset costs no precision.
  ZOGX_HOST_OR_DEVICE
  template <class Sum>
  ZOGX_INLINE Moments moments(int64_t vector, const Sum& sum_of) const {
    const float origin = centres ? x[vector * width] : 0.0f, count = float(width);
    const float mean = centres ? sum_of([=](auto input) { return input - origin; }) / count : 0.0f;
    const float squares = sum_of([=](auto input) {
      const auto distance = input - origin - mean;
      return distance * distance;
    });
    return {origin, mean, 1 / root(squares / count + eps)};
  }

  ZOGX_INLINE float output(Moments m, float input, int64_t at) const {
    return fused((input - m.origin - m.mean) * m.factor, scale[at], shift ? shift[at] : -0.0f);
  }
};

}  // namespace zogx
