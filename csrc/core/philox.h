// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
//
// Each word of the state has a type of its own. A vector back end passes one word as a vector and
// three as scalars, and the products that are the same in all lanes then stay scalar: 4 of the 20.
#pragma once

#include "core/lane.h"

namespace zogx {

template <class W>
struct Product {
  W high, low;
};

ZOGX_INLINE Product<uint32_t> multiply(uint32_t constant, uint32_t word) {
#ifdef __CUDA_ARCH__  // one instruction, where a 64-bit product also adds a zero to its upper half
  return {__umulhi(constant, word), constant * word};
#else
  const uint64_t product = uint64_t(constant) * word;
  return {uint32_t(product >> 32), uint32_t(product)};
#endif
}

template <class W>
struct PhiloxOutput {
  W word[4];
};

template <int kRound = 0, class A, class B, class C, class D>
ZOGX_INLINE auto philox(const A& c0, const B& c1, const C& c2, const D& c3, uint32_t k0,
                        uint32_t k1) {
  if constexpr (kRound == 10) {
    return PhiloxOutput<A>{{c0, c1, c2, c3}};
  } else {
    const auto p = multiply(0xd2511f53u, c0);
    const auto q = multiply(0xcd9e8d57u, c2);
    return philox<kRound + 1>(q.high ^ (c1 ^ k0), q.low, p.high ^ (c3 ^ k1), p.low,
                              k0 + 0x9e3779b9u, k1 + 0xbb67ae85u);
  }
}

}  // namespace zogx
