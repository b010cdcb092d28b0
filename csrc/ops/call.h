// One call of an operator: its arguments are gathered, all are checked, and only then is any run.
#pragma once

#include <optional>

#include "ops/operand.h"

namespace zogx::ops {

struct Call {
  Job job{};
  const Tensors* out = nullptr;
  const char* out_name = "out";
  const Tensors* in = nullptr;  // null if nothing is read, and empty if `out` is
  bool stacked = false;         // `out` has the points on its first axis

  const Integers* leaves = nullptr;   // empty for 0, 1, 2...
  const Integers* offsets = nullptr;  // null or empty for zeros
  const Tensors* moments = nullptr;   // tensor by tensor, as many each as the rule has
  const Tensors* factors = nullptr;   // null or empty, or a left and a right one for each tensor

  // These replace the job's own numbers. Each is moved to the devices that need it.
  std::optional<Tensor> seed, scale, weights, enabled;
  std::vector<double> host_weights;
};

// Sets the job's distribution and its range of samples, unless they are out of bounds.
void address(Job& job, int64_t distribution, int64_t first_sample, int64_t samples);

void run(const Call& call);

}  // namespace zogx::ops
