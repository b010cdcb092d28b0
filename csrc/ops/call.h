// One call of an operator: all of its arguments are checked, and only then is any work run.
#pragma once

#include "ops/arguments.h"

namespace zogx::ops {

// In both, a tensor of numbers replaces the job's own, and is moved to the devices that need it.
struct PointsCall : Arguments {
  PointsJob job;
  MaybeTensor seed, scale, table;
};

struct SumsCall : Arguments {
  SumsJob job;  // its low rank holds for the matrices alone
  MaybeTensor seed, weights, enabled, table;
  const double* host_weights = nullptr;
};

// A run of samples. It refuses one that is out of bounds.
Noise noise_at(int64_t seed, int64_t distribution, int64_t first_sample, int64_t samples);

void run(const PointsCall& call);
void run(const SumsCall& call);

}  // namespace zogx::ops
