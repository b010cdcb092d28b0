// The half-precision storage types, and their conversions, for host and device.
#pragma once

#include <cmath>

#include "core/lane.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace zogx {

ZOGX_INLINE bool is_finite(float x) { return fabsf(x) < INFINITY; }
ZOGX_INLINE bool is_finite(double x) { return fabs(x) < double(INFINITY); }

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

ZOGX_INLINE float widen(float x) { return x; }
ZOGX_INLINE double widen(double x) { return x; }
ZOGX_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t(x.bits) << 16); }
ZOGX_INLINE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t sign = uint32_t(x.bits & 0x8000) << 16, rest = x.bits & 0x7fff;
  if (rest >= 0x7c00) return bit_cast<float>(sign | 0x7f800000u | rest << 13);
  if (rest >= 0x0400) return bit_cast<float>(sign | ((rest << 13) + (112u << 23)));
  return bit_cast<float>(sign | bit_cast<uint32_t>(float(rest) * 0x1p-24f));
#endif
}

// The type that arithmetic on a storage type is done in.
template <class T>
using Compute = decltype(widen(T{}));

// Rounds to the nearest bf16, ties to even, and leaves it in the upper half of each lane. A NaN
// stays one only if its lower half is zero.
template <class U>
ZOGX_INLINE U round_bits(U bits) {
  return bits + 0x7fffu + ((bits >> 16) & 1u);
}

// Likewise, for any NaN.
template <class U, class F>
ZOGX_INLINE U round_to_upper_half(F x) {
  const U bits = bit_cast<U>(x);
  return x != x ? bits | 0x00400000u : round_bits(bits);
}

// Rounds to nearest, ties to even.
ZOGX_INLINE void narrow(float x, float& to) { to = x; }
ZOGX_INLINE void narrow(double x, double& to) { to = x; }
ZOGX_INLINE void narrow(float x, BFloat16& to) {
#ifdef __CUDA_ARCH__
  to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(x));
#else
  to.bits = uint16_t(round_to_upper_half<uint32_t>(x) >> 16);
#endif
}
ZOGX_INLINE void narrow(float x, Float16& to) {
#ifdef __CUDA_ARCH__
  to.bits = __half_as_ushort(__float2half_rn(x));
#else
  const uint32_t bits = bit_cast<uint32_t>(x), size = bits & 0x7fffffffu;
  uint32_t rest;
  if (size >= 0x47800000u) {
    rest = size > 0x7f800000u ? 0x7e00 : 0x7c00;
  } else if (size >= 0x38800000u) {
    rest = (size - (112u << 23) + 0x0fffu + ((size >> 13) & 1u)) >> 13;
  } else {
    // Floats near 0.5 are spaced as fp16's subnormals are, so the addition does the rounding.
    rest = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000u;
  }
  to.bits = uint16_t(((bits >> 16) & 0x8000) | rest);
#endif
}

}  // namespace zogx
