// The operators' schemas. They are private: zogx's Python functions are the interface.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "ops/backend.h"
#include "ops/call.h"
#include "ops/layers.h"
#include "ops/numbers.h"

namespace zogx::ops {
namespace {

constexpr int64_t kLowRankLimit = 1 << 26;  // the kernels count a block's terms in 32 bits

// out = z
void noise(Tensors out, int64_t seed, MaybeTensor seed_at, int64_t sample, int64_t distribution,
           Integers leaves, Integers offsets) {
  PointsCall call;
  call.job.noise = noise_at(seed, distribution, sample, 1);
  call.seed = std::move(seed_at);
  call.out = &out;
  call.out_name = "like";
  call.leaves = &leaves;
  call.offsets = &offsets;
  run(call);
}

// out = x + scale * z, in place if x is empty
void perturb(Tensors out, Tensors x, int64_t seed, MaybeTensor seed_at, double scale,
             MaybeTensor scale_at, int64_t sample, int64_t distribution, Integers leaves,
             Integers offsets) {
  PointsCall call;
  call.job.noise = noise_at(seed, distribution, sample, 1);
  call.seed = std::move(seed_at);
  call.job.scale = {scale}, call.scale = std::move(scale_at);
  call.out = &out;
  call.in = &x;
  call.leaves = &leaves;
  call.offsets = &offsets;
  run(call);
}

// The same for one tensor. A small one's time goes to passing arguments, and lists cost the most.
void perturb_one(Tensor out, Tensor x, int64_t seed, double scale, int64_t sample,
                 int64_t distribution, int64_t leaf) {
  perturb({std::move(out)}, {std::move(x)}, seed, {}, scale, {}, sample, distribution, {leaf}, {});
}

// out += sum of weights[k] * z[first_sample + k], or = if `assign`
void accumulate(Tensors out, int64_t seed, MaybeTensor seed_at, std::vector<double> weights,
                MaybeTensor weights_at, int64_t first_sample, int64_t distribution, Integers leaves,
                Integers offsets, bool assign) {
  SumsCall call;
  const Tensors in_place;
  const int64_t samples = weights_at ? weights_at->numel() : int64_t(weights.size());
  if (assign && samples == 0) refuse("weights is empty; give at least one");
  call.job.noise = noise_at(seed, distribution, first_sample, samples);
  call.seed = std::move(seed_at);
  call.job.rule = assign ? RuleId::kAssign : RuleId::kAdd;
  call.host_weights = std::move(weights);
  call.weights = std::move(weights_at);
  call.out = &out;
  call.in = assign ? nullptr : &in_place;
  call.leaves = &leaves;
  call.offsets = &offsets;
  run(call);
}

// out[p] = x + scale * z[first + p], or without x if that is empty. Mirrored points go +z[0],
// -z[0], +z[1]... With `rows` = 0, out has no axis of points and takes one. `sigmas`, if given, has
// a scale for each element.
void stack(Tensors out, Tensors x, int64_t seed, double scale, int64_t first, int64_t rows,
           bool mirrored, int64_t distribution, int64_t purpose, Integers leaves, Integers offsets,
           Tensors factors, Tensors sigmas) {
  if (purpose < 0 || purpose > int64_t(Purpose::kRightFactor)) {
    refuse("there is no noise for purpose number ", purpose);
  }
  if (first < 0 || rows < 0 || rows > 2 * kSampleLimit) {
    refuse("cannot make ", rows, " points from number ", first, " on");
  }
  PointsCall call;
  PointsJob& job = call.job;
  job.points = std::max<int64_t>(rows, 1);
  job.mirrored = mirrored;
  job.skipped = mirrored && first % 2, job.scale = {scale};
  job.noise = noise_at(seed, distribution, mirrored ? first / 2 : first,
                       mirrored ? ceil_div(job.skipped + job.points, 2) : job.points);
  job.noise.purpose = Purpose(purpose);
  call.out = &out;
  call.rows = rows;
  call.in = x.empty() ? nullptr : &x;
  call.leaves = &leaves;
  call.offsets = &offsets;
  call.factors = &factors;
  call.moments = &sigmas;
  call.has_sigmas = job.by_element = !sigmas.empty();
  if (job.by_element && (x.empty() || !factors.empty())) refuse("sigmas need x, and full rank");
  run(call);
}

// out = rule(x, sum of weight_scale * weights[k] * z[k]), in place if x is empty, and = x unless
// `enabled`. Matrices get noise of `low_rank`, unless that is 0. A shard of one is at its offset in
// a matrix of its height.
void update(Tensors out, Tensors x, Tensors moments, int64_t seed, Tensor weights,
            double weight_scale, MaybeTensor enabled, int64_t rule,
            std::vector<double> coefficients, int64_t distribution, int64_t low_rank,
            Integers leaves, Integers offsets, Integers heights) {
  if (rule < 0 || rule >= kRules) refuse("there is no rule number ", rule);
  if (low_rank < 0 || low_rank > kLowRankLimit) {
    refuse("low_rank is ", low_rank, "; it can be ", kLowRankLimit, " at most");
  }
  if (weights.numel() == 0) refuse("weights is empty; give at least one");
  SumsCall call;
  SumsJob& job = call.job;
  job.rule = RuleId(rule);
  job.low_rank = low_rank;
  job.weight_scale = weight_scale;
  with_rule<float>(job.rule, job.coefficients, [&](auto chosen) {
    constexpr size_t kCount = decltype(chosen)::kCoefficients;
    if (coefficients.size() != kCount) refuse("this rule needs ", kCount, " coefficients");
  });
  std::copy(coefficients.begin(), coefficients.end(), job.coefficients);
  job.noise = noise_at(seed, distribution, 0, weights.numel());
  call.weights = std::move(weights);
  call.enabled = std::move(enabled);
  call.out = &out;
  call.out_name = "the parameters";
  call.moments = &moments;
  call.in = job.rule == RuleId::kAssign && !call.enabled ? nullptr : &x;
  call.leaves = &leaves;
  call.offsets = &offsets;
  call.heights = &heights;
  run(call);
}

// With K samples, first = sum of weights[k] * z[k], and second = sum of weights[K + k] * z[k]^2.
void both_sums(Tensors first, Tensors second, int64_t seed, std::vector<double> weights,
               int64_t distribution, Integers leaves) {
  if (weights.empty() || weights.size() % 2) refuse("give two weights for each sample");
  SumsCall call;
  call.job.noise = noise_at(seed, distribution, 0, int64_t(weights.size() / 2));
  call.job.rule = RuleId::kAssign;
  call.job.squares = true;
  call.host_weights = std::move(weights);
  call.out = &first;
  call.moments = &second;
  call.leaves = &leaves;
  run(call);
}

// Refuses what `update` would, and writes nothing.
void check_writable(Tensors params) {
  Arguments arguments;
  arguments.out = &params;
  arguments.out_name = "the parameters";
  Checked(arguments, 0).finish();
}

// The directions' slopes, how many are kept, and the finite losses' mean: see core/weighing.h.
std::tuple<Tensor, Tensor, Tensor> weigh(Tensor losses, int64_t baseline, int64_t sides,
                                         bool maximize, int64_t nonfinite, int64_t top,
                                         int64_t shaping, double limit) {
  check_real(losses, "losses", 1);
  const Operand given(losses, {"losses"}, false);
  require_backend(given.device);
  const bool is_method = sides == 1 ? baseline == 0 || baseline == 1 : sides == 2 && baseline == 0;
  const int64_t directions = is_method ? (given.size - baseline) / sides : 0;
  if (directions < 1 || baseline + sides * directions != given.size || top < 0 ||
      top > directions || nonfinite < 0 || nonfinite >= kNonfinites || shaping < 0 ||
      shaping >= kShapings) {
    refuse("these settings do not fit ", given.size, " losses");
  }
  Numbers numbers(given.device);
  const Tensor& wide = numbers.array(losses, torch::headeronly::ScalarType::Double);
  const auto data = [](const Tensor& t) { return static_cast<double*>(t.mutable_data_ptr()); };
  const Tensor slopes = torch::stable::new_empty(wide, {directions});
  const Tensor kept = torch::stable::new_empty(wide, {}), mean = torch::stable::new_empty(wide, {});
  WeighingJob job{directions,
                  int32_t(baseline),
                  int32_t(sides),
                  maximize,
                  Nonfinite(nonfinite),
                  top,
                  Shaping(shaping),
                  limit,
                  static_cast<const double*>(wide.const_data_ptr()),
                  data(slopes),
                  data(kept),
                  data(mean),
                  nullptr};
  const Tensor scratch = torch::stable::new_empty(wide, {job.scratch_size()});
  job.scratch = data(scratch);
  run_weighing(job, given.device);
  return {slopes, kept, mean};
}

}  // namespace

// Enumerations travel as integers, and seeds in two's complement. A SymInt may change without
// making torch.compile recompile.
STABLE_TORCH_LIBRARY(zogx, m) {
  m.def(
      "noise(Tensor(a!)[] out, SymInt seed, Tensor? seed_at, SymInt sample, int distribution, "
      "int[] leaves, int[] offsets) -> ()");
  m.def(
      "perturb(Tensor(a!)[] out, Tensor[] x, SymInt seed, Tensor? seed_at, float scale, "
      "Tensor? scale_at, SymInt sample, int distribution, int[] leaves, int[] offsets) -> ()");
  m.def(
      "perturb_one(Tensor(a!) out, Tensor x, int seed, float scale, int sample, int distribution, "
      "int leaf=0) -> ()");
  m.def(
      "accumulate(Tensor(a!)[] out, SymInt seed, Tensor? seed_at, float[] weights, "
      "Tensor? weights_at, SymInt first_sample, int distribution, int[] leaves, int[] offsets, "
      "bool assign) -> ()");
  m.def(
      "stack(Tensor(a!)[] out, Tensor[] x, SymInt seed, float scale, SymInt first, SymInt rows, "
      "bool mirrored, int distribution, int purpose, int[] leaves, int[] offsets, "
      "Tensor[] factors, Tensor[] sigmas) -> ()");
  m.def(
      "update(Tensor(a!)[] out, Tensor[] x, Tensor(b!)[] moments, SymInt seed, Tensor weights, "
      "float weight_scale, Tensor? enabled, int rule, float[] coefficients, int distribution, "
      "int low_rank, int[] leaves, int[] offsets, int[] heights) -> ()");
  m.def(
      "both_sums(Tensor(a!)[] first, Tensor(b!)[] second, SymInt seed, float[] weights, "
      "int distribution, int[] leaves) -> ()");
  m.def("check_writable(Tensor(a!)[] params) -> ()");
  m.def(
      "weigh(Tensor losses, int baseline, int sides, bool maximize, int nonfinite, int top, "
      "int shaping, float limit) -> (Tensor, Tensor, Tensor)");
  m.def("layer(Tensor x, Tensor weight, Tensor? bias) -> Tensor");
}

// One kernel for every device, since a list may mix them.
STABLE_TORCH_LIBRARY_IMPL(zogx, CompositeExplicitAutograd, m) {
  m.impl("noise", TORCH_BOX(&noise));
  m.impl("perturb", TORCH_BOX(&perturb));
  m.impl("perturb_one", TORCH_BOX(&perturb_one));
  m.impl("accumulate", TORCH_BOX(&accumulate));
  m.impl("stack", TORCH_BOX(&stack));
  m.impl("update", TORCH_BOX(&update));
  m.impl("both_sums", TORCH_BOX(&both_sums));
  m.impl("check_writable", TORCH_BOX(&check_writable));
  m.impl("weigh", TORCH_BOX(&weigh));
  m.impl("layer", TORCH_BOX(&layer));
}

}  // namespace zogx::ops
