// The noise of one tile, for one sample. Needs a Lanes.
//
// A Draws starts at an element that is a multiple of kAlign, and `at(i)` gives two vectors of draws
// from its i-th element on. It may be read to the end of the last pair that its count touches.
#pragma once

#include "core/job.h"

namespace zogx::cpu {
namespace {

using F = Lanes::F;
using U = Lanes::U;
constexpr int kWidth = Lanes::kWidth;
constexpr int kStep = 2 * kWidth;

// A tile's sums and words stay in the first-level cache.
constexpr int kTile = 4096;

// Fetches a tile's memory while its words are computed, which would leave the memory bus idle.
struct Prefetch {
  const char* in = nullptr;
  const char* out = nullptr;
  int width = 0;  // bytes to fetch for each element drawn

  ZOGX_INLINE void operator()(int begin, int end) const {
    for (int at = (begin * width + 63) & ~63; at < end * width; at += 64) {
      __builtin_prefetch(in + at, 0, 2);
      __builtin_prefetch(out + at, 0, 2);
    }
  }
};

template <class D>
class Draws {
 public:
  static constexpr int kAlign = 4 * D::kPerWord;

  ZOGX_INLINE Draws(const Stream& stream, int64_t first, int count, Prefetch prefetch = {}) {
    generate(stream, first, count, prefetch);
  }
  template <class Job>
  ZOGX_INLINE Draws(const Job& job, int64_t k, uint32_t leaf, int64_t first, int count,
                    Prefetch prefetch = {})
      : Draws(job.noise.stream(job.noise.seed.get(), k, leaf), first, count, prefetch) {}

  ZOGX_INLINE Pair<F> at(unsigned i) const {
    if constexpr (D::kPerWord == 2) {
      return Lanes::interleave(apart(i));
    } else {
      return {Lanes::signs(bytes(), i), Lanes::signs(bytes(), i + kWidth)};
    }
  }

  // The same draws as `at`, but the even elements in one vector and the odd in the other.
  ZOGX_INLINE Pair<F> apart(unsigned i) const {
    if constexpr (D::kPerWord == 2) {
      return D::template pair<Lanes>(words_[i / kStep]);
    } else {
      const uint32_t word = load_unaligned<uint32_t>(bytes() + i / 32 * 4) >> i % 32;
      const U odd = (U{} + word) << (30u - 2u * Lanes::indices());
      return {D::template from_top_bit<F>(odd + odd), D::template from_top_bit<F>(odd)};
    }
  }

 private:
  static constexpr int kPerBatch = Lanes::kCalls * kAlign;
  static constexpr int kVectors = Lanes::kCalls * 4 / kWidth;

  ZOGX_INLINE const unsigned char* bytes() const {
    return reinterpret_cast<const unsigned char*>(words_);
  }

  __attribute__((noinline)) void generate(const Stream stream, int64_t first, int count,
                                          const Prefetch prefetch) {
    const uint64_t call = uint64_t(first) / kAlign;
    for (int batch = 0; batch * kPerBatch < count; ++batch) {
      if (D::kPerWord == 2)
        prefetch(batch * kPerBatch, int(smaller((batch + 1) * kPerBatch, count)));
      Lanes::words(stream, uint32_t(call >> 32), uint32_t(call) + batch * Lanes::kCalls,
                   words_ + batch * kVectors);
    }
  }

  U words_[(kTile + kPerBatch - 1) / kPerBatch * kVectors];
};

template <>
class Draws<Tabulated> {
 public:
  static constexpr int kAlign = Draws<RoundingBits>::kAlign;

  template <class Job>
  ZOGX_INLINE Draws(const Job& job, int64_t k, uint32_t leaf, int64_t first, int count,
                    Prefetch prefetch = {})
      : bits_(job, k, leaf, first, count, prefetch), table_(job.noise.table) {}

  ZOGX_INLINE Pair<F> at(unsigned i) const { return looked_up(bits_.at(i)); }
  ZOGX_INLINE Pair<F> apart(unsigned i) const { return looked_up(bits_.apart(i)); }

 private:
  ZOGX_INLINE Pair<F> looked_up(Pair<F> bits) const {
    uint32_t places[kStep];
    float z[kStep];
    memcpy(places, &bits, sizeof places);
    for (int i = 0; i < kStep; ++i) z[i] = table_[places[i]];
    return bit_cast<Pair<F>>(z);
  }

  Draws<RoundingBits> bits_;
  const float* table_;
};

template <>
class Draws<Factors> {
 public:
  static constexpr int kAlign = 1;

  Draws(const PointsJob& job, int64_t k, uint32_t, int64_t first, int count, Prefetch = {}) {
    const Factors f = job.factors;
    const float* left = f.left + k * f.rank * f.rows;
    const float* right = f.right + k * f.rank * f.columns;
    int64_t row = first / f.columns, column = first % f.columns;
    for (int done = 0; done < count; ++row) {
      const int n = int(smaller(count - done, f.columns - column));
      float* __restrict z = z_ + done;
      for (int i = 0; i < n; ++i) z[i] = left[row] * right[column + i];
      for (int64_t j = 1; j < f.rank; ++j) {
        const float a = left[j * f.rows + row];
        const float* b = right + j * f.columns + column;
        for (int i = 0; i < n; ++i) z[i] = fused(a, b[i], z[i]);
      }
      done += n;
      column = 0;
    }
    memset(z_ + count, 0, kStep * sizeof(float));
    scale_ = f.scale;
  }

  ZOGX_INLINE Pair<F> at(int i) const {
    return {load_unaligned<F>(z_ + i) * scale_, load_unaligned<F>(z_ + i + kWidth) * scale_};
  }

 private:
  alignas(64) float z_[kTile + kStep];
  float scale_;
};

// Writes the draws from `begin` on, up to the end of the pair that holds `end`, to `to[0...]`.
template <class D>
ZOGX_INLINE void spill(const Draws<D>& draws, int begin, int end, float* to) {
  for (int i = begin; i < end; i += kStep) {
    const Pair<F> z = draws.at(i);
    store_unaligned(to + (i - begin), z.even);
    store_unaligned(to + (i - begin) + kWidth, z.odd);
  }
}

}  // namespace
}  // namespace zogx::cpu
