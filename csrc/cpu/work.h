// The CPU back end: picks an instruction set, and cuts a batch into units that threads can share.
#pragma once

#include <string>
#include <vector>

#include "core/job.h"

namespace zogx::cpu {

// Does the elements [begin, end) of a piece: all of a sum, or the points of one sample.
using Kernel = void(const Job&, const Batch&, const Piece&, int64_t sample, int64_t begin,
                    int64_t end);

// The instruction sets that this processor runs, best first.
std::vector<std::string> instruction_sets();
std::string instruction_set();
// Returns false, and changes nothing, if the name is not among them.
bool select_instruction_set(const std::string& name);

class Work {
 public:
  Work(const Job& job, const Batch& batch);

  int64_t units() const { return starts_.back(); }
  // The fewest units that repay waking a thread.
  int64_t grain() const { return grain_; }
  // Disjoint ranges may run at once. The result does not depend on where they are cut.
  void run(int64_t begin, int64_t end) const;

 private:
  const Job& job_;
  const Batch& batch_;
  Kernel* kernel_;
  std::vector<int64_t> starts_;  // the first unit of each piece, and the total
  int64_t grain_;
};

}  // namespace zogx::cpu
