// One lane of arithmetic, for host and device. Episode kernels include it each time that they are
// compiled, so it does without <cmath>, which takes longer to read than most of them.
#pragma once

#ifdef __CUDACC_RTC__  // NVRTC has no standard headers
using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
#else
#include <cstdint>
#include <cstring>
#endif

#ifdef __CUDACC__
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

}  // namespace zogx
