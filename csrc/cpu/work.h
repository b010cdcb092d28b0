// The CPU back end: picks an instruction set, and cuts a batch into units that threads can share.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/job.h"
#include "core/layer.h"
#include "core/low_rank_layer.h"
#include "core/slopes.h"
#include "core/weighing.h"

namespace zogx::cpu {

// Low-rank sums take a matrix in square panels, whose sums lie on the stack in at most 500 KB.
constexpr int panel_side(bool rank_one, int sum_width) {
  return rank_one && sum_width == 4 ? 256 : 128;
}

constexpr int kLayerBlock = 64;  // vectors of a low-rank layer that share their draws

// One instruction set's loops. The first two do the elements [begin, end) of a piece.
struct Kernels {
  void (*points)(const PointsJob&, const Batch&, const Piece&, int64_t sample, int64_t begin,
                 int64_t end);
  void (*sums)(const SumsJob&, const Batch&, const Piece&, int64_t begin, int64_t end);
  void (*panel)(const SumsJob&, const Batch&, const Piece&, int64_t number);
  void (*layer)(const LayerJob&, int64_t first_member, int64_t end);
  void (*norm)(const NormJob&, int64_t first_vector, int64_t end);
  void (*low_rank_layer)(const LowRankLayerJob&, int64_t first_block, int64_t end);
  void (*slopes)(const SlopesJob&, int64_t first_part, int64_t end);
  double (*largest)(Dtype, const void* values, int64_t count);
};

// The instruction sets that this processor runs, best first.
std::vector<std::string> instruction_sets();
std::string instruction_set();
// Returns false, and changes nothing, if the name is not among them.
bool select_instruction_set(const std::string& name);

// It borrows the job and the batch.
class Work {
 public:
  Work(const PointsJob& job, const Batch& batch);
  Work(const SumsJob& job, const Batch& batch);

  int64_t units() const { return starts_.back(); }
  // The fewest units that repay waking a thread.
  int64_t grain() const { return grain_; }
  // Disjoint ranges may run at once. The result does not depend on where they are cut.
  void run(int64_t begin, int64_t end) const;

 private:
  template <class Units>
  void count(const Units& units_of);

  const Batch& batch_;
  std::function<void(const Piece&, int64_t begin, int64_t end)> run_units_;  // of one piece
  std::vector<int64_t> starts_;  // the first unit of each piece, and the total
  int64_t grain_;
};

void weigh(const WeighingJob& job);
// Runs the members [begin, end) through the layer.
void layer(const LayerJob& job, int64_t begin, int64_t end);
// Normalises the vectors [begin, end).
void norm(const NormJob& job, int64_t begin, int64_t end);
// Adds the terms of the blocks [begin, end), which are those of `job.blocks(kLayerBlock)`.
void low_rank_layer(const LowRankLayerJob& job, int64_t begin, int64_t end);
// Computes the parts [begin, end).
void slopes(const SlopesJob& job, int64_t begin, int64_t end);
// The largest absolute value, or NaN if there is one.
double largest(Dtype dtype, const void* values, int64_t count);

}  // namespace zogx::cpu
