// AVX-512 F, DQ, BW and VL: 16 lanes.
#pragma once

#ifndef ZOGX_INTRINSICS
#define ZOGX_INTRINSICS <immintrin.h>  // the tests put an emulation here
#endif
#include ZOGX_INTRINSICS

#include "core/scalar.h"
#include "cpu/vector.h"

namespace zogx::cpu {
namespace {

using F32 = float __attribute__((vector_size(64)));
using U32 = uint32_t __attribute__((vector_size(64)));
using I32 = int32_t __attribute__((vector_size(64)));
using U16 = uint16_t __attribute__((vector_size(32)));

// Words sit in the even lanes, where the multiplier reads them. The odd lanes hold leftovers.
struct Register {
  using Type = U32;
  static constexpr int kCalls = 8;
  static ZOGX_INLINE U32 order() { return U32{0, 0, 4, 0, 1, 0, 5, 0, 2, 0, 6, 0, 3, 0, 7, 0}; }

  static ZOGX_INLINE void multiply(uint32_t constant, U32 word, U32& high, U32& low) {
    const __m512i product = _mm512_mul_epu32(__m512i(word), __m512i(U32{} + constant));
    high = U32(_mm512_srli_epi64(product, 32));
    low = U32(product);
  }

  static ZOGX_INLINE void transpose(U32 a, U32 b, U32 c, U32 d, U32* to) {
    const U32 ab =
        __builtin_shufflevector(a, b, 0, 16, 2, 18, 4, 20, 6, 22, 8, 24, 10, 26, 12, 28, 14, 30);
    const U32 cd =
        __builtin_shufflevector(c, d, 0, 16, 2, 18, 4, 20, 6, 22, 8, 24, 10, 26, 12, 28, 14, 30);
    to[0] = U32(_mm512_unpacklo_epi64(__m512i(ab), __m512i(cd)));
    to[1] = U32(_mm512_unpackhi_epi64(__m512i(ab), __m512i(cd)));
  }
};

struct Lanes : VectorLanes<F32, U32, I32, Register, 4> {
  static ZOGX_INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
  static ZOGX_INLINE F sqrt(F x) { return _mm512_sqrt_ps(x); }

#ifdef __AVX512F__  // emulations lack these, and fall back on the shared bit operations
  static ZOGX_INLINE F exponent(F x) { return _mm512_getexp_ps(x); }
  static ZOGX_INLINE F mantissa(F x) {
    return _mm512_getmant_ps(x, _MM_MANT_NORM_1_2, _MM_MANT_SIGN_src);
  }
#endif

  static ZOGX_INLINE Pair<F> interleave(Pair<F> z) {
    return {__builtin_shufflevector(z.even, z.odd, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22,
                                    7, 23),
            __builtin_shufflevector(z.even, z.odd, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14,
                                    30, 15, 31)};
  }

  static ZOGX_INLINE F signs(const unsigned char* bits, unsigned i) {
    uint16_t mask;
    memcpy(&mask, bits + i / 8, sizeof mask);
    return _mm512_mask_blend_ps(mask, splat(1.0f), splat(-1.0f));
  }

  static ZOGX_INLINE F load(const BFloat16* from) {
    const U16 bits = load_unaligned<U16>(from);
#ifdef __AVX512F__  // one instruction, where the generic conversion takes three
    return F(U(_mm512_cvtepu16_epi32(__m256i(bits))) << 16);
#else
    return F(__builtin_convertvector(bits, U) << 16);
#endif
  }
  static ZOGX_INLINE void store(BFloat16* to, F x) {
    using Halves = uint16_t __attribute__((vector_size(64)));
    const Halves both = Halves(round_to_upper_half<U>(x));
    const Halves upper =
        __builtin_shufflevector(both, both, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29,
                                31, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    store_unaligned(to, load_unaligned<U16>(&upper));
  }

  static ZOGX_INLINE F load(const Float16* from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
  static ZOGX_INLINE void store(Float16* to, F x) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(x, 0));
  }
};

}  // namespace
}  // namespace zogx::cpu
