// One lane of arithmetic, for host and device, and the half-precision storage types.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define ZOGX_INLINE __host__ __device__ __forceinline__
// Before a template that calls what it is given, which may exist on one side only.
#define ZOGX_HOST_OR_DEVICE _Pragma("nv_exec_check_disable")
#else
// Forced, because this code is compiled once per instruction set: of several out-of-line copies
// the linker would keep any one, and it might hold instructions that the processor lacks.
#define ZOGX_INLINE inline __attribute__((always_inline))
#define ZOGX_HOST_OR_DEVICE
#endif

#if defined(__CUDACC__) || defined(__clang__)
#define ZOGX_UNROLL _Pragma("unroll")
#else
#define ZOGX_UNROLL _Pragma("GCC unroll 32")
#endif

namespace zogx {

template <class To, class From>
ZOGX_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
ZOGX_INLINE T load_unaligned(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
ZOGX_INLINE void store_unaligned(void* to, const T& value) {
  memcpy(to, &value, sizeof value);
}

ZOGX_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
ZOGX_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

#ifdef __CUDA_ARCH__
ZOGX_INLINE float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
ZOGX_INLINE double fused(double a, double b, double c) { return __fma_rn(a, b, c); }
ZOGX_INLINE float root(float x) { return __fsqrt_rn(x); }
ZOGX_INLINE double root(double x) { return __dsqrt_rn(x); }
#else
ZOGX_INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
ZOGX_INLINE double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }
ZOGX_INLINE float root(float x) { return __builtin_sqrtf(x); }
ZOGX_INLINE double root(double x) { return __builtin_sqrt(x); }
#endif

ZOGX_INLINE bool is_finite(float x) { return fabsf(x) < INFINITY; }
ZOGX_INLINE bool is_finite(double x) { return fabs(x) < double(INFINITY); }

// The operations that the distributions are written in. Each file cpu/lanes_*.h has a wider one.
struct OneLane {
  using F = float;
  using U = uint32_t;
  static ZOGX_INLINE F splat(float x) { return x; }
  static ZOGX_INLINE F fma(F a, F b, F c) { return fused(a, b, c); }
  static ZOGX_INLINE F sqrt(F x) { return root(x); }
  // A NaN in x stays one.
  static ZOGX_INLINE F at_most(F limit, F x) { return limit < x ? limit : x; }
  static ZOGX_INLINE F at_least(F limit, F x) { return limit > x ? limit : x; }
  static ZOGX_INLINE F to_float(U below_2_31) { return float(int32_t(below_2_31)); }
  // x = mantissa * 2^exponent with the mantissa in [1, 2), for a positive normal x.
  static ZOGX_INLINE F exponent(F x) { return to_float((bit_cast<U>(x) >> 23) - 127); }
  static ZOGX_INLINE F mantissa(F x) {
    return bit_cast<F>((bit_cast<U>(x) & 0x007fffffu) | 0x3f800000u);
  }
};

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
