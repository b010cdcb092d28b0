// Launch plans. A launch's whole description travels by value, as the kernel's one argument, so
// nothing is copied or allocated first, and a CUDA graph can capture it.
#pragma once

#include "core/job.h"

namespace zogx::cuda {

constexpr int kThreads = 256;
constexpr int kGroup = 8;  // elements that a thread draws at once: one call, for the normal
constexpr int kMaxPieces = 44;
constexpr int kMaxShapes = 7;
constexpr int64_t kMaxBlocks = 0x7fffffff;

// A sum over fewer groups than this leaves a large GPU partly idle, so threads share out samples.
constexpr int64_t kBusyThreads = 1 << 18;

// A thread that makes points keeps 64 bytes of loads in flight.
ZOGX_INLINE constexpr int groups_per_thread(int element_size) { return 8 / element_size; }

enum class Kernel : int32_t { kPoints, kSums, kSharedSums };

struct Table {
  Job job;
  int32_t count;
  int32_t slices;  // threads that share the samples of one group
  uint32_t first_block[kMaxPieces + 1];
  Piece pieces[kMaxPieces];
  Shape shapes[kMaxShapes];

  ZOGX_INLINE uint32_t blocks() const { return first_block[count]; }

  ZOGX_INLINE int piece_of(uint32_t block) const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (first_block[middle] <= block) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};
static_assert(sizeof(Table) <= 4096, "the limit on a kernel's arguments that every driver allows");

// Groups are aligned in the stream, so a piece's first and last may be partly outside it.
ZOGX_INLINE int64_t count_groups(const Piece& piece) {
  return int64_t((uint64_t(piece.first) % kGroup + uint64_t(piece.size) + kGroup - 1) / kGroup);
}

inline int choose_slices(const Job& job, const Batch& batch) {
  if (!job.sums) return 1;
  int64_t groups = 0;
  for (int64_t i = 0; i < batch.count; ++i) groups += count_groups(batch.pieces[i]);
  // Launches run one after another, so each must fill the device.
  groups = ceil_div(groups, ceil_div(batch.count, kMaxPieces));
  int slices = 1;
  while (slices < kThreads && slices < ceil_div(job.samples, kSampleBlock) &&
         groups * slices < kBusyThreads) {
    slices *= 2;
  }
  return slices;
}

// Calls launch(kernel, table) until the batch is done. Returns false, before any launch, if a
// piece needs more blocks than a grid has.
template <class Launch>
bool plan(const Job& job, const Batch& batch, int element_size, const Launch& launch) {
  Table table{};
  table.job = job;
  table.slices = choose_slices(job, batch);
  const Kernel kernel =
      !job.sums ? Kernel::kPoints : (table.slices == 1 ? Kernel::kSums : Kernel::kSharedSums);
  const auto blocks_for = [&](const Piece& piece) {
    if (job.sums) return ceil_div(count_groups(piece), kThreads / table.slices);
    return ceil_div(count_groups(piece) * job.samples, kThreads * groups_per_thread(element_size));
  };
  for (int64_t i = 0; i < batch.count; ++i) {
    if (blocks_for(batch.pieces[i]) > kMaxBlocks) return false;
  }

  int shapes = 0;
  for (int64_t i = 0; i < batch.count; ++i) {
    Piece piece = batch.pieces[i];
    const bool strided = piece.shape != kContiguous;
    const int64_t blocks = blocks_for(piece);
    if (table.count == kMaxPieces || (strided && shapes == kMaxShapes) ||
        table.blocks() + blocks > kMaxBlocks) {
      launch(kernel, table);
      table.count = shapes = 0;
    }
    if (strided) {
      table.shapes[shapes] = batch.shapes[piece.shape];
      piece.shape = shapes++;
    }
    table.pieces[table.count] = piece;
    table.first_block[table.count + 1] = table.blocks() + uint32_t(blocks);
    ++table.count;
  }
  if (table.count > 0) launch(kernel, table);
  return true;
}

}  // namespace zogx::cuda
