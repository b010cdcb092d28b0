// What a back end is asked to do, without torch. All pointers but `pieces` and `shapes` of a Batch
// are to the memory of the device that does it.
#pragma once

#include "core/distributions.h"
#include "core/rules.h"
#include "core/stream.h"

namespace zogx {

enum class Dtype : int16_t { kFloat32, kFloat64, kBFloat16, kFloat16 };
constexpr int kDtypes = 4;

ZOGX_HOST_OR_DEVICE
template <class Body>
ZOGX_INLINE void with_dtype(Dtype dtype, const Body& body) {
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
  // The rule's state, such as Adam's two moments: contiguous, and in the compute type. A job that
  // has no rule uses the first place for `sigmas` or `squares`, which keeps a launch's table small.
  void* moment[kMaxMoments];
  int64_t size;
  int64_t first;         // the stream's number for its first element
  int64_t point_stride;  // from one point's row of `out` to the next
  uint32_t leaf;
  int32_t shape;          // an index into the batch's shapes, or kContiguous
  int32_t rows, columns;  // for low-rank sums: the matrix, of which the piece is whole rows

  // Each element's scale, in a points job that is `by_element`.
  ZOGX_INLINE const void* sigmas() const { return moment[0]; }
  // Where a sums job with `squares` writes its second sum.
  ZOGX_INLINE void* squares() const { return moment[0]; }
};

// Pieces of one dtype on one device, none of them empty.
struct Batch {
  Dtype dtype;
  const Piece* pieces;
  int64_t count;
  const Shape* shapes;
};

// A number that the host knows, or else one that lies in the device's memory.
template <class T>
struct Number {
  T value{};
  const T* at = nullptr;

  ZOGX_INLINE T get() const { return at ? *at : value; }
};

// A run of samples from the stream.
struct Noise {
  Number<uint64_t> seed;
  Purpose purpose = Purpose::kNoise;
  uint32_t distribution = 0;
  uint32_t first_sample = 0;
  int64_t samples = 0;
  const float* table = nullptr;  // unless null, the noise is Tabulated

  // Loops fetch the seed once, and count samples from the run's first.
  ZOGX_INLINE Stream stream(uint64_t key, int64_t k, uint32_t leaf) const {
    return {key, purpose, distribution, first_sample + uint32_t(k), leaf};
  }
};

ZOGX_INLINE Stream rounding_stream(uint64_t key, uint32_t leaf) {
  return {key, Purpose::kRounding, RoundingBits::kId, 0, leaf};
}

// Low-rank noise is A B^T times this.
ZOGX_INLINE float low_rank_scale(int64_t rank) { return float(1 / root(double(rank))); }

// A and B for one matrix, already drawn.
struct Factors {
  const float* left;   // [sample][rank][rows], from the job's first sample on
  const float* right;  // [sample][rank][columns]
  int64_t rank, rows, columns;
  float scale;
};

// out[p] = in + scale * z[p]. Mirrored points come in pairs, with scale and then -scale, of which
// the first `skipped` (0 or 1) are left out.
struct PointsJob {
  Noise noise;
  Factors factors{};  // replace the distribution unless their rank is 0
  Number<double> scale{1};
  int64_t points = 1;
  bool mirrored = false;
  int32_t skipped = 0;
  bool by_element = false;  // the piece's `sigmas` replace the scale

  // The row of `out` for the job's k-th sample with a plus (side 0) or a minus, or -1 if none.
  ZOGX_INLINE int64_t row(int64_t k, int side) const {
    if (!mirrored) return side == 0 ? k : -1;
    const int64_t p = 2 * k + side - skipped;
    return p < points ? p : -1;
  }
};

// Calls `body` with the source of the noise: a distribution, or Tabulated.
ZOGX_HOST_OR_DEVICE
template <class Body>
ZOGX_INLINE void with_source(const Noise& noise, const Body& body) {
  if (noise.table) return body(Tabulated{});
  with_distribution(noise.distribution, body);
}

// Likewise, or with Factors.
template <class Body>
inline void with_source(const PointsJob& job, const Body& body) {
  if (job.factors.rank > 0) return body(Factors{});
  with_source(job.noise, body);
}

constexpr int kInlineWeights = 16;

// out = rule(in, sum of weight(k) * z[k])
struct SumsJob {
  Noise noise;
  int64_t low_rank = 0;  // unless 0, z is a product of factors, which the kernels draw as they go
  const double* weights_at = nullptr;  // replaces `weights` unless null
  double weights[kInlineWeights] = {};
  double weight_scale = 1;
  Number<double> enabled{1};  // a zero turns the rule into a copy
  RuleId rule = RuleId::kAdd;
  double coefficients[kMaxCoefficients] = {};
  // Then there is no rule. out = sum of weight(k) * z[k], and the piece's `squares` is the sum
  // of weight(samples + k) * z[k]^2. Both are in the compute type.
  bool squares = false;
  // Unless `row_size` is 0, the tensor is `rows` runs of so many elements. Sample k then has
  // weight(k * rows + r) in row r, and the rule is kAssign. Only such a sum takes Tabulated noise.
  int64_t rows = 1, row_size = 0;

  ZOGX_INLINE int64_t weight_count() const { return noise.samples * rows << squares; }
  ZOGX_INLINE double weight(int64_t k) const {
    return (weights_at ? weights_at[k] : weights[k]) * weight_scale;
  }
};

ZOGX_HOST_OR_DEVICE
template <class C, class Body>
ZOGX_INLINE void with_rule(const SumsJob& job, const Body& body) {
  if (job.enabled.get() == 0) return body(Keep<C>{});
  with_rule<C>(job.rule, job.coefficients, body);
}

}  // namespace zogx
