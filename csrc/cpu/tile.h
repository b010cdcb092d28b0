// Moves a tile of a piece between its own layout and type, and an array in the compute type.
#pragma once

#include <type_traits>

#include "cpu/draws.h"

#ifdef __clang__
#define ZOGX_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define ZOGX_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace zogx::cpu {
namespace {

template <class T>
constexpr bool kIsHalf = sizeof(T) == 2;

template <class T>
ZOGX_INLINE F load(const T* from) {
  if constexpr (kIsHalf<T>) {
    return Lanes::load(from);
  } else {
    return load_unaligned<F>(from);
  }
}

template <class T>
ZOGX_INLINE void store(T* to, F x) {
  if constexpr (kIsHalf<T>) {
    Lanes::store(to, x);
  } else {
    store_unaligned(to, x);
  }
}

template <class T>
struct Tile {
  using C = Compute<T>;

  const Piece& piece;
  const Shape* shape;  // null if contiguous
  int64_t start;       // within the piece
  int count;

  int64_t element() const { return piece.first + start; }
  const T* in() const { return static_cast<const T*>(piece.in); }
  T* out(int64_t row) const { return static_cast<T*>(piece.out) + row * piece.point_stride; }

  Prefetch prefetch(int64_t row) const {
    if (shape) return {};
    const T* to = out(row) + start;
    return {reinterpret_cast<const char*>(in() ? in() + start : to),
            reinterpret_cast<const char*>(to), sizeof(T) / 2};
  }

  // The tile's input: the tensor's own memory where that will do, or else `buffer`.
  const C* read(C* buffer) const {
    if constexpr (!kIsHalf<T>) {
      if (is_array(in())) return in() + start;
    }
    runs(kIn, [&](int done, int64_t at, int64_t stride, int n) {
      const T* from = in() + at;
      int i = 0;
      if constexpr (kIsHalf<T>) {
        for (; stride == 1 && i + kWidth <= n; i += kWidth)
          store(buffer + done + i, load(from + i));
      }
      for (; i < n; ++i) buffer[done + i] = widen(load_unaligned<T>(from + i * stride));
    });
    return buffer;
  }

  // Where to put the tile's output before `write`: likewise.
  C* destination(int64_t row, C* buffer) const {
    if constexpr (!kIsHalf<T>) {
      if (is_array(out(row))) return out(row) + start;
    }
    return buffer;
  }

  void write(int64_t row, const C* values) const {
    if (!kIsHalf<T> && is_array(out(row))) return;
    runs(kOut, [&](int done, int64_t at, int64_t stride, int n) {
      T* to = out(row) + at;
      int i = 0;
      if constexpr (kIsHalf<T>) {
        for (; stride == 1 && i + kWidth <= n; i += kWidth) store(to + i, load(values + done + i));
      }
      for (; i < n; ++i) {
        T value;
        narrow(values[done + i], value);
        store_unaligned(to + i * stride, value);
      }
    });
  }

 private:
  // Weights that are mapped from a file may start at any byte.
  bool is_array(const T* base) const {
    return !shape && reinterpret_cast<uintptr_t>(base) % sizeof(T) == 0;
  }

  // Visits the tile as runs along the innermost axis.
  template <class Visit>
  void runs(Side side, const Visit& visit) const {
    if (!shape) return visit(0, start, 1, count);
    for (int done = 0; done < count;) {
      const int64_t index = start + done;
      const int n = int(smaller(count - done, shape->size[0] - index % shape->size[0]));
      visit(done, shape->locate(side, index), shape->stride[side][0], n);
      done += n;
    }
  }
};

// Cuts a range of a piece into tiles. Each fits kTile when its start is rounded down to a whole
// call, and none crosses a carry into the upper half of the call's number.
template <class T, class Visit>
void for_each_tile(const Piece& piece, const Shape* shape, int64_t begin, int64_t end,
                   const Visit& visit) {
  constexpr int64_t kCarry = int64_t(Draws<Normal>::kAlign) << 32;
  while (begin < end) {
    const int64_t element = piece.first + begin;
    const int64_t room =
        smaller(kTile - element % Draws<Rademacher>::kAlign, kCarry - element % kCarry);
    const int count = int(smaller(end - begin, room));
    visit(Tile<T>{piece, shape, begin, count});
    begin += count;
  }
}

}  // namespace
}  // namespace zogx::cpu
