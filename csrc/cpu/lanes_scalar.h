// The portable back end: one lane.
#pragma once

#include "core/distributions.h"
#include "core/scalar.h"
#include "core/stream.h"

namespace zogx::cpu {
namespace {

struct Lanes : OneLane {
  static constexpr int kWidth = 1;
  static constexpr int kCalls = 1;

  static ZOGX_INLINE void words(const Stream& stream, uint32_t high, uint32_t call, U* to) {
    const auto output = stream.call(high, call);
    for (int i = 0; i < 4; ++i) to[i] = output.word[i];
  }

  static ZOGX_INLINE U indices() { return 0; }
  static ZOGX_INLINE Pair<F> interleave(Pair<F> z) { return z; }
  static ZOGX_INLINE F signs(const unsigned char* bits, unsigned i) {
    return Rademacher::from_top_bit<F>(U(bits[i / 8] >> (i % 8)) << 31);
  }

  template <class Half>
  static ZOGX_INLINE F load(const Half* from) {
    return widen(load_unaligned<Half>(from));
  }
  template <class Half>
  static ZOGX_INLINE void store(Half* to, F x) {
    Half value;
    narrow(x, value);
    store_unaligned(to, value);
  }
};

}  // namespace
}  // namespace zogx::cpu
