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

// Gives all lanes of a row the value that its lane `place` has.
template <class V>
ZOGX_INLINE V from_place(V x, int place) {
  if constexpr (kSplit == 1) {
    return x;
  } else if constexpr (sizeof(V) == sizeof(F)) {
    return __builtin_shuffle(x, kLane % kGroup + place * kGroup);
  } else {
    const auto half =
        __builtin_shuffle(x.low, x.high, widened<int64_t>(kLane % kGroup + place * kGroup).low);
    return {half, half};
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
