// A small linear layer of many members, each with weights and rows of its own, in float32.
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

}  // namespace zogx
