// How the CPU's lanes are given to rows, and how values get to and from memory.
//
// A group is kGroup packs, and lane l works on pack l % kGroup. With kSplit = 1 each lane has its
// own. Otherwise kSplit lanes repeat a row's single values, and share out its arrays, so that
// fewer members' weights have to stay in the cache.
#pragma once

#include "episode/cpu_lanes.h"

namespace zogx::episode {

constexpr int kGroup = kLanes / kSplit;
constexpr int kAccumulators = kRegisters * 3 / 4;
constexpr B kLane{ZOGX_LOW, ZOGX_HIGH};

struct Group {
  Pack packs[kGroup];
  B is_real[kPack];
  Word start[kPack];

  ZOGX_OUTLINED Group(const Job& job, int64_t number) {
    ZOGX_FOR(i, kGroup) packs[i] = Pack(job, number * kGroup + i);
    ZOGX_FOR(e, kPack) {
      is_real[e] = by_lane<B>([&](int lane) { return -packs[lane % kGroup].is_real[e]; });
      start[e].lanes =
          U(by_lane<B>([&](int lane) { return job.starts[packs[lane % kGroup].row[e]]; }));
    }
  }
};

// Which of a row's kSplit lanes is the given one.
ZOGX_INLINE B is_place(int place) { return kLane / kGroup == place; }

// Gives all lanes of a row its element `i` of an array. The group's elements lie side by side, so
// this is one load that repeats them.
template <class V>
ZOGX_INLINE V element(const V* parts, uint32_t i) {
  if constexpr (kSplit == 1) {
    return parts[i];
  } else if constexpr (sizeof(V) != sizeof(F)) {
    const V x = parts[i / kSplit];
    const Q places = widened<int64_t>(kLane % kGroup + int(i % kSplit) * kGroup);
    const auto half = __builtin_shuffle(x.low, x.high, places.low);
    return {half, half};
  } else {
#ifdef __AVX2__
    using Bytes = const char[4 * kGroup];
    Bytes& own = reinterpret_cast<Bytes*>(parts)[i];
    V x;
    if constexpr (kGroup == 1) asm("vbroadcastss %1, %0" : "=v"(x) : "m"(own));
    if constexpr (kGroup == 2) asm("vbroadcastsd %1, %0" : "=v"(x) : "m"(own));
    if constexpr (kGroup == 4) asm(ZOGX_BROADCAST_FOUR " %1, %0" : "=v"(x) : "m"(own));
    if constexpr (kGroup == 8) asm("vbroadcastf32x8 %1, %0" : "=v"(x) : "m"(own));
    return x;
#else
    return __builtin_shuffle(parts[i / kSplit], kLane % kGroup + int(i % kSplit) * kGroup);
#endif
  }
}

// Room for a member's matrix, which may be too large for a thread's stack.
template <class V, int kCount>
struct Storage {
  V* const part = static_cast<V*>(__builtin_aligned_alloc(64, (kCount * sizeof(V) + 63) / 64 * 64));
  ~Storage() { __builtin_free(part); }
};

// A tensor in memory, from which each lane reads its own row or member.
template <class V, class Stored>
struct Reader {
  using Value = V;
  const Stored* data[kGroup];

  // `e` is an episode of the pack, or -1 for the member.
  ZOGX_OUTLINED Reader(const Buffer& buffer, const Group& group, int e) {
    ZOGX_FOR(i, kGroup) {
      const int64_t index = e < 0 ? group.packs[i].member : group.packs[i].row[e];
      data[i] = static_cast<const Stored*>(buffer.data) + index * buffer.stride;
    }
  }

  ZOGX_INLINE auto at(int lane, int64_t offset) const {
    const Stored value = data[lane % kGroup][offset];
    if constexpr (__is_same(Stored, bool)) {
      return -int32_t(value);
    } else {
      return value;
    }
  }
};

// A row's lane `place` gets element start + place * stride. Lanes past `count` repeat the last.
template <class V, class Stored>
ZOGX_OUTLINED V spread(const Reader<V, Stored>& x, int64_t start, int64_t stride, int count) {
  Spilled<V> result;
  ZOGX_FOR(place, kSplit) {
    const int64_t offset = start + smaller(place, count - 1) * stride;
    ZOGX_UNROLL
    ZOGX_FOR(i, kGroup) result.at[place * kGroup + i] = x.at(i, offset);
  }
  return bit_cast<V>(result);
}

// Writes the spreads from start, start + 1 and so on, by transposing a square of elements.
ZOGX_OUTLINED void spread_square(const Reader<F, float>& x, int64_t start, int64_t stride,
                                 int count, F* to) {
  F rows[kLanes], next[kLanes];
  ZOGX_UNROLL
  ZOGX_FOR(lane, kLanes) {
    const int64_t offset = start + smaller(lane / kGroup, count - 1) * stride;
    rows[lane] = load_unaligned<F>(x.data[lane % kGroup] + offset);
  }
  constexpr B kZip = kLane / 2 + kLane % 2 * kLanes;
  _Pragma("GCC unroll 1") for (int round = 1; round < kLanes; round *= 2) {
    ZOGX_UNROLL
    ZOGX_FOR(i, kHalf) {
      next[2 * i] = __builtin_shuffle(rows[i], rows[i + kHalf], kZip);
      next[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + kHalf], kZip + kHalf);
    }
    ZOGX_UNROLL
    ZOGX_FOR(i, kLanes) rows[i] = next[i];
  }
  ZOGX_UNROLL
  ZOGX_FOR(i, kLanes) to[i] = rows[i];
}

// Calls keep(t, the spread from start + t) for each t below kCount, if it has a quick way to.
template <int kCount, class From, class Keep>
ZOGX_INLINE bool spread_all(const From& x, int64_t start, int64_t stride, int count, Keep keep) {
  if constexpr (__is_same(From, Reader<F, float>) && kCount >= kLanes) {
    for (int done = 0; done < kCount; done += kLanes) {
      const int first = smaller(done, kCount - kLanes);
      F square[kLanes];
      spread_square(x, start + first, stride, count, square);
      ZOGX_FOR(t, kLanes) keep(first + t, square[t]);
    }
    return true;
  }
  return false;
}

// Each row gets its element start + index * stride.
template <class V, class Stored>
ZOGX_OUTLINED V take(const Reader<V, Stored>& x, int64_t start, int64_t stride, Q index) {
  const auto own = spill(index);
  return by_lane<V>([&](int lane) { return x.at(lane, start + own.at[lane] * stride); });
}

template <class V>
ZOGX_OUTLINED V take(const V* parts, int64_t start, int64_t stride, Q index) {
  const auto own = spill(index);
  using T = typename Lane<V>::Type;
  return by_lane<V>([&](int lane) {
    const int64_t at = (start + own.at[lane] * stride) * kGroup + lane % kGroup;
    return load_unaligned<T>(reinterpret_cast<const char*>(parts) + at * sizeof(T));
  });
}

// Each of a row's first `count` lanes writes the element offset + place.
template <class Stored, class V>
ZOGX_OUTLINED void write(const Buffer& buffer, const Group& group, int e, int64_t offset, V x,
                         int count = 1) {
  const auto lanes = spill(x);
  ZOGX_FOR(i, kGroup) {
    if (!group.packs[i].is_real[e]) continue;
    Stored* to = static_cast<Stored*>(buffer.data) + group.packs[i].row[e] * buffer.stride + offset;
    ZOGX_FOR(place, smaller(count, kSplit)) to[place] = lanes.at[place * kGroup + i];
  }
}

// Whether any row of the group is true. All of its lanes get the same answer.
ZOGX_INLINE bool any_in_group(B x) { return any(x); }

ZOGX_INLINE Word same_start(uint32_t start) { return {U{} + start}; }

}  // namespace zogx::episode

#define ZOGX_KERNEL(play)                                                       \
  extern "C" void zogx_episodes(const zogx::episode::Job* job, int64_t group) { \
    play(*job, zogx::episode::Group(*job, group));                              \
  }
