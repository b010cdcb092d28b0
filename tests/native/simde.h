// AVX-512's intrinsics, emulated on any x86 processor with AVX2.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512.h>

#define __m512i simde__m512i
#define _mm512_mul_epu32 simde_mm512_mul_epu32
#define _mm512_srli_epi64 simde_mm512_srli_epi64
#define _mm512_unpacklo_epi64 simde_mm512_unpacklo_epi64
#define _mm512_unpackhi_epi64 simde_mm512_unpackhi_epi64
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_sqrt_ps simde_mm512_sqrt_ps
#define _mm512_mask_blend_ps simde_mm512_mask_blend_ps

// Older releases of SIMDe lack these two, which are F16C's conversions at twice the width.
#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps widen_sixteen
#define _mm512_cvtps_ph(x, mode) narrow_sixteen(x)

inline simde__m512 widen_sixteen(__m256i x) {
  return __builtin_shufflevector(_mm256_cvtph_ps(_mm256_extracti128_si256(x, 0)),
                                 _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)), 0, 1, 2, 3, 4, 5,
                                 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
}

inline __m256i narrow_sixteen(simde__m512 x) {
  return _mm256_set_m128i(
      _mm256_cvtps_ph(__builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15), 0),
      _mm256_cvtps_ph(__builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7), 0));
}
