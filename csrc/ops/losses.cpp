// The operators that turn losses and outputs into the directions' weights.
#include <torch/csrc/stable/ops.h>

#include "ops/backend.h"
#include "ops/numbers.h"
#include "ops/operators.h"

namespace zogx::ops {
namespace {

// Returns how many directions so many points have, or 0 if they fit no method.
int64_t directions_of(int64_t points, int64_t baseline, int64_t sides) {
  const bool is_method = sides == 1 ? baseline == 0 || baseline == 1 : sides == 2 && baseline == 0;
  return is_method && points > baseline && points % sides == 0 ? (points - baseline) / sides : 0;
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor, Tensor> weigh(Ref losses, int64_t baseline, int64_t sides,
                                                 bool maximize, int64_t nonfinite, int64_t top,
                                                 int64_t shaping, double limit) {
  check_real(losses, "losses", 1);
  const Operand given(losses, {"losses"}, false);
  require_backend(given.device);
  const int64_t directions = directions_of(given.size, baseline, sides);
  if (directions < 1 || top < 0 || top > directions || nonfinite < 0 || nonfinite >= kNonfinites ||
      shaping < 0 || shaping >= kShapings) {
    refuse("these settings do not fit ", given.size, " losses");
  }
  Numbers numbers(given.device);
  const Operand floats = numbers.floats(given);
  const auto doubles = [&](const Integers& sizes) {
    return Fresh(sizes, Dtype::kFloat64, given.device);
  };
  const Fresh slopes = doubles({directions}), summary = doubles({sizeof(Summary) / sizeof(double)});
  const Fresh mean = doubles({}), copy = doubles({given.size});
  WeighingJob job{directions,
                  int32_t(baseline),
                  int32_t(sides),
                  maximize,
                  Nonfinite(nonfinite),
                  top,
                  Shaping(shaping),
                  limit,
                  floats.dtype(),
                  floats.data,
                  copy.data<double>(),
                  slopes.data<double>(),
                  summary.data<Summary>(),
                  mean.data<double>(),
                  nullptr};
  const Fresh scratch = doubles({job.scratch_size()});
  job.scratch = scratch.data<double>();
  run_weighing(job, given.device);
  return {slopes.tensor, summary.tensor, mean.tensor, copy.tensor};
}

Tensor slopes(Ref outputs, Ref incoming, int64_t baseline, int64_t sides, int64_t row_axes,
              double divisor, double factor) {
  const Operand given(outputs, {"outputs"}, false), gradient(incoming, {"the gradient"}, false);
  require_backend(given.device);
  const int64_t directions = given.dims ? directions_of(given.sizes[0], baseline, sides) : 0;
  if (directions < 1 || row_axes < 0 || row_axes > gradient.dims || !given.ends_like(gradient, 1) ||
      given.device != gradient.device) {
    refuse("the outputs' shape or device does not fit the method or the gradient");
  }
  Integers sizes{directions};
  int64_t rows = 1;
  for (int64_t axis = 0; axis < row_axes; ++axis) rows *= sizes.emplace_back(gradient.sizes[axis]);
  if (rows == 0) return Fresh(sizes, Dtype::kFloat64, given.device).tensor;

  Numbers numbers(given.device);
  const Operand floats = numbers.floats(given);
  SlopesJob job{directions,        rows,           gradient.size / rows,
                int32_t(baseline), int32_t(sides), gradient.dims == 0,
                floats.dtype(),    floats.data,    numbers.doubles(gradient).at,
                divisor,           factor,         nullptr};
  if (job.spans() > 1) sizes.push_back(job.spans());
  const Fresh weights(sizes, Dtype::kFloat64, given.device);
  job.weights = weights.data<double>();
  run_slopes(job, given.device);
  const int64_t last[] = {-1};
  return job.spans() > 1
             ? torch::stable::sum(weights.tensor, torch::headeronly::IntHeaderOnlyArrayRef(last))
             : weights.tensor;
}

}  // namespace zogx::ops
