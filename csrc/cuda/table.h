// Launch plans. A launch's whole description travels by value, as a kernel argument, so nothing is
// copied or allocated first, and a CUDA graph can capture it.
#pragma once

#include "core/job.h"

#define ZOGX_DEVICE __device__ __forceinline__

namespace zogx::cuda {

constexpr int kThreads = 128;
constexpr int kGroup = 8;  // elements that a thread draws at once: one call, for the normal
constexpr int kMaxPieces = 40;
constexpr int kMaxShapes = 7;
constexpr int64_t kMaxBlocks = 0x7fffffff;

// In a table, the shape of a contiguous piece whose groups all start at multiples of 16 bytes.
constexpr int32_t kAligned = -2;

// A block's share of a launch.
struct Share {
  const Piece& piece;
  const Shape* shapes;
  uint32_t block;  // counted from the piece's first

  ZOGX_DEVICE int64_t locate(Side side, int64_t index) const;
};

// Kernels take it as a __grid_constant__, and so index it where it lies, without a copy.
template <class Job>
struct Table {
  Job job;
  int32_t count;
  uint32_t first_block[kMaxPieces + 1];
  Piece pieces[kMaxPieces];
  Shape shapes[kMaxShapes];

  uint32_t blocks() const { return first_block[count]; }

  ZOGX_DEVICE Share share() const {
    uint32_t low = 0, high = count;
    while (high - low > 1) {
      const uint32_t middle = (low + high) / 2;
      (first_block[middle] <= blockIdx.x ? low : high) = middle;
    }
    return {pieces[low], shapes, blockIdx.x - first_block[low]};
  }
};
static_assert(sizeof(Table<SumsJob>) + 8 <= 4096, "every driver allows so many bytes of arguments");

// Out of line, since its 64-bit divisions would otherwise be repeated at every access.
static __device__ __noinline__ int64_t locate_in(const Shape* shape, Side side, int64_t index) {
  return shape->locate(side, index);
}

ZOGX_DEVICE int64_t Share::locate(Side side, int64_t index) const {
  return piece.shape < 0 ? index : locate_in(shapes + piece.shape, side, index);
}

// The runs of kLength elements that a piece touches. They are aligned in the stream, so the first
// and the last may be partly outside the piece.
template <int kLength>
ZOGX_INLINE int64_t count_runs(const Piece& piece) {
  return int64_t((uint64_t(piece.first) % kLength + uint64_t(piece.size) + kLength - 1) / kLength);
}

template <class T>
bool is_aligned(const Piece& piece) {
  const auto starts_aligned = [&](const void* base, uint64_t width) {
    return !base || (reinterpret_cast<uintptr_t>(base) - piece.first * width) % 16 == 0;
  };
  return starts_aligned(piece.in, sizeof(T)) && starts_aligned(piece.out, sizeof(T)) &&
         starts_aligned(piece.moment[0], sizeof(Compute<T>)) &&
         starts_aligned(piece.moment[1], sizeof(Compute<T>)) &&
         piece.point_stride * sizeof(T) % 16 == 0;
}

// Calls launch(table) until the batch is done. Returns false, before any launch, if a piece needs
// more blocks than a grid has.
template <class T, class Job, class Blocks, class Launch>
bool plan(const Job& job, const Batch& batch, const Blocks& blocks_for, const Launch& launch) {
  for (int64_t i = 0; i < batch.count; ++i) {
    if (blocks_for(batch.pieces[i]) > kMaxBlocks) return false;
  }
  Table<Job> table{};
  table.job = job;
  int shapes = 0;
  for (int64_t i = 0; i < batch.count; ++i) {
    Piece piece = batch.pieces[i];
    const bool strided = piece.shape != kContiguous;
    const int64_t blocks = blocks_for(piece);
    if (table.count == kMaxPieces || (strided && shapes == kMaxShapes) ||
        table.blocks() + blocks > kMaxBlocks) {
      launch(table);
      table.count = shapes = 0;
    }
    if (strided) {
      table.shapes[shapes] = batch.shapes[piece.shape];
      piece.shape = shapes++;
    } else if (is_aligned<T>(piece)) {
      piece.shape = kAligned;
    }
    table.pieces[table.count] = piece;
    table.first_block[table.count + 1] = table.blocks() + uint32_t(blocks);
    ++table.count;
  }
  if (table.count > 0) launch(table);
  return true;
}

}  // namespace zogx::cuda
