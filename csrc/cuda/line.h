// How the kernels for large tensors share out a piece.
//
// A line is 128 elements, aligned in the stream, which is one call of Rademacher noise. Four
// threads share it, and take its 16 groups in turn. So neighbouring threads touch neighbouring
// memory, each pays for its set-up over 32 elements, and each needs the same byte of a call's four
// words.
//
// A whole line, which is aligned in memory and lies inside its piece, goes from registers straight
// to memory. Any other goes through shared memory, where the block takes one element a thread.
#pragma once

#include "cuda/group.h"

namespace zogx::cuda {

constexpr int kLine = 128;
constexpr int kLineThreads = 4;
constexpr int kBlockLines = kThreads / kLineThreads;
constexpr int kThreadGroups = kLine / kGroup / kLineThreads;
constexpr int kGroupStride = kGroup * kLineThreads;  // between one thread's groups
static_assert(kThreads == kLine);

struct Line {
  int64_t start;  // within the piece; negative if the first line starts before it
  bool whole;

  Line() = default;
  ZOGX_DEVICE Line(const Piece& piece, int64_t number)
      : start(number * kLine - int64_t(uint64_t(piece.first) % kLine)),
        whole(piece.shape == kAligned && start >= 0 && start + kLine <= piece.size) {}
};

// This thread's line within the block, and its first element within the line.
ZOGX_DEVICE int own_line() { return threadIdx.x / kLineThreads; }
ZOGX_DEVICE int own_offset() { return threadIdx.x % kLineThreads * kGroup; }

// A block's lines in shared memory.
template <class C>
struct Lines {
  Eight<C> groups[kBlockLines][kLine / kGroup];

  ZOGX_DEVICE Eight<C>& own(int g) {
    return groups[own_line()][g * kLineThreads + threadIdx.x % kLineThreads];
  }
  ZOGX_DEVICE C element(int line) const {
    return groups[line][threadIdx.x / kGroup].at[threadIdx.x % kGroup];
  }
};

// Calls use(g, z) with the draws of this thread's groups, in the line from element `first` on.
template <class D, class Use>
ZOGX_DEVICE void draw_line(const Stream& stream, uint64_t first, const Use& use) {
  const uint64_t call = first / (4 * D::kPerWord);
  if constexpr (D::kPerWord == 2) {
    // A line never crosses a carry into the upper half of the call's number.
    const uint32_t own = uint32_t(call) + threadIdx.x % kLineThreads;
#pragma unroll
    for (int g = 0; g < kThreadGroups; ++g) {
      use(g, from_words<D>(stream.call(uint32_t(call >> 32), own + g * kLineThreads)));
    }
  } else {
    const auto output = stream.call(call);
#pragma unroll
    for (int g = 0; g < kThreadGroups; ++g) use(g, signs(output.word[g] >> own_offset()));
  }
}

}  // namespace zogx::cuda
