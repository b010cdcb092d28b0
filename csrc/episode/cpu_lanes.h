// The CPU's values: vectors of float32 (F), float64 (D), int64 (Q) and truth values (B).
//
// The few instructions that the compiler's vector types lack are named directly, since reading
// <immintrin.h> takes as long as compiling a whole kernel.
#pragma once

#include "cpu/vector.h"
#include "episode/job.h"

#if defined(__AVX512F__)
#define ZOGX_LOW 0, 1, 2, 3, 4, 5, 6, 7
#define ZOGX_HIGH 8, 9, 10, 11, 12, 13, 14, 15
#define ZOGX_ROUND "vrndscale"
#define ZOGX_BROADCAST_FOUR "vbroadcastf32x4"
#define ZOGX_VECTOR_ABI(kind) "_ZGVeN" ZOGX_LANES_##kind
#define ZOGX_LANES_F "16"
#define ZOGX_LANES_D "8"
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
#define ZOGX_LOW 0, 1, 2, 3
#define ZOGX_HIGH 4, 5, 6, 7
#define ZOGX_ROUND "vround"
#define ZOGX_BROADCAST_FOUR "vbroadcastf128"
#define ZOGX_VECTOR_ABI(kind) "_ZGVdN" ZOGX_LANES_##kind
#define ZOGX_LANES_F "8"
#define ZOGX_LANES_D "4"
constexpr int kLanes = 8, kRegisters = 16;
#else
#define ZOGX_LOW 0, 1
#define ZOGX_HIGH 2, 3
#define ZOGX_LANES_F "4"
#define ZOGX_LANES_D "2"
#ifdef __aarch64__
#define ZOGX_VECTOR_ABI(kind) "_ZGVnN" ZOGX_LANES_##kind
constexpr int kLanes = 4, kRegisters = 32;
#else
#define ZOGX_VECTOR_ABI(kind) "_ZGVbN" ZOGX_LANES_##kind
constexpr int kLanes = 4, kRegisters = 16;
#endif
#endif

#define ZOGX_OUTLINED inline __attribute__((noinline))
#define ZOGX_FOR(i, count) for (int i = 0; i < (count); ++i)
#define ZOGX_FOR_SIZED(i, count, is_small) ZOGX_FOR(i, count)  // a GPU unrolls the small ones

namespace zogx::episode {

template <class T, int kCount>
using Vector [[gnu::vector_size(sizeof(T) * kCount)]] = T;
constexpr int kHalf = kLanes / 2;

// Eight-byte lanes take two registers. gcc would compare one vector of that size lane by lane.
template <class T>
struct Wide {
  using Half = Vector<T, kHalf>;
  Half low, high;
};

using F = Vector<float, kLanes>;
using U = Vector<uint32_t, kLanes>;
using B = Vector<int32_t, kLanes>;  // 0 or -1
using D = Wide<double>;
using Q = Wide<int64_t>;

template <class V>
struct Lane;
template <>
struct Lane<F> {
  using Type = float;
};
template <>
struct Lane<B> {
  using Type = int32_t;
};
template <class T>
struct Lane<Wide<T>> {
  using Type = T;
};

// A value's lanes in memory.
template <class V>
struct Spilled {
  typename Lane<V>::Type at[kLanes];
};

template <class V>
ZOGX_INLINE Spilled<V> spill(const V& x) {
  return bit_cast<Spilled<V>>(x);
}

template <class V, class Function>
ZOGX_INLINE V by_lane(const Function& value_of) {
  Spilled<V> result;
  ZOGX_FOR(lane, kLanes) result.at[lane] = value_of(lane);
  return bit_cast<V>(result);
}

ZOGX_INLINE F splat(float x) { return x - F{}; }
ZOGX_INLINE D splat(double x) { return {x - D::Half{}, x - D::Half{}}; }
ZOGX_INLINE Q splat(int64_t x) { return {x - Q::Half{}, x - Q::Half{}}; }
ZOGX_INLINE B splat(bool x) { return B{} - int32_t(x); }

template <class T, class V>
ZOGX_INLINE Wide<T> widened(V x) {
  using Half = typename Wide<T>::Half;
  return {__builtin_convertvector(__builtin_shufflevector(x, x, ZOGX_LOW), Half),
          __builtin_convertvector(__builtin_shufflevector(x, x, ZOGX_HIGH), Half)};
}

template <class T, class Half>
ZOGX_INLINE Vector<T, kLanes> narrowed(Half low, Half high) {
  return __builtin_shufflevector(__builtin_convertvector(low, Vector<T, kHalf>),
                                 __builtin_convertvector(high, Vector<T, kHalf>), ZOGX_LOW,
                                 ZOGX_HIGH);
}

template <class T, class From>
ZOGX_INLINE Wide<T> converted(Wide<From> x) {
  using Half = typename Wide<T>::Half;
  return {__builtin_convertvector(x.low, Half), __builtin_convertvector(x.high, Half)};
}

ZOGX_INLINE F to_F(D x) { return narrowed<float>(x.low, x.high); }
ZOGX_INLINE F to_F(Q x) { return narrowed<float>(x.low, x.high); }
ZOGX_INLINE D to_D(F x) { return widened<double>(x); }
ZOGX_INLINE D to_D(Q x) { return converted<double>(x); }
ZOGX_INLINE Q to_Q(F x) { return widened<int64_t>(x); }
ZOGX_INLINE Q to_Q(D x) { return converted<int64_t>(x); }

#define ZOGX_ARITHMETIC(op)                               \
  template <class T>                                      \
  ZOGX_INLINE Wide<T> operator op(Wide<T> a, Wide<T> b) { \
    return {a.low op b.low, a.high op b.high};            \
  }
#define ZOGX_COMPARISON(op)                                     \
  template <class T>                                            \
  ZOGX_INLINE B operator op(Wide<T> a, Wide<T> b) {             \
    return narrowed<int32_t>(a.low op b.low, a.high op b.high); \
  }
// clang-format off
ZOGX_ARITHMETIC(+) ZOGX_ARITHMETIC(-) ZOGX_ARITHMETIC(*) ZOGX_ARITHMETIC(/) ZOGX_ARITHMETIC(&)
ZOGX_ARITHMETIC(|) ZOGX_ARITHMETIC(^) ZOGX_ARITHMETIC(<<) ZOGX_ARITHMETIC(>>)
ZOGX_COMPARISON(<) ZOGX_COMPARISON(<=) ZOGX_COMPARISON(==) ZOGX_COMPARISON(!=)

template <class T>
ZOGX_INLINE Wide<T> operator-(Wide<T> x) { return {-x.low, -x.high}; }
// clang-format on

ZOGX_INLINE F select(B when, F a, F b) { return when ? a : b; }
ZOGX_INLINE B select(B when, B a, B b) { return (when & a) | (~when & b); }
template <class T>
ZOGX_INLINE Wide<T> select(B when, Wide<T> a, Wide<T> b) {
  const Q mask = widened<int64_t>(when);
  return {mask.low ? a.low : b.low, mask.high ? a.high : b.high};
}

ZOGX_INLINE bool any(B x) {
#if defined(__AVX512F__)
  return __builtin_ia32_cvtd2mask512(x);
#elif defined(__AVX2__)
  return __builtin_ia32_movmskps256(F(x));
#else
  return x[0] | x[1] | x[2] | x[3];
#endif
}

ZOGX_INLINE F copysign(F size, F sign) {
  return F((U(size) & 0x7fffffffu) | (U(sign) & 0x80000000u));
}
ZOGX_INLINE D copysign(D size, D sign) {
  return bit_cast<D>((bit_cast<Q>(size) & splat(INT64_MAX)) |
                     (bit_cast<Q>(sign) & splat(INT64_MIN)));
}

#if defined(__AVX2__)
#define ZOGX_INSTRUCTION(name, builtin, x86, x86_mode, arm)        \
  ZOGX_INLINE F name(F x) {                                        \
    asm(x86 "ps " x86_mode "%1, %0" : "=v"(x) : "v"(x));           \
    return x;                                                      \
  }                                                                \
  ZOGX_INLINE D name(D x) {                                        \
    asm(x86 "pd " x86_mode "%1, %0" : "=v"(x.low) : "v"(x.low));   \
    asm(x86 "pd " x86_mode "%1, %0" : "=v"(x.high) : "v"(x.high)); \
    return x;                                                      \
  }
#elif defined(__aarch64__)
#define ZOGX_INSTRUCTION(name, builtin, x86, x86_mode, arm) \
  ZOGX_INLINE F name(F x) {                                 \
    asm(arm " %0.4s, %1.4s" : "=w"(x) : "w"(x));            \
    return x;                                               \
  }                                                         \
  ZOGX_INLINE D name(D x) {                                 \
    asm(arm " %0.2d, %1.2d" : "=w"(x.low) : "w"(x.low));    \
    asm(arm " %0.2d, %1.2d" : "=w"(x.high) : "w"(x.high));  \
    return x;                                               \
  }
#else
#define ZOGX_INSTRUCTION(name, builtin, x86, x86_mode, arm)                              \
  ZOGX_OUTLINED F name(F x) {                                                            \
    return by_lane<F>([&](int lane) { return __builtin_##builtin##f(x[lane]); });        \
  }                                                                                      \
  ZOGX_OUTLINED D name(D x) {                                                            \
    return by_lane<D>([&](int lane) { return __builtin_##builtin(spill(x).at[lane]); }); \
  }
#endif
ZOGX_INSTRUCTION(sqrt, sqrt, "vsqrt", "", "fsqrt")
ZOGX_INSTRUCTION(round, rint, ZOGX_ROUND, "$8, ", "frintn")
ZOGX_INSTRUCTION(floor, floor, ZOGX_ROUND, "$9, ", "frintm")
ZOGX_INSTRUCTION(ceil, ceil, ZOGX_ROUND, "$10, ", "frintp")
ZOGX_INSTRUCTION(trunc, trunc, ZOGX_ROUND, "$11, ", "frintz")

// glibc's libmvec has a function for a whole vector, or else its weak symbol is null.
template <class Function, class V, class... Rest>
[[gnu::const]] ZOGX_OUTLINED V each_lane(Function* function, V x, Rest... rest) {
  ZOGX_FOR(lane, int(sizeof x / sizeof x[0])) x[lane] = function(x[lane], rest[lane]...);
  return x;
}

template <class Whole, class Single, class... V>
ZOGX_INLINE auto from_library(Whole* whole, Single* single, V... x) {
  return __builtin_expect(whole != nullptr, 1) ? whole(x...) : each_lane(single, x...);
}

#define ZOGX_SYMBOLS(name, abi, LIST)                                                          \
  [[gnu::weak, gnu::const]] F name##_F(LIST(F)) asm(ZOGX_VECTOR_ABI(F) abi #name "f");         \
  [[gnu::weak, gnu::const]] D::Half name##_D(LIST(D::Half)) asm(ZOGX_VECTOR_ABI(D) abi #name); \
  float name##_float(LIST(float)) asm(#name "f");                                              \
  double name##_double(LIST(double)) asm(#name);
#define ZOGX_ONCE(type) type
#define ZOGX_TWICE(type) type, type
#define ZOGX_UNARY(name)                                                      \
  ZOGX_SYMBOLS(name, "v_", ZOGX_ONCE)                                         \
  ZOGX_INLINE F name(F x) { return from_library(name##_F, name##_float, x); } \
  ZOGX_INLINE D name(D x) {                                                   \
    return {from_library(name##_D, name##_double, x.low),                     \
            from_library(name##_D, name##_double, x.high)};                   \
  }
#define ZOGX_BINARY(name)                                                             \
  ZOGX_SYMBOLS(name, "vv_", ZOGX_TWICE)                                               \
  ZOGX_INLINE F name(F x, F y) { return from_library(name##_F, name##_float, x, y); } \
  ZOGX_INLINE D name(D x, D y) {                                                      \
    return {from_library(name##_D, name##_double, x.low, y.low),                      \
            from_library(name##_D, name##_double, x.high, y.high)};                   \
  }
ZOGX_UNARY_FUNCTIONS(ZOGX_UNARY)
ZOGX_BINARY_FUNCTIONS(ZOGX_BINARY)
namespace library {
ZOGX_UNARY(tanh)
}

// Rounds toward zero. No vector unit divides integers, but below 2^52 a double's quotient is exact.
ZOGX_OUTLINED Q quotient(Q a, Q b) {
  const Q least = splat(-(int64_t(1) << 52)), most = -least;
  if (!any((a < least) | (most < a) | (b < least) | (most < b))) return to_Q(to_D(a) / to_D(b));
  const auto x = spill(a), y = spill(b);
  return by_lane<Q>([&](int lane) {
    return y.at[lane] == 0 || y.at[lane] == -1 ? -x.at[lane] : x.at[lane] / y.at[lane];
  });
}

// One word of Philox's state, for each lane's own sample.
struct Word {
  U lanes;
};
ZOGX_INLINE Word operator^(Word a, Word b) { return {a.lanes ^ b.lanes}; }
ZOGX_INLINE Word operator^(Word a, uint32_t b) { return {a.lanes ^ b}; }
ZOGX_INLINE Word operator^(uint32_t a, Word b) { return b ^ a; }
ZOGX_INLINE U bits_of(Word word) { return word.lanes; }

ZOGX_INLINE Product<Word> multiply(uint32_t constant, Word word) {
  using Pairs = Vector<uint64_t, kHalf>;
  const auto times = [constant](Pairs x) {  // the lower half of each pair
#if defined(__AVX512F__)
    return Pairs(
        __builtin_ia32_pmuludq512_mask(B(x), B(U{} + constant), Vector<long long, 8>{}, 0xff));
#elif defined(__AVX2__)
    return Pairs(__builtin_ia32_pmuludq256(B(x), B(U{} + constant)));
#else
    return (x & 0xffffffffu) * constant;
#endif
  };
  const U even = U(times(Pairs(word.lanes))), odd = U(times(Pairs(word.lanes) >> 32));
  constexpr U lane{ZOGX_LOW, ZOGX_HIGH};
  return {{__builtin_shuffle(even, odd, (lane | 1u) + (lane & 1u) * kLanes)},
          {word.lanes * constant}};
}

struct NoRegister {
  static constexpr int kCalls = 0;
};

// What the distributions of csrc/core and tanh are written in.
struct Lanes : cpu::VectorLanes<F, U, B, NoRegister, 0> {
  static ZOGX_INLINE F sqrt(F x) { return episode::sqrt(x); }
  static ZOGX_INLINE F fma(F a, F b, F c) {
#if defined(__AVX512F__)
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif defined(__AVX2__)
    return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(__aarch64__)
    asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
#else
    return a * b + c;
#endif
  }
#ifdef __AVX2__  // one instruction each, where gcc makes a comparison and a blend
  static ZOGX_INLINE F at_most(F limit, F x) {
    asm("vminps %2, %1, %0" : "=v"(x) : "v"(limit), "v"(x));
    return x;
  }
  static ZOGX_INLINE F at_least(F limit, F x) {
    asm("vmaxps %2, %1, %0" : "=v"(x) : "v"(limit), "v"(x));
    return x;
  }
#endif
};

}  // namespace zogx::episode
