// What an episode kernel is called with. zogx/control/kernel/program.py writes it, as int64s.
//
// The printed source defines these before it includes a header of this folder:
//   ZOGX_PACK     the episodes of one member that are played side by side, to reuse its weights
//   ZOGX_SPLIT    the lanes that work on each row, which share out the elements of its arrays
//   ZOGX_BUFFERS  the number of tensors that the kernel reads or writes
#pragma once

#include "core/lane.h"

namespace zogx::episode {

constexpr int kPack = ZOGX_PACK;
constexpr int kSplit = ZOGX_SPLIT;

struct Buffer {
  void* data;
  int64_t stride;  // in elements, from one row or member to the next; 0 if they all share it
};

// Row r is episode r % episodes of member r / episodes.
struct Job {
  int64_t rows, episodes;
  int64_t first_step, last_step;
  uint64_t seed;
  const int64_t* starts;  // for each row; rows with the same number get the same draws
  Buffer buffers[ZOGX_BUFFERS];
};

// The rows of one pack. A place past the end repeats a real row, and its results are dropped.
struct Pack {
  int64_t member, row[kPack];
  bool is_real[kPack];

  Pack() = default;
  ZOGX_INLINE Pack(const Job& job, int64_t number) {
    const int64_t packs = ceil_div(job.episodes, kPack);  // of each member
    member = smaller(number / packs, (job.rows - 1) / job.episodes);
    for (int e = 0; e < kPack; ++e) {
      const int64_t episode = number % packs * kPack + e;
      is_real[e] = episode < job.episodes && number / packs * job.episodes + episode < job.rows;
      row[e] = smaller(member * job.episodes + smaller(episode, job.episodes - 1), job.rows - 1);
    }
  }
};

// The functions that each back end takes from its mathematical library.
// clang-format off
#define ZOGX_UNARY_FUNCTIONS(X)                                                           \
  X(sin) X(cos) X(tan) X(asin) X(acos) X(atan) X(sinh) X(cosh) X(asinh) X(acosh) X(atanh) \
  X(exp) X(exp2) X(expm1) X(log) X(log2) X(log10) X(log1p) X(erf) X(erfc) X(lgamma)
#define ZOGX_BINARY_FUNCTIONS(X) X(pow) X(atan2) X(hypot) X(fmod)
// clang-format on

}  // namespace zogx::episode
