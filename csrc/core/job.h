// What a back end is asked to do, without torch. All pointers but `pieces` and `shapes` of a Batch
// are to the memory of the device that does it.
#pragma once

#include "core/distributions.h"
#include "core/rules.h"
#include "core/stream.h"

namespace zogx {

enum class Dtype : int16_t { kFloat32, kFloat64, kBFloat16, kFloat16 };
constexpr int kDtypes = 4;

template <class Body>
inline void with_dtype(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::kFloat32:
      return body(float{});
    case Dtype::kFloat64:
      return body(double{});
    case Dtype::kBFloat16:
      return body(BFloat16{});
    case Dtype::kFloat16:
      return body(Float16{});
  }
}

constexpr int kMaxDims = 4;
enum Side { kIn, kOut };

// The layout of a piece that is not contiguous, innermost axis first, in elements.
struct Shape {
  int64_t size[kMaxDims];
  int64_t stride[2][kMaxDims];

  ZOGX_INLINE int64_t locate(Side side, int64_t index) const {
    int64_t at = 0;
    for (int axis = 0; index != 0 && axis < kMaxDims; ++axis) {
      const int64_t outer = index / size[axis];
      at += (index - outer * size[axis]) * stride[side][axis];
      index = outer;
    }
    return at;
  }
};

constexpr int32_t kContiguous = -1;

// A tensor, or a part of one that has too many axes for a Shape.
struct Piece {
  const void* in;  // null where the job reads nothing
  void* out;
  void* moment[kMaxMoments];  // contiguous, in the compute type
  int64_t size;
  int64_t first;         // the stream's number for its first element
  int64_t point_stride;  // from one point's row of `out` to the next
  uint32_t leaf;
  int32_t shape;  // an index into the batch's shapes, or kContiguous
};

// Noise of the form A B^T / sqrt(rank) for one matrix, from factors that are already drawn.
struct LowRank {
  const float* left;   // [sample][rank][rows], from the job's first sample on
  const float* right;  // [sample][rank][columns]
  int64_t rank, rows, columns;
  float scale;
};

constexpr int kInlineWeights = 16;

struct Job {
  uint64_t seed;
  const int64_t* seed_at;  // replaces `seed` unless null
  Purpose purpose;
  uint32_t distribution;
  LowRank low_rank;  // replaces the distribution unless its rank is 0
  uint32_t first_sample;
  bool sums;  // which of the two kinds below the job is
  int64_t samples;

  // Points: out[p] = in + scale * z. Mirrored ones come in pairs, with scale and then -scale, of
  // which the first `skipped` (0 or 1) are left out.
  double scale;
  const double* scale_at;  // replaces `scale` unless null
  int64_t points;
  bool mirrored;
  int32_t skipped;

  // Sums: out = rule(in, sum of weight[k] * z[k]).
  const double* weights_at;  // replaces `weights` unless null
  double weights[kInlineWeights];
  double enabled_value = 1;  // a zero turns the rule into a copy
  const double* enabled_at;  // replaces `enabled_value` unless null
  RuleId rule;
  double coefficients[kMaxCoefficients];

  ZOGX_INLINE uint64_t key() const { return seed_at ? uint64_t(*seed_at) : seed; }
  ZOGX_INLINE double factor() const { return scale_at ? *scale_at : scale; }
  ZOGX_INLINE double weight(int64_t k) const { return weights_at ? weights_at[k] : weights[k]; }
  ZOGX_INLINE bool enabled() const { return (enabled_at ? *enabled_at : enabled_value) != 0; }

  // The row of `out` for the job's k-th sample with a plus (side 0) or a minus, or -1 if none.
  ZOGX_INLINE int64_t row(int64_t k, int side) const {
    if (!mirrored) return side == 0 ? k : -1;
    const int64_t p = 2 * k + side - skipped;
    return p < points ? p : -1;
  }

  // Loops fetch the key once, and count samples from the job's first.
  ZOGX_INLINE Stream stream(uint64_t key, int64_t k, uint32_t leaf) const {
    return {key, purpose, distribution, first_sample + uint32_t(k), leaf};
  }
};

ZOGX_INLINE Stream rounding_stream(uint64_t key, uint32_t leaf) {
  return {key, Purpose::kRounding, RoundingBits::kId, 0, leaf};
}

// Calls `body` with the job's source of noise: a distribution, or LowRank.
template <class Body>
inline void with_source(const Job& job, const Body& body) {
  if (job.low_rank.rank > 0) return body(LowRank{});
  with_distribution(job.distribution, body);
}

// Pieces of one dtype on one device, none of them empty.
struct Batch {
  Dtype dtype;
  const Piece* pieces;
  int64_t count;
  const Shape* shapes;
};

}  // namespace zogx
