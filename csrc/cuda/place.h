// For kernels in which a thread takes one group. Groups are aligned in the stream, so a piece's
// first and last may lie partly outside it.
#pragma once

#include "cuda/group.h"

namespace zogx::cuda {

// Where a group starts within its piece, and whether it can move in one go.
struct Place {
  int64_t start;
  bool whole;

  ZOGX_DEVICE Place(const Piece& piece, int64_t number)
      : start(number * kGroup - int64_t(uint64_t(piece.first) % kGroup)),
        whole(piece.shape == kAligned && start >= 0 && start + kGroup <= piece.size) {}
};

// Calls body(i, index) for the group's elements that lie inside the piece.
template <class Body>
ZOGX_DEVICE void each_inside(const Piece& piece, const Place& place, const Body& body) {
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    if (uint64_t(place.start + i) < uint64_t(piece.size)) body(i, place.start + i);
  }
}

ZOGX_DEVICE Eight<float> draw_group(const Noise& noise, uint64_t key, int64_t k, const Piece& piece,
                                    const Place& place) {
  Eight<float> z;
  with_source(noise, [&](auto source) {
    using D = decltype(source);
    z = looked_up<D>(noise, draw<D>(noise.stream(key, k, piece.leaf), piece.first + place.start));
  });
  return z;
}

}  // namespace zogx::cuda
