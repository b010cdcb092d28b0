// From an address to Philox's counter and key. This is a stored format: see docs/stream.md.
#pragma once

#include "core/philox.h"

namespace zogx {

constexpr int64_t kElementLimit = int64_t(1) << 56;
constexpr int64_t kSampleLimit = int64_t(1) << 32;
constexpr int64_t kLeafLimit = int64_t(1) << 32;
constexpr int64_t kStepLimit = int64_t(1) << 56;

// Weighted sums are taken in blocks of so many samples, and then over the blocks in order.
constexpr int kSampleBlock = 32;

enum class Purpose : uint32_t { kNoise, kLeftFactor, kRightFactor, kRounding, kStepSeed };

// The endless sequence of 32-bit words that one tensor's draws are made from, four to a call.
struct Stream {
  uint64_t seed;
  Purpose purpose;
  uint32_t distribution;
  uint32_t sample;
  uint32_t leaf;

  // `low` is the lower half of the call's number, or a vector of such, and `high` its upper half.
  template <class W>
  ZOGX_INLINE PhiloxOutput<W> call(uint32_t high, const W& low) const {
    return call(high, low, sample);
  }

  // Likewise for another sample than the stream's own, or for a vector of samples.
  template <class W, class S>
  ZOGX_INLINE auto call(uint32_t high, const W& low, const S& samples) const {
    const uint32_t tag = uint32_t(purpose) << 28 | distribution << 24;
    return philox(tag | high, low, samples, leaf, uint32_t(seed), uint32_t(seed >> 32));
  }

  ZOGX_INLINE PhiloxOutput<uint32_t> call(uint64_t number) const {
    return call(uint32_t(number >> 32), uint32_t(number));
  }
};

}  // namespace zogx
