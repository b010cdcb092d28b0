// A group is eight neighbouring elements in one thread's registers: its way from and to memory, and
// its noise.
#pragma once

#include <type_traits>

#include "cuda/table.h"

namespace zogx::cuda {

template <class T>
struct alignas(16) Eight {
  T at[kGroup];
};

// Moves 16 bytes at a time. Left alone, the compiler splits a struct into its elements.
template <class T>
ZOGX_DEVICE Eight<T> load(const T* from) {
  Eight<T> values;
#pragma unroll
  for (int i = 0; i < int(sizeof values / 16); ++i) {
    const uint4 part = reinterpret_cast<const uint4*>(from)[i];
    memcpy(reinterpret_cast<char*>(&values) + 16 * i, &part, 16);
  }
  return values;
}

// To the device's memory.
template <class T>
ZOGX_DEVICE void store(T* to, const Eight<T>& values) {
#pragma unroll
  for (int i = 0; i < int(sizeof values / 16); ++i) {
    uint4 part;
    memcpy(&part, reinterpret_cast<const char*>(&values) + 16 * i, 16);
    __stwb(reinterpret_cast<uint4*>(to) + i, part);
  }
}

// The group whose i-th element is value(i).
template <class Value>
ZOGX_DEVICE auto group_of(const Value& value) {
  Eight<std::decay_t<decltype(value(0))>> values;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) values.at[i] = value(i);
  return values;
}

template <class T>
ZOGX_DEVICE Eight<Compute<T>> widen_all(const Eight<T>& values) {
  if constexpr (std::is_same_v<T, BFloat16>) {  // one instruction for each, from the packed pairs
    const auto pairs = bit_cast<uint4>(values);
    const uint32_t pair[] = {pairs.x, pairs.y, pairs.z, pairs.w};
    return group_of([&](int i) {
      return bit_cast<float>(i % 2 ? pair[i / 2] & 0xffff0000u : pair[i / 2] << 16);
    });
  } else {
    return group_of([&](int i) { return widen(values.at[i]); });
  }
}

template <class T>
ZOGX_DEVICE Eight<T> narrow_all(const Eight<Compute<T>>& wide) {
  if constexpr (sizeof(T) == 2) {  // one instruction for two
    const auto pair = [&](int i) {
      if constexpr (std::is_same_v<T, BFloat16>) {
        return bit_cast<uint32_t>(__floats2bfloat162_rn(wide.at[i], wide.at[i + 1]));
      } else {
        return bit_cast<uint32_t>(__floats2half2_rn(wide.at[i], wide.at[i + 1]));
      }
    };
    return bit_cast<Eight<T>>(uint4{pair(0), pair(2), pair(4), pair(6)});
  } else {
    return wide;
  }
}

struct DeviceLane : OneLane {
  // The correctly rounded root of a squared radius. These are the steps of CUDA's own, without its
  // branch for zeros, subnormals and infinities, none of which can occur.
  static ZOGX_INLINE float sqrt(float x) {
    float inverse = 0;
#ifdef __CUDA_ARCH__
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
#endif
    const float guess = x * inverse;
    return fused(fused(-guess, guess, x), inverse * 0.5f, guess);
  }
};

// Rademacher draws, from the lowest eight bits.
ZOGX_DEVICE Eight<float> signs(uint32_t bits) {
  return group_of([=](int i) { return bits & (1u << i) ? -1.0f : 1.0f; });
}

// Selected, not indexed: an index known only at run time would put the words in memory.
ZOGX_DEVICE uint32_t select_word(const PhiloxOutput<uint32_t>& output, uint32_t number) {
  const uint32_t lower = number & 1 ? output.word[1] : output.word[0];
  const uint32_t upper = number & 1 ? output.word[3] : output.word[2];
  return number & 2 ? upper : lower;
}

// The draws of a distribution that makes two of each word.
template <class D>
ZOGX_DEVICE Eight<float> from_words(const PhiloxOutput<uint32_t>& output) {
  Eight<float> z;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Pair<float> pair = D::template pair<DeviceLane>(output.word[i]);
    z.at[2 * i] = pair.even;
    z.at[2 * i + 1] = pair.odd;
  }
  return z;
}

// The draws of the group from `element`, a multiple of eight, on.
template <class D>
ZOGX_DEVICE Eight<float> draw(const Stream& stream, uint64_t element) {
  const auto output = stream.call(element / (4 * D::kPerWord));
  if constexpr (D::kPerWord == 2) {
    return from_words<D>(output);
  } else {
    return signs(select_word(output, element % 128 / 32) >> element % 32);
  }
}

// Turns the bits of Tabulated noise into its draws, and leaves any other draws as they are.
template <class D>
ZOGX_DEVICE Eight<float> looked_up(const Noise& noise, const Eight<float>& z) {
  if constexpr (std::is_same_v<D, Tabulated>) {
    return group_of([&](int i) { return noise.table[bit_cast<uint32_t>(z.at[i])]; });
  } else {
    return z;
  }
}

}  // namespace zogx::cuda
