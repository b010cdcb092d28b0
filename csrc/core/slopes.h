// From a black box's outputs at its perturbed points to the weights of the directions, in fp64.
#pragma once

#include "core/job.h"
#include "core/scalar.h"

namespace zogx {

// For direction k and row r, with the outputs' finite difference d:
//   weights[k][r] = factor / divisor * sum over j of d[k][r][j] * incoming[r][j]
// A wide row is cut into spans, which each get their part of that sum, so that a few rows can fill
// a GPU. Back ends add in different orders, so they agree up to rounding.
struct SlopesJob {
  int64_t directions, rows, width;
  int32_t baseline;  // 1 if point 0 is the unperturbed one
  int32_t sides;     // points for each direction
  bool is_scalar;    // the output has no axes
  Dtype dtype;
  const void* outputs;     // [points][rows][width]
  const double* incoming;  // [rows][width]
  double divisor, factor;
  double* weights;  // [directions][rows][spans]

  static constexpr int64_t kSpan = 1 << 15;
  ZOGX_INLINE int64_t spans() const { return width > kSpan ? ceil_div(width, kSpan) : 1; }
  ZOGX_INLINE int64_t parts() const { return directions * rows * spans(); }

  // A span's outputs at a direction's first point, and those that are subtracted, or null.
  template <class T>
  struct Row {
    const T *plus, *minus;
    const double* incoming;
    int64_t size;

    ZOGX_INLINE double difference(int64_t j) const {
      return double(widen(plus[j])) - (minus ? double(widen(minus[j])) : 0.0);
    }
  };

  // An infinite output, such as a mask, does no harm where no gradient comes in.
  template <class V>
  static ZOGX_INLINE V term(V gradient, V plus, V minus = V{}) {
    return gradient == 0 ? V{} : (plus - minus) * gradient;
  }

  template <class T>
  ZOGX_INLINE Row<T> row(int64_t k, int64_t r, int64_t span) const {
    const int64_t start = r * width + span * kSpan;
    const T* first = static_cast<const T*>(outputs) + start;
    const T* plus = first + (baseline + k * sides) * rows * width;
    const T* minus = sides == 2 ? plus + rows * width : baseline ? first : nullptr;
    return {plus, minus, incoming + start, smaller(kSpan, width - span * kSpan)};
  }

  // A scalar's weight is rounded in the order that stored seeds rely on.
  template <class T>
  ZOGX_INLINE double weight(const Row<T>& row, double sum) const {
    const double half = sides == 2 ? 0.5 : 1.0;
    if (is_scalar) return row.difference(0) * half * (*incoming / divisor * factor);
    return sum * half * (1 / divisor * factor);
  }
};

}  // namespace zogx
