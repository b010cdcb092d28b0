// NEON on AArch64: 4 lanes.
#pragma once

#include <arm_neon.h>

#include "core/scalar.h"
#include "cpu/vector.h"

namespace zogx::cpu {
namespace {

using F32 = float __attribute__((vector_size(16)));
using U32 = uint32_t __attribute__((vector_size(16)));
using I32 = int32_t __attribute__((vector_size(16)));

struct Register {
  using Type = U32;
  static constexpr int kCalls = 4;
  static ZOGX_INLINE U32 order() { return U32{0, 1, 2, 3}; }

  static ZOGX_INLINE void multiply(uint32_t constant, U32 word, U32& high, U32& low) {
    const U32 first = U32(vmull_n_u32(vget_low_u32(word), constant));
    const U32 second = U32(vmull_high_n_u32(word, constant));
    high = vuzp2q_u32(first, second);
    low = vuzp1q_u32(first, second);
  }

  static ZOGX_INLINE void transpose(U32 a, U32 b, U32 c, U32 d, U32* to) {
    const U32 ac0 = vzip1q_u32(a, c), ac1 = vzip2q_u32(a, c);
    const U32 bd0 = vzip1q_u32(b, d), bd1 = vzip2q_u32(b, d);
    to[0] = vzip1q_u32(ac0, bd0);
    to[1] = vzip2q_u32(ac0, bd0);
    to[2] = vzip1q_u32(ac1, bd1);
    to[3] = vzip2q_u32(ac1, bd1);
  }
};

struct Lanes : VectorLanes<F32, U32, I32, Register, 4> {
  static ZOGX_INLINE F fma(F a, F b, F c) { return vfmaq_f32(c, a, b); }
  static ZOGX_INLINE F sqrt(F x) { return vsqrtq_f32(x); }

  static ZOGX_INLINE Pair<F> interleave(Pair<F> z) {
    return {vzip1q_f32(z.even, z.odd), vzip2q_f32(z.even, z.odd)};
  }

  static ZOGX_INLINE F signs(const unsigned char* bits, unsigned i) {
    uint32_t word;
    memcpy(&word, bits + i / 32 * 4, sizeof word);
    return Rademacher::from_top_bit<F>((U{} + word) << (U{31, 30, 29, 28} - uint32_t(i % 32)));
  }

  static ZOGX_INLINE F load(const BFloat16* from) { return F(vshll_n_u16(halves(from), 16)); }
  static ZOGX_INLINE void store(BFloat16* to, F x) {
    const uint16x4_t bits = vshrn_n_u32(round_to_upper_half<U>(x), 16);
    store_unaligned(to, bits);
  }

  static ZOGX_INLINE F load(const Float16* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(halves(from)));
  }
  static ZOGX_INLINE void store(Float16* to, F x) {
    const float16x4_t bits = vcvt_f16_f32(x);
    store_unaligned(to, bits);
  }

 private:
  static ZOGX_INLINE uint16x4_t halves(const void* from) {
    return load_unaligned<uint16x4_t>(from);
  }
};

}  // namespace
}  // namespace zogx::cpu
