// The operators that draw noise into tensors, or sum it.
#include <algorithm>

#include "ops/call.h"
#include "ops/numbers.h"
#include "ops/operators.h"

namespace zogx::ops {
namespace {

constexpr int64_t kLowRankLimit = 1 << 26;  // the kernels count a block's terms in 32 bits

}  // namespace

void noise(const Tensors& out, int64_t seed, MaybeTensor seed_at, int64_t sample,
           int64_t distribution, const Integers& leaves, const Integers& offsets) {
  PointsCall call;
  call.job.noise = noise_at(seed, distribution, sample, 1);
  call.seed = seed_at;
  call.out = &out;
  call.out_name = "like";
  call.leaves = &leaves;
  call.offsets = &offsets;
  run(call);
}

void perturb(const Tensors& out, const Tensors& x, int64_t seed, MaybeTensor seed_at, double scale,
             MaybeTensor scale_at, int64_t sample, int64_t distribution, const Integers& leaves,
             const Integers& offsets) {
  PointsCall call;
  call.job.noise = noise_at(seed, distribution, sample, 1);
  call.seed = seed_at;
  call.job.scale = {scale};
  call.scale = scale_at;
  call.out = &out;
  call.in = &x;
  call.leaves = &leaves;
  call.offsets = &offsets;
  run(call);
}

void accumulate(const Tensors& out, int64_t seed, MaybeTensor seed_at, const Reals& weights,
                MaybeTensor weights_at, int64_t first_sample, int64_t distribution,
                const Integers& leaves, const Integers& offsets, bool assign) {
  SumsCall call;
  const Tensors in_place;
  check_real(weights_at, "weights", 1);
  const int64_t samples =
      weights_at ? Operand(*weights_at, {"weights"}, false).size : int64_t(weights.size());
  if (assign && samples == 0) refuse("weights is empty; give at least one");
  call.job.noise = noise_at(seed, distribution, first_sample, samples);
  call.seed = seed_at;
  call.job.rule = assign ? RuleId::kAssign : RuleId::kAdd;
  call.host_weights = weights.data();
  call.weights = weights_at;
  call.out = &out;
  call.in = assign ? nullptr : &in_place;
  call.leaves = &leaves;
  call.offsets = &offsets;
  run(call);
}

void stack(const Tensors& out, const Tensors& x, int64_t seed, double scale, int64_t first,
           int64_t rows, bool mirrored, int64_t distribution, int64_t purpose,
           const Integers& leaves, const Integers& offsets, const Tensors& factors,
           const Tensors& sigmas, MaybeTensor table) {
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
  job.skipped = mirrored && first % 2;
  job.scale = {scale};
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
  if (table && (job.by_element || !factors.empty())) refuse("a table takes no sigmas or factors");
  call.table = table;
  run(call);
}

void update(const Tensors& out, const Tensors& x, const Tensors& moments, int64_t seed, Ref weights,
            double weight_scale, MaybeTensor enabled, int64_t rule, const Reals& coefficients,
            int64_t distribution, int64_t low_rank, const Integers& leaves, const Integers& offsets,
            const Integers& heights) {
  if (rule < 0 || rule >= kRules) refuse("there is no rule number ", rule);
  if (low_rank < 0 || low_rank > kLowRankLimit) {
    refuse("low_rank is ", low_rank, "; it can be ", kLowRankLimit, " at most");
  }
  check_real(weights, "weights", 1);
  const int64_t samples = Operand(weights, {"weights"}, false).size;
  if (samples == 0) refuse("weights is empty; give at least one");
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
  job.noise = noise_at(seed, distribution, 0, samples);
  call.weights = weights;
  call.enabled = enabled;
  call.out = &out;
  call.out_name = "the parameters";
  call.moments = &moments;
  call.in = job.rule == RuleId::kAssign && !call.enabled ? nullptr : &x;
  call.leaves = &leaves;
  call.offsets = &offsets;
  call.heights = &heights;
  run(call);
}

void both_sums(const Tensors& first, const Tensors& second, int64_t seed, const Reals& weights,
               int64_t distribution, const Integers& leaves) {
  if (weights.empty() || weights.size() % 2) refuse("give two weights for each sample");
  SumsCall call;
  call.job.noise = noise_at(seed, distribution, 0, int64_t(weights.size() / 2));
  call.job.rule = RuleId::kAssign;
  call.job.squares = true;
  call.host_weights = weights.data();
  call.out = &first;
  call.moments = &second;
  call.leaves = &leaves;
  run(call);
}

void row_sums(Ref out, Ref seed, Ref weights, int64_t distribution, int64_t leaf,
              MaybeTensor table) {
  check_real(weights, "weights", -1);
  const Operand target(out, {"out"}, false), given(weights, {"weights"}, false);
  if (given.dims < 1 || given.sizes[0] < 1 || given.dims > target.dims + 1 ||
      !std::equal(given.sizes + 1, given.sizes + given.dims, target.sizes)) {
    refuse("weights must have an axis of samples, and then the first axes of ", target.describe());
  }
  if (target.size == 0) return;
  const Tensors outs{out};
  const Integers leaves{leaf};
  SumsCall call;
  call.job.noise = noise_at(0, distribution, 0, given.sizes[0]);
  call.job.rule = RuleId::kAssign;
  call.job.rows = given.size / given.sizes[0];
  call.job.row_size = target.size / call.job.rows;
  call.seed = seed;
  call.weights = weights;
  call.table = table;
  call.out = &outs;
  call.leaves = &leaves;
  run(call);
}

void check_writable(const Tensors& params, const Tensors& moments) {
  const size_t each = params.empty() ? 0 : moments.size() / params.size();
  if (each > kMaxMoments) refuse("no rule has ", each, " moments");
  Arguments arguments;
  arguments.out = &params;
  arguments.out_name = "the parameters";
  arguments.moments = &moments;
  Checked(arguments, 0, each).finish();
}

}  // namespace zogx::ops
