// A GPU's values, which are one thread's, and how its threads are given to rows.
//
// kSplit neighbouring threads work on one row. They repeat its single values, and share out its
// arrays, so that each has few enough of a member's weights to keep them in registers.
#pragma once

#include "episode/job.h"

#undef ZOGX_INLINE  // what follows is for the device alone
#define ZOGX_INLINE __device__ __forceinline__
#define ZOGX_OUTLINED ZOGX_INLINE  // an array whose address is passed on could not be in registers
#define ZOGX_PRAGMA(text) _Pragma(#text)
// An array is in registers only if every loop over it is unrolled. The others are in local memory.
#define ZOGX_FOR_SIZED(i, count, is_small) \
  ZOGX_PRAGMA(unroll((is_small) ? (count) + 1 : 4)) for (int i = 0; i < (count); ++i)
#define ZOGX_FOR(i, count) ZOGX_FOR_SIZED(i, count, (count) <= 64 || (count) <= 8 * kSplit)

namespace zogx::episode {

using F = float;
using D = double;
using B = bool;
using Word = uint32_t;
using Lanes = OneLane;

// An int64 that wraps around, as torch's does. NVRTC has no -fwrapv, and takes a + 1 < a for false.
struct Q {
  int64_t value;
  Q() = default;
  ZOGX_INLINE Q(int64_t x) : value(x) {}
  ZOGX_INLINE operator int64_t() const { return value; }
};
ZOGX_INLINE Q operator+(Q a, Q b) { return uint64_t(a) + uint64_t(b); }
ZOGX_INLINE Q operator-(Q a, Q b) { return uint64_t(a) - uint64_t(b); }
ZOGX_INLINE Q operator*(Q a, Q b) { return uint64_t(a) * uint64_t(b); }
ZOGX_INLINE Q operator<<(Q a, Q b) { return uint64_t(a) << uint64_t(b); }
ZOGX_INLINE Q operator-(Q x) { return -uint64_t(x); }

constexpr int kAccumulators = 16;
constexpr uint32_t kWarp = 0xffffffffu;

template <class T>
ZOGX_INLINE T splat(T x) {
  return x;
}
ZOGX_INLINE Q splat(int64_t x) { return x; }

template <class T>
ZOGX_INLINE T select(B when, T a, T b) {
  return when ? a : b;
}

ZOGX_INLINE F to_F(D x) { return x; }
ZOGX_INLINE F to_F(Q x) { return x; }
ZOGX_INLINE D to_D(F x) { return x; }
ZOGX_INLINE D to_D(Q x) { return x; }
ZOGX_INLINE Q to_Q(F x) { return x; }
ZOGX_INLINE Q to_Q(D x) { return x; }

#define ZOGX_UNARY_AS(name, library)                  \
  ZOGX_INLINE F name(F x) { return ::library##f(x); } \
  ZOGX_INLINE D name(D x) { return ::library(x); }
#define ZOGX_UNARY(name) ZOGX_UNARY_AS(name, name)
#define ZOGX_BINARY(name)                                  \
  ZOGX_INLINE F name(F x, F y) { return ::name##f(x, y); } \
  ZOGX_INLINE D name(D x, D y) { return ::name(x, y); }
ZOGX_UNARY_FUNCTIONS(ZOGX_UNARY)
ZOGX_BINARY_FUNCTIONS(ZOGX_BINARY)
ZOGX_BINARY(copysign)
ZOGX_UNARY(sqrt)
ZOGX_UNARY(floor)
ZOGX_UNARY(ceil)
ZOGX_UNARY(trunc)
ZOGX_UNARY_AS(round, rint)
namespace library {
ZOGX_UNARY(tanh)
}

ZOGX_INLINE Q quotient(Q a, Q b) { return b == 0 || b == -1 ? -a : Q(a / b); }
ZOGX_INLINE bool any(B x) { return x; }
ZOGX_INLINE uint32_t bits_of(Word word) { return word; }
ZOGX_INLINE Word same_start(uint32_t start) { return start; }

// cpu_group.h describes each of the following. Here a group is a warp, and this its one thread.
struct Group {
  Pack pack;
  B is_real[kPack];
  Word start[kPack];

  ZOGX_INLINE Group(const Job& job, int64_t thread) : pack(job, thread / kSplit) {
    ZOGX_FOR(e, kPack) {
      is_real[e] = pack.is_real[e];
      start[e] = job.starts[pack.row[e]];
    }
  }
};

ZOGX_INLINE B is_place(int place) { return threadIdx.x % kSplit == place; }
ZOGX_INLINE bool any_in_group(B x) { return __any_sync(kWarp, x); }

template <class V>
ZOGX_INLINE V from_place(V x, int place) {
  return kSplit == 1 ? x : V(__shfl_sync(kWarp, x, place, kSplit));
}

template <class V>
ZOGX_INLINE V element(const V* parts, uint32_t i) {
  return from_place(parts[i / kSplit], i % kSplit);
}

template <int kCount, class From, class Keep>
ZOGX_INLINE bool spread_all(const From&, int64_t, int64_t, int, Keep) {
  return false;
}

template <class V, int kCount>
struct Storage {
  V part[kCount];
};

template <class V, class Stored>
struct Reader {
  using Value = V;
  const Stored* data;

  ZOGX_INLINE Reader(const Buffer& buffer, const Group& group, int e)
      : data(static_cast<const Stored*>(buffer.data) +
             (e < 0 ? group.pack.member : group.pack.row[e]) * buffer.stride) {}
};

template <class V, class Stored>
ZOGX_INLINE V spread(const Reader<V, Stored>& x, int64_t start, int64_t stride, int count) {
  return x.data[start + smaller(threadIdx.x % kSplit, count - 1) * stride];
}

template <class V, class Stored>
ZOGX_INLINE V take(const Reader<V, Stored>& x, int64_t start, int64_t stride, Q index) {
  return x.data[start + index.value * stride];
}

// A computed index would put the array in local memory, so a short one's parts are all looked at.
template <class V, int kParts>
ZOGX_INLINE V take(const V (&parts)[kParts], int64_t start, int64_t stride, Q index) {
  const uint32_t at = start + index.value * stride;
  V part = parts[kParts <= 16 ? 0 : at / kSplit];
  if constexpr (kParts <= 16) {
    ZOGX_FOR(k, kParts) part = select(at / kSplit == k, parts[k], part);
  }
  return from_place(part, at % kSplit);
}

template <class Stored, class V>
ZOGX_INLINE void write(const Buffer& buffer, const Group& group, int e, int64_t offset, V x,
                       int count = 1) {
  if (const int place = threadIdx.x % kSplit; group.is_real[e] && place < count) {
    static_cast<Stored*>(buffer.data)[group.pack.row[e] * buffer.stride + offset + place] = x;
  }
}

}  // namespace zogx::episode

#define ZOGX_KERNEL(play)                                                                    \
  extern "C" __global__ void zogx_episodes(const __grid_constant__ zogx::episode::Job job) { \
    play(job, zogx::episode::Group(job, int64_t(blockIdx.x) * blockDim.x + threadIdx.x));    \
  }
