// Transposed and channels-last tensors go through a contiguous buffer, block by block.
//
// The stream runs along a tensor's rows. Where memory runs along its columns, a row touches another
// cache line at each element. A block of many rows uses those lines whole.
#pragma once

#include <cstring>
#include <utility>

#include "core/job.h"

namespace zogx::cpu {

// Moves elements of Word's size, without looking at them.
template <class Word>
class Staging {
 public:
  Staging(const Piece& piece, const Shape& shape) : piece_(piece), shape_(shape) {}

  // `points` is the number of rows of `out` that the job may write.
  bool helps(int64_t points) const {
    const bool in = piece_.in && is_turned(kIn);
    return is_dense(kOut) ? in
                          : points == 1 && is_turned(kOut) && (in || !piece_.in || is_dense(kIn));
  }

  // Calls run(piece, begin, end) so that it covers the elements [begin, end) once.
  template <class Run>
  __attribute__((noinline)) void cover(int64_t begin, int64_t end, const Run& run) const {
    const int64_t length = shape_.size[0], first = ceil_div(begin, length), last = end / length;
    if (first >= last) return run(piece_, begin, end);
    run(piece_, begin, first * length);
    run(piece_, last * length, end);

    // Short rows lie end to end. Long ones are cut, and padded so as not to share cache sets.
    const bool whole = length <= kColumns;
    const int64_t pitch = whole ? length : kColumns + 64 / sizeof(Word);
    const int64_t height = kElements / pitch / kSide * kSide;
    alignas(64) Word buffer[kElements];
    for (int64_t row = first; row < last; row += height) {
      for (int64_t column = 0; column < length; column += kColumns) {
        const Block block{row,    smaller(height, last - row),
                          column, smaller(kColumns, length - column),
                          pitch,  buffer};
        if (piece_.in && !is_dense(kIn)) move<kIn>(block);
        const int64_t count = whole ? block.rows * length : block.columns;
        for (int64_t i = 0; i < (whole ? 1 : block.rows); ++i) {
          run(part((row + i) * length + column, count, buffer + i * pitch), 0, count);
        }
        if (!is_dense(kOut)) move<kOut>(block);
      }
    }
  }

 private:
  typedef Word Vector __attribute__((vector_size(16)));
  static constexpr int kSide = 16 / sizeof(Word);
  static constexpr int64_t kWidth = sizeof(Word), kColumns = 512, kElements = (288 << 10) / kWidth;

  struct Block {
    int64_t row, rows, column, columns, pitch;
    Word* buffer;
  };

  bool is_turned(Side side) const { return shape_.size[1] > 1 && shape_.stride[side][1] == 1; }

  bool is_dense(Side side) const {
    int64_t expected = 1;
    for (int axis = 0; axis < kMaxDims; expected *= shape_.size[axis++]) {
      if (shape_.size[axis] > 1 && shape_.stride[side][axis] != expected) return false;
    }
    return true;
  }

  Piece part(int64_t start, int64_t count, Word* staged) const {
    Piece part = piece_;
    if (part.in) part.in = is_dense(kIn) ? memory(kIn) + start * kWidth : (void*)staged;
    part.out = is_dense(kOut) ? memory(kOut) + start * kWidth : (void*)staged;
    for (void*& moment : part.moment) {
      if (moment) moment = static_cast<char*>(moment) + start * (kWidth == 8 ? 8 : 4);
    }
    part.first += start;
    part.size = count;
    part.shape = kContiguous;
    return part;
  }

  char* memory(Side side) const {
    return static_cast<char*>(side == kIn ? const_cast<void*>(piece_.in) : piece_.out);
  }

  // From the input to the buffer, or from the buffer to the output.
  template <Side kWhich>
  void move(const Block& block) const {
    const int64_t along = shape_.stride[kWhich][0] * kWidth, down = block.pitch * kWidth;
    for (int64_t done = 0; done < block.rows;) {
      const int64_t row = block.row + done;  // from it on, so many rows are neighbours in memory:
      const int64_t rows = smaller(block.rows - done, shape_.size[1] - row % shape_.size[1]);
      char* own =
          memory(kWhich) + shape_.locate(kWhich, row * shape_.size[0] + block.column) * kWidth;
      char* staged = reinterpret_cast<char*>(block.buffer) + done * down;
      for (int64_t j = 0; j < block.columns; j += kSide) {
        const int64_t columns = smaller(kSide, block.columns - j);
        prefetch(own + (j + 2 * kSide) * along, along, block.columns - j - 2 * kSide, rows);
        int64_t i = 0;
        for (; columns == kSide && i + kSide <= rows; i += kSide) {
          char *a = own + j * along + i * kWidth, *b = staged + i * down + j * kWidth;
          kWhich == kIn ? transpose(a, along, b, down) : transpose(b, down, a, along);
        }
        for (int64_t k = j; k < j + columns; ++k) {
          for (int64_t r = i; r < rows; ++r) {
            char *a = own + k * along + r * kWidth, *b = staged + r * down + k * kWidth;
            kWhich == kIn ? memcpy(b, a, kWidth) : memcpy(a, b, kWidth);
          }
        }
      }
      done += rows;
    }
  }

  static void prefetch(const char* at, int64_t along, int64_t columns, int64_t rows) {
    for (int64_t j = 0; j < smaller(columns, kSide); ++j) {
      for (int64_t byte = 0; byte < rows * kWidth; byte += 64) {
        __builtin_prefetch(at + j * along + byte, 0, 2);
      }
    }
  }

  template <int kHalf, size_t... kLane>
  static Vector zip(Vector a, Vector b, std::index_sequence<kLane...>) {
    return __builtin_shufflevector(a, b, (kHalf * kSide / 2 + kLane / 2 + kLane % 2 * kSide)...);
  }

  // A square of vectors. Each round zips the upper half of them with the lower.
  static void transpose(const char* from, int64_t from_step, char* to, int64_t to_step) {
    Vector v[kSide], next[kSide];
#pragma GCC unroll 8
    for (int i = 0; i < kSide; ++i) memcpy(&v[i], from + i * from_step, 16);
#pragma GCC unroll 3
    for (int round = 1; round < kSide; round *= 2) {
#pragma GCC unroll 4
      for (int i = 0; i < kSide / 2; ++i) {
        next[2 * i] = zip<0>(v[i], v[i + kSide / 2], std::make_index_sequence<kSide>{});
        next[2 * i + 1] = zip<1>(v[i], v[i + kSide / 2], std::make_index_sequence<kSide>{});
      }
#pragma GCC unroll 8
      for (int i = 0; i < kSide; ++i) v[i] = next[i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < kSide; ++i) memcpy(to + i * to_step, &v[i], 16);
  }

  const Piece& piece_;
  const Shape& shape_;
};

// Calls run(piece, begin, end) for parts that cover the range, contiguous ones where that helps.
template <class Run>
void run_staged(const Batch& batch, const Piece& piece, int64_t points, int64_t begin, int64_t end,
                const Run& run) {
  if (piece.shape == kContiguous) return run(piece, begin, end);
  const auto in_words_of = [&](auto word) {
    const Staging<decltype(word)> staging(piece, batch.shapes[piece.shape]);
    staging.helps(points) ? staging.cover(begin, end, run) : run(piece, begin, end);
  };
  if (batch.dtype == Dtype::kFloat64) return in_words_of(uint64_t{});
  batch.dtype == Dtype::kFloat32 ? in_words_of(uint32_t{}) : in_words_of(uint16_t{});
}

}  // namespace zogx::cpu
