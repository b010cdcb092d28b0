// AVX2 with FMA and F16C: 8 lanes.
#pragma once

#include <immintrin.h>

#include "core/scalar.h"
#include "cpu/vector.h"

namespace zogx::cpu {
namespace {

using F32 = float __attribute__((vector_size(32)));
using U32 = uint32_t __attribute__((vector_size(32)));
using I32 = int32_t __attribute__((vector_size(32)));

// Words sit in the even lanes, where the multiplier reads them. The odd lanes hold leftovers.
struct Register {
  using Type = U32;
  static constexpr int kCalls = 4;
  static ZOGX_INLINE U32 order() { return U32{0, 0, 2, 0, 1, 0, 3, 0}; }

  static ZOGX_INLINE void multiply(uint32_t constant, U32 word, U32& high, U32& low) {
    const __m256i product = _mm256_mul_epu32(__m256i(word), __m256i(U32{} + constant));
    high = U32(_mm256_shuffle_epi32(product, 0xf5));
    low = U32(product);
  }

  static ZOGX_INLINE void transpose(U32 a, U32 b, U32 c, U32 d, U32* to) {
    const __m256 ac = _mm256_shuffle_ps(__m256(a), __m256(c), 0x88);
    const __m256 bd = _mm256_shuffle_ps(__m256(b), __m256(d), 0x88);
    const __m256i ab = __m256i(_mm256_unpacklo_ps(ac, bd));
    const __m256i cd = __m256i(_mm256_unpackhi_ps(ac, bd));
    to[0] = U32(_mm256_unpacklo_epi64(ab, cd));
    to[1] = U32(_mm256_unpackhi_epi64(ab, cd));
  }
};

// The eight draws of each byte. One load takes the place of four vector instructions.
struct Signs {
  alignas(32) float of[256][8] = {};
  constexpr Signs() {
    for (int i = 0; i < 256 * 8; ++i) of[i / 8][i % 8] = (i / 8 >> i % 8) & 1 ? -1 : 1;
  }
};
constexpr Signs kSigns;

struct Lanes : VectorLanes<F32, U32, I32, Register, 3> {
  static ZOGX_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
  static ZOGX_INLINE F sqrt(F x) { return _mm256_sqrt_ps(x); }
  // One instruction each, where gcc makes a comparison and a blend of the shared forms.
  static ZOGX_INLINE F at_most(F limit, F x) { return _mm256_min_ps(limit, x); }
  static ZOGX_INLINE F at_least(F limit, F x) { return _mm256_max_ps(limit, x); }

  static ZOGX_INLINE Pair<F> interleave(Pair<F> z) {
    return {__builtin_shufflevector(z.even, z.odd, 0, 8, 1, 9, 2, 10, 3, 11),
            __builtin_shufflevector(z.even, z.odd, 4, 12, 5, 13, 6, 14, 7, 15)};
  }

  static ZOGX_INLINE F signs(const unsigned char* bits, unsigned i) {
    return load_unaligned<F>(kSigns.of[bits[i / 8]]);
  }

  static ZOGX_INLINE F load(const BFloat16* from) {
    return F(U(_mm256_cvtepu16_epi32(halves(from))) << 16);
  }
  static ZOGX_INLINE void store(BFloat16* to, F x) {
    const __m256i bits = __m256i(round_to_upper_half<U>(x) >> 16);
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(to),
        _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
  }

  static ZOGX_INLINE F load(const Float16* from) { return _mm256_cvtph_ps(halves(from)); }
  static ZOGX_INLINE void store(Float16* to, F x) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, 0));
  }

 private:
  static ZOGX_INLINE __m128i halves(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
};

}  // namespace
}  // namespace zogx::cpu
