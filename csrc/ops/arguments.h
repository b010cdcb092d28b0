// An operator's tensors, all checked before any is written.
#pragma once

#include "ops/pieces.h"

namespace zogx::ops {

struct Arguments {
  const Tensors* out = nullptr;
  const char* out_name = "out";
  const Tensors* in = nullptr;  // null if nothing is read, and empty if `out` is
  int64_t rows = 0;             // unless 0, `out` has so many points on its first axis

  const Integers* leaves = nullptr;   // null or empty for 0, 1, 2...
  const Integers* offsets = nullptr;  // null or empty for zeros
  const Integers* heights = nullptr;  // null or empty, or the rows of each whole low-rank matrix
  const Tensors* moments = nullptr;   // tensor by tensor, as many each as the job has
  bool has_sigmas = false;            // the moments are the elements' sigmas, and are only read
  const Tensors* factors = nullptr;   // null or empty, or a left and a right one for each tensor
};

class Checked {
 public:
  // `low_rank` is that of the matrices' noise, where the kernels draw the factors themselves.
  Checked(const Arguments& arguments, int64_t samples, size_t moments = 0, int64_t low_rank = 0);

  // Adds a tensor of numbers, which no output may overlap either. It takes four at most.
  void add_numbers(MaybeTensor tensor, const char* name);
  // The last check. Returns the tensors' entries.
  const std::vector<Entry>& finish() const;

 private:
  const Operand* read(Ref tensor, Name name, bool written);
  void add_entry(size_t i);
  const Operand* read_input(size_t i, const Operand& out);
  const Operand* read_moment(size_t i, const Entry& entry);
  Factors read_factors(size_t i, const Entry& entry);
  Factors measure_matrix(size_t i, const Entry& entry) const;

  const Arguments& arguments_;
  int64_t samples_;
  size_t moments_;
  int64_t low_rank_;
  std::vector<Operand> operands_;
  std::vector<const Operand*> exclusive_;  // those that no output may overlap
  std::vector<Entry> entries_;
};

}  // namespace zogx::ops
