// The operators' schemas. They are private: zogx's Python functions are the interface.
#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "ops/call.h"

namespace zogx::ops {
namespace {

using MaybeTensor = std::optional<Tensor>;

// out = z
void noise(Tensors out, int64_t seed, MaybeTensor seed_at, int64_t sample, int64_t distribution,
           Integers leaves, Integers offsets) {
  Call call;
  address(call.job, distribution, sample, 1);
  call.job.seed = uint64_t(seed), call.seed = std::move(seed_at);
  call.job.points = 1, call.job.scale = 1;
  call.out = &out, call.out_name = "like", call.leaves = &leaves, call.offsets = &offsets;
  run(call);
}

// out = x + scale * z, in place if x is empty
void perturb(Tensors out, Tensors x, int64_t seed, MaybeTensor seed_at, double scale,
             MaybeTensor scale_at, int64_t sample, int64_t distribution, Integers leaves,
             Integers offsets) {
  Call call;
  address(call.job, distribution, sample, 1);
  call.job.seed = uint64_t(seed), call.seed = std::move(seed_at);
  call.job.points = 1, call.job.scale = scale, call.scale = std::move(scale_at);
  call.out = &out, call.in = &x, call.leaves = &leaves, call.offsets = &offsets;
  run(call);
}

// The same for one tensor. A small one's time goes to passing arguments, and lists cost the most.
void perturb_one(Tensor out, Tensor x, int64_t seed, double scale, int64_t sample,
                 int64_t distribution) {
  perturb({std::move(out)}, {std::move(x)}, seed, {}, scale, {}, sample, distribution, {}, {});
}

// out += sum of weights[k] * z[first_sample + k], or = if `assign`
void accumulate(Tensors out, int64_t seed, MaybeTensor seed_at, std::vector<double> weights,
                MaybeTensor weights_at, int64_t first_sample, int64_t distribution, Integers leaves,
                Integers offsets, bool assign) {
  Call call;
  const Tensors in_place;
  address(call.job, distribution, first_sample,
          weights_at ? weights_at->numel() : int64_t(weights.size()));
  if (assign && call.job.samples == 0) refuse("weights is empty; give at least one");
  call.job.seed = uint64_t(seed), call.seed = std::move(seed_at);
  call.job.sums = true, call.job.rule = assign ? RuleId::kAssign : RuleId::kAdd;
  call.host_weights = std::move(weights), call.weights = std::move(weights_at);
  call.out = &out, call.in = assign ? nullptr : &in_place;
  call.leaves = &leaves, call.offsets = &offsets;
  run(call);
}

// out[p] = x + scale * z[first + p], or without x if that is empty. Mirrored points go +z[0],
// -z[0], +z[1]... With `rows` = 0, out has no axis of points and takes one.
void stack(Tensors out, Tensors x, int64_t seed, double scale, int64_t first, int64_t rows,
           bool mirrored, int64_t distribution, int64_t purpose, Integers leaves, Integers offsets,
           Tensors factors) {
  if (purpose < 0 || purpose > int64_t(Purpose::kRightFactor)) {
    refuse("there is no noise for purpose number ", purpose);
  }
  if (first < 0 || rows < 0 || rows > 2 * kSampleLimit) {
    refuse("cannot make ", rows, " points from number ", first, " on");
  }
  Call call;
  Job& job = call.job;
  job.points = std::max<int64_t>(rows, 1), job.mirrored = mirrored;
  job.skipped = mirrored && first % 2;
  address(job, distribution, mirrored ? first / 2 : first,
          mirrored ? ceil_div(job.skipped + job.points, 2) : job.points);
  job.seed = uint64_t(seed), job.scale = scale, job.purpose = Purpose(purpose);
  call.out = &out, call.stacked = rows > 0, call.in = x.empty() ? nullptr : &x;
  call.leaves = &leaves, call.offsets = &offsets, call.factors = &factors;
  run(call);
}

// out = rule(x, sum of weights[k] * z[k]), in place if x is empty, and = x unless `enabled`
void update(Tensors out, Tensors x, Tensors moments, int64_t seed, Tensor weights,
            MaybeTensor enabled, int64_t rule, std::vector<double> coefficients,
            int64_t distribution, Integers leaves, Tensors factors) {
  if (rule < int64_t(RuleId::kSgd) || rule >= kRules) refuse("there is no rule number ", rule);
  Call call;
  Job& job = call.job;
  job.sums = true, job.rule = RuleId(rule);
  with_rule<float>(job.rule, job.coefficients, true, [&](auto chosen) {
    constexpr size_t kCount = decltype(chosen)::kCoefficients;
    if (coefficients.size() != kCount) refuse("this rule needs ", kCount, " coefficients");
  });
  std::copy(coefficients.begin(), coefficients.end(), job.coefficients);
  address(job, distribution, 0, weights.numel());
  if (job.samples == 0) refuse("weights is empty; give at least one");
  job.seed = uint64_t(seed);
  call.weights = std::move(weights), call.enabled = std::move(enabled);
  call.out = &out, call.out_name = "the parameters", call.in = &x, call.moments = &moments;
  call.leaves = &leaves, call.factors = &factors;
  run(call);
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
      "perturb_one(Tensor(a!) out, Tensor x, int seed, float scale, int sample, int distribution) "
      "-> ()");
  m.def(
      "accumulate(Tensor(a!)[] out, SymInt seed, Tensor? seed_at, float[] weights, "
      "Tensor? weights_at, SymInt first_sample, int distribution, int[] leaves, int[] offsets, "
      "bool assign) -> ()");
  m.def(
      "stack(Tensor(a!)[] out, Tensor[] x, SymInt seed, float scale, SymInt first, SymInt rows, "
      "bool mirrored, int distribution, int purpose, int[] leaves, int[] offsets, "
      "Tensor[] factors) -> ()");
  m.def(
      "update(Tensor(a!)[] out, Tensor[] x, Tensor(b!)[] moments, SymInt seed, Tensor weights, "
      "Tensor? enabled, int rule, float[] coefficients, int distribution, int[] leaves, "
      "Tensor[] factors) -> ()");
}

// One kernel for every device, since a list may mix them.
STABLE_TORCH_LIBRARY_IMPL(zogx, CompositeExplicitAutograd, m) {
  m.impl("noise", TORCH_BOX(&noise));
  m.impl("perturb", TORCH_BOX(&perturb));
  m.impl("perturb_one", TORCH_BOX(&perturb_one));
  m.impl("accumulate", TORCH_BOX(&accumulate));
  m.impl("stack", TORCH_BOX(&stack));
  m.impl("update", TORCH_BOX(&update));
}

}  // namespace zogx::ops
