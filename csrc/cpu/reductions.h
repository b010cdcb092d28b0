// Sums and maxima over arrays, in this instruction set's vectors.
#pragma once

#include <limits>

#include "core/slopes.h"
#include "cpu/tile.h"

namespace zogx::cpu {
namespace {

template <class C, int kLanes>
struct Vector {
  typedef C Type __attribute__((vector_size(kLanes * sizeof(C))));
};

template <class C, int kLanes, class T>
ZOGX_INLINE auto load_as(const T* from) {
  using V = typename Vector<C, kLanes>::Type;
  if constexpr (kIsHalf<T>) {
    V values{};
    for (int i = 0; i < kLanes; ++i) values[i] = widen(from[i]);
    return values;
  } else {
    return __builtin_convertvector(load_unaligned<typename Vector<T, kLanes>::Type>(from), V);
  }
}

template <class C, int kLanes>
ZOGX_INLINE C sum_of_lanes(const void* lanes) {
  if constexpr (kLanes == 1) {
    return load_unaligned<C>(lanes);
  } else {
    typename Vector<C, kLanes / 2>::Type halves[2];
    memcpy(halves, lanes, sizeof halves);
    halves[0] += halves[1];
    return sum_of_lanes<C, kLanes / 2>(halves);
  }
}

// The sum of term(arrays[i]...) over i. `term` takes numbers of type C, and vectors of them.
template <class C, class Term, class... T>
ZOGX_INLINE C sum_of(int64_t count, const Term& term, const T*... arrays) {
  constexpr int kLanes = (sizeof(F) < 16 ? 16 : sizeof(F)) / sizeof(C);
  typename Vector<C, kLanes>::Type even{}, odd{};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even += term(load_as<C, kLanes>(arrays + i)...);
    odd += term(load_as<C, kLanes>(arrays + i + kLanes)...);
  }
  if (i + kLanes <= count) {
    even += term(load_as<C, kLanes>(arrays + i)...);
    i += kLanes;
  }
  even += odd;
  C total = sum_of_lanes<C, kLanes>(&even);
  _Pragma("GCC unroll 1") for (; i < count; ++i) total += term(C(widen(arrays[i]))...);
  return total;
}

// For the parts [begin, end).
void run_slopes(const SlopesJob& given, int64_t begin, int64_t end) {
  const SlopesJob job = given;  // so that the compiler knows that no store changes it
  with_dtype(job.dtype, [&](auto type) {
    const int64_t spans = job.spans();
    int64_t k = begin / spans / job.rows, r = begin / spans % job.rows, span = begin % spans;
    for (int64_t at = begin; at < end; ++at) {
      const auto row = job.row<decltype(type)>(k, r, span);
      const auto term = [](auto... numbers) { return SlopesJob::term(numbers...); };
      const double sum = row.minus
                             ? sum_of<double>(row.size, term, row.incoming, row.plus, row.minus)
                             : sum_of<double>(row.size, term, row.incoming, row.plus);
      job.weights[at] = job.weight(row, sum);
      if (++span < spans) continue;
      span = 0;
      if (++r == job.rows) {
        r = 0;
        ++k;
      }
    }
  });
}

// The largest absolute value, or NaN if there is one. Without their signs, floats are ordered as
// their bits are.
double run_largest(Dtype dtype, const void* values, int64_t count) {
  double found = 0;
  with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    using Bits = std::conditional_t<sizeof(T) == 2, int16_t,
                                    std::conditional_t<sizeof(T) == 4, int32_t, int64_t>>;
    Bits most = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Bits bits = load_unaligned<Bits>(static_cast<const char*>(values) + i * sizeof(T));
      const Bits size = bits & std::numeric_limits<Bits>::max();
      most = size > most ? size : most;
    }
    found = widen(bit_cast<T>(most));
  });
  return found;
}

}  // namespace
}  // namespace zogx::cpu
