// A thread's eight elements: their noise, and their way from and to memory.
#pragma once

#include "cuda/table.h"

namespace zogx::cuda {

template <class T>
struct alignas(16) Eight {
  T at[kGroup];
};

ZOGX_INLINE bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

// Moves 16 bytes at a time. Left alone, the compiler splits a struct into its elements.
template <class T>
ZOGX_INLINE Eight<T> load_aligned(const T* from) {
  Eight<T> values;
#ifdef __CUDA_ARCH__
  ZOGX_UNROLL
  for (int i = 0; i < int(sizeof values / 16); ++i) {
    const uint4 part = reinterpret_cast<const uint4*>(from)[i];
    memcpy(reinterpret_cast<char*>(&values) + 16 * i, &part, 16);
  }
#else
  values = *reinterpret_cast<const Eight<T>*>(from);  // so a sanitizer checks the alignment
#endif
  return values;
}

template <class T>
ZOGX_INLINE void store_aligned(T* to, const Eight<T>& values) {
#ifdef __CUDA_ARCH__
  ZOGX_UNROLL
  for (int i = 0; i < int(sizeof values / 16); ++i) {
    uint4 part;
    memcpy(&part, reinterpret_cast<const char*>(&values) + 16 * i, 16);
    __stwb(reinterpret_cast<uint4*>(to) + i, part);
  }
#else
  *reinterpret_cast<Eight<T>*>(to) = values;
#endif
}

template <class T>
ZOGX_INLINE Eight<Compute<T>> widen_all(const Eight<T>& values) {
  Eight<Compute<T>> wide;
  ZOGX_UNROLL
  for (int i = 0; i < kGroup; ++i) wide.at[i] = widen(values.at[i]);
  return wide;
}

template <class T>
ZOGX_INLINE Eight<T> narrow_all(const Eight<Compute<T>>& wide) {
  Eight<T> values;
  ZOGX_UNROLL
  for (int i = 0; i < kGroup; ++i) narrow(wide.at[i], values.at[i]);
  return values;
}

// Out of line, since its 64-bit divisions would otherwise be repeated at every access.
#ifdef __CUDACC__
__host__ __device__ __noinline__
#endif
    inline int64_t locate(const Shape* shape, Side side, int64_t index) {
  return shape->locate(side, index);
}

struct Group {
  const Piece& piece;
  const Shape* shape;  // null if contiguous
  int64_t start;       // within the piece; negative if the first group starts before it

  ZOGX_INLINE Group(const Table& table, const Piece& piece, int64_t number)
      : piece(piece),
        shape(piece.shape == kContiguous ? nullptr : table.shapes + piece.shape),
        start(number * kGroup - int64_t(uint64_t(piece.first) % kGroup)) {}

  ZOGX_INLINE uint64_t element() const { return uint64_t(piece.first + start); }
  ZOGX_INLINE bool holds(int i) const { return uint64_t(start + i) < uint64_t(piece.size); }

  // `layout` is `shape` for the tensors themselves, and null for their moments.
  template <class T>
  ZOGX_INLINE Eight<T> load(const T* base, const Shape* layout) const {
    if (is_whole(base, layout)) return load_aligned(base + start);
    Eight<T> values{};
    ZOGX_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      if (holds(i)) values.at[i] = base[layout ? locate(layout, kIn, start + i) : start + i];
    }
    return values;
  }

  template <class T>
  ZOGX_INLINE void store(T* base, const Shape* layout, const Eight<T>& values) const {
    if (is_whole(base, layout)) return store_aligned(base + start, values);
    ZOGX_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      if (holds(i)) base[layout ? locate(layout, kOut, start + i) : start + i] = values.at[i];
    }
  }

 private:
  template <class T>
  ZOGX_INLINE bool is_whole(const T* base, const Shape* layout) const {
    return !layout && start >= 0 && start + kGroup <= piece.size && is_aligned(base + start);
  }
};

// The draws of the eight elements from `element`, a multiple of eight, on.
template <class D>
ZOGX_INLINE Eight<float> draw(const Stream& stream, uint64_t element) {
  const auto output = stream.call(element / (4 * D::kPerWord));
  Eight<float> z;
  if constexpr (D::kPerWord == 2) {
    ZOGX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Pair<float> pair = D::template pair<OneLane>(output.word[i]);
      z.at[2 * i] = pair.even;
      z.at[2 * i + 1] = pair.odd;
    }
  } else {
    // Selected, not indexed: an index known only at run time would put the words in memory.
    const uint32_t bit = uint32_t(element) % 128;
    const uint32_t lower = bit & 32 ? output.word[1] : output.word[0];
    const uint32_t upper = bit & 32 ? output.word[3] : output.word[2];
    const uint32_t bits = (bit & 64 ? upper : lower) >> (bit % 32);
    ZOGX_UNROLL
    for (int i = 0; i < kGroup; ++i) z.at[i] = D::template from_top_bit<float>(bits << (31 - i));
  }
  return z;
}

// The noise of one group, sample by sample.
template <class D>
struct Source {
  const Job& job;
  uint64_t key;
  uint32_t leaf;
  uint64_t element;

  ZOGX_INLINE Source(const Job& job, uint64_t key, uint32_t leaf, uint64_t element)
      : job(job), key(key), leaf(leaf), element(element) {}

  ZOGX_INLINE Eight<float> operator()(int64_t k) const {
    return draw<D>(job.stream(key, k, leaf), element);
  }
};

template <>
struct Source<LowRank> {
  const LowRank& f;
  int32_t row[kGroup], column[kGroup];

  ZOGX_INLINE Source(const Job& job, uint64_t, uint32_t, uint64_t element) : f(job.low_rank) {
    int64_t r = int64_t(element) / f.columns, c = int64_t(element) - r * f.columns;
    ZOGX_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      row[i] = int32_t(smaller(r, f.rows - 1));  // the last group may reach past the matrix
      column[i] = int32_t(c);
      if (++c == f.columns) c = 0, ++r;
    }
  }

  ZOGX_INLINE Eight<float> operator()(int64_t k) const {
    const float* left = f.left + k * f.rank * f.rows;
    const float* right = f.right + k * f.rank * f.columns;
    Eight<float> z;
    ZOGX_UNROLL
    for (int i = 0; i < kGroup; ++i) z.at[i] = left[row[i]] * right[column[i]];
    ZOGX_ROLLED
    for (int64_t j = 1; j < f.rank; ++j) {
      left += f.rows, right += f.columns;
      ZOGX_UNROLL
      for (int i = 0; i < kGroup; ++i) z.at[i] = fused(left[row[i]], right[column[i]], z.at[i]);
    }
    ZOGX_UNROLL
    for (int i = 0; i < kGroup; ++i) z.at[i] *= f.scale;
    return z;
  }
};

}  // namespace zogx::cuda
