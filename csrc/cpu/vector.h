// What the vector back ends share, in the compiler's own vector types.
#pragma once

#include "core/distributions.h"
#include "core/stream.h"

namespace zogx::cpu {
namespace {

// One word of Philox's state for many calls. Several registers advance together, since a round
// is a chain of dependent instructions that would leave the multiplier idle.
template <class Register, int kCount>
struct Words {
  typename Register::Type part[kCount];
};

template <class R, int N>
ZOGX_INLINE Words<R, N> operator^(Words<R, N> a, const Words<R, N>& b) {
  ZOGX_UNROLL
  for (int i = 0; i < N; ++i) a.part[i] ^= b.part[i];
  return a;
}

template <class R, int N>
ZOGX_INLINE Words<R, N> operator^(Words<R, N> a, uint32_t b) {
  ZOGX_UNROLL
  for (int i = 0; i < N; ++i) a.part[i] ^= b;
  return a;
}

template <class R, int N>
ZOGX_INLINE Words<R, N> operator^(uint32_t a, const Words<R, N>& b) {
  return b ^ a;
}

template <class R, int N>
ZOGX_INLINE Product<Words<R, N>> multiply(uint32_t constant, const Words<R, N>& words) {
  Product<Words<R, N>> product;
  ZOGX_UNROLL
  for (int i = 0; i < N; ++i) {
    R::multiply(constant, words.part[i], product.high.part[i], product.low.part[i]);
  }
  return product;
}

// `Register` holds one word of each of Register::kCalls calls, in the lanes that `order` gives.
template <class Float, class Unsigned, class Signed, class Register, int kRegisters>
struct VectorLanes {
  using F = Float;
  using U = Unsigned;
  static constexpr int kWidth = sizeof(F) / sizeof(float);
  static constexpr int kCalls = Register::kCalls * kRegisters;

  // The words of kCalls calls, in the stream's order.
  static ZOGX_INLINE void words(const Stream& stream, uint32_t high, uint32_t call, U* to) {
    Words<Register, kRegisters> low;
    ZOGX_UNROLL
    for (int i = 0; i < kRegisters; ++i) {
      low.part[i] = Register::order() + uint32_t(call + i * Register::kCalls);
    }
    const auto output = stream.call(high, low);
    ZOGX_UNROLL
    for (int i = 0; i < kRegisters; ++i) {
      Register::transpose(output.word[0].part[i], output.word[1].part[i], output.word[2].part[i],
                          output.word[3].part[i], to + i * (4 * Register::kCalls / kWidth));
    }
  }

  static ZOGX_INLINE U indices() {
    U lanes{};
    for (int i = 0; i < kWidth; ++i) lanes[i] = i;
    return lanes;
  }
  static ZOGX_INLINE F splat(float x) { return x - F{}; }
  static ZOGX_INLINE F at_most(F limit, F x) { return limit < x ? limit : x; }
  static ZOGX_INLINE F at_least(F limit, F x) { return limit > x ? limit : x; }
  static ZOGX_INLINE F to_float(U x) { return __builtin_convertvector(Signed(x), F); }
  static ZOGX_INLINE F exponent(F x) { return to_float((U(x) >> 23) - 127u); }
  static ZOGX_INLINE F mantissa(F x) { return F((U(x) & 0x007fffffu) | 0x3f800000u); }
};

}  // namespace
}  // namespace zogx::cpu
