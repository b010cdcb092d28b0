// What low-rank noise adds to a linear layer's shared product, for each member's rows.
#pragma once

#include "core/job.h"

namespace zogx {

constexpr int kMostFusedRank = 4;

// out[v] += +-(scale * sum over j of (x[v] . a[j]) b[j] + bias_scale * z), for each vector v. The
// factors a and b and the bias's noise z are those of v's member, and are drawn on the way. Back
// ends agree up to rounding. A member's result never depends on the other members.
struct LowRankLayerJob {
  uint64_t seed;
  uint32_t distribution, leaf, bias_leaf;
  int32_t rank;
  int32_t sides;    // members for each direction, of which a second has the minus sign
  bool transposed;  // the matrix is [inputs][outputs], so its factors change places
  int64_t first_member, members, rows, inputs, outputs;
  double scale, bias_scale;  // the second is 0 if the bias is not perturbed
  Dtype dtype;
  const void* x;  // [members][rows][inputs]
  void* out;      // [members][rows][outputs]

  // Some vectors of one direction, which share its draws.
  struct Block {
    uint32_t sample;
    int64_t begin, end;  // it is empty unless begin < end
  };

  ZOGX_INLINE int64_t blocks(int size) const {
    const int64_t directions = ceil_div(first_member + members, sides) - first_member / sides;
    return directions * ceil_div(sides * rows, size);
  }

  ZOGX_INLINE Block block(int64_t number, int size) const {
    const int64_t each = ceil_div(sides * rows, size), k = first_member / sides + number / each;
    const int64_t first = (k * sides - first_member) * rows, begin = first + number % each * size;
    const int64_t end = smaller(smaller(begin + size, first + sides * rows), members * rows);
    return {uint32_t(k), begin < 0 ? 0 : begin, end};
  }

  ZOGX_INLINE bool is_negative(const Block& block, int64_t vector) const {
    return vector >= (int64_t(block.sample) * sides + 1 - first_member) * rows;
  }

  // The terms of a sum are the factors, and then the bias.
  ZOGX_INLINE int terms() const { return rank + (bias_scale != 0); }

  // Term j's draws begin at element j * inputs of this stream.
  ZOGX_INLINE Stream input_stream(uint32_t sample) const {
    const Purpose purpose = transposed ? Purpose::kLeftFactor : Purpose::kRightFactor;
    return {seed, purpose, distribution, sample, leaf};
  }

  ZOGX_INLINE Stream output_stream(uint32_t sample, int j) const {
    if (j == rank) return {seed, Purpose::kNoise, distribution, sample, bias_leaf};
    const Purpose purpose = transposed ? Purpose::kRightFactor : Purpose::kLeftFactor;
    return {seed, purpose, distribution, sample, leaf};
  }
  ZOGX_INLINE int64_t output_offset(int j) const { return j == rank ? 0 : j * outputs; }
};

}  // namespace zogx
