// The operators for many members' layers.
#include <array>
#include <cmath>

#include "ops/backend.h"
#include "ops/call.h"
#include "ops/numbers.h"
#include "ops/operators.h"
#include "ops/overlap.h"

namespace zogx::ops {
namespace {

// A layer's input: how many vectors each member has, and how long they are.
struct Input {
  Numbers numbers;
  Operand x;  // contiguous
  int64_t rows = 1, width;

  Input(const Operand& given, int64_t members) : numbers(given.device), x(given) {
    require_backend(x.device);
    x.dtype();
    if (x.dims < 2 || members < 1 || x.sizes[0] % members) {
      refuse("x is ", x.describe(), "; its first axis must have the rows of ", members, " members");
    }
    for (int64_t axis = 0; axis + 1 < x.dims; ++axis) rows *= x.sizes[axis];
    rows /= members;
    width = x.sizes[x.dims - 1];
    x = numbers.floats(given);
  }

  Integers sizes_ending_in(int64_t last) const {
    Integers sizes(x.sizes, x.sizes + x.dims);
    sizes.back() = last;
    return sizes;
  }
};

Operand floats(Ref tensor, Name name, int64_t dims = 0) {
  const Operand operand(tensor, name, false);
  if (operand.dtype() != Dtype::kFloat32 || (dims && operand.dims != dims)) {
    refuse(name, " is ", operand.describe(), "; this layer needs float32",
           dims ? " with " + std::to_string(dims) + " axes" : "");
  }
  return operand;
}

// The operand as one of this shape. If it `repeats`, it may have axes of length 1 instead.
Stacked stacked(const Operand& operand, int32_t device, std::array<int64_t, 3> shape,
                bool repeats) {
  if (operand.device != device) refuse(operand.name, " is not on the device of x; move it there");
  int64_t strides[3];
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t size = operand.sizes[axis];
    if (size != shape[axis] && !(repeats && size == 1)) {
      refuse(operand.name, " is ", operand.describe(), "; axis ", axis, " must be ", shape[axis]);
    }
    strides[axis] = size == shape[axis] ? operand.strides[axis] : 0;
  }
  return {reinterpret_cast<const float*>(operand.data), strides[0], strides[1], strides[2]};
}

}  // namespace

Tensor layer(Ref x, Ref weight, MaybeTensor bias) {
  const Operand matrices = floats(weight, {"weight"}, 3);
  const int64_t members = matrices.sizes[0], outputs = matrices.sizes[2];
  const Input in(floats(x, {"x"}), members);
  const int32_t device = in.x.device;

  LayerJob job{members, in.rows, in.width, outputs, {}, {}, {}, nullptr};
  job.x = {reinterpret_cast<const float*>(in.x.data), in.rows * in.width, in.width, 1};
  job.weight = stacked(matrices, device, {members, in.width, outputs}, false);
  if (bias)
    job.bias = stacked(floats(*bias, {"bias"}, 3), device, {members, in.rows, outputs}, true);
  const Fresh result(in.sizes_ending_in(outputs), Dtype::kFloat32, device);
  job.out = result.data<float>();
  if (in.rows * outputs > 0) run_layer(job, device);
  return result.tensor;
}

Tensor norm(Ref x, Ref scale, MaybeTensor shift, bool centres, double eps) {
  const int64_t members = floats(scale, {"scale"}, 2).sizes[0];
  Input in(floats(x, {"x"}), members);
  const auto by_member = [&](Ref tensor, Name name) {
    const Operand given = floats(tensor, name, 2);
    if (given.sizes[0] != members || given.sizes[1] != in.width || given.device != in.x.device) {
      refuse(name, " is ", given.describe(), ", which does not fit x, ", in.x.describe());
    }
    return reinterpret_cast<const float*>(in.numbers.floats(given).data);
  };
  NormJob job{members,
              in.rows,
              in.width,
              centres,
              float(eps),
              reinterpret_cast<const float*>(in.x.data),
              by_member(scale, {"scale"}),
              shift ? by_member(*shift, {"shift"}) : nullptr,
              nullptr};
  const Fresh result(in.sizes_ending_in(in.width), Dtype::kFloat32, in.x.device);
  job.out = result.data<float>();
  if (in.x.size > 0) run_norm(job, in.x.device);
  return result.tensor;
}

void add_low_rank(Ref out, Ref x, int64_t seed, int64_t distribution, int64_t rank, int64_t sides,
                  int64_t first_member, int64_t members, int64_t leaf, double sigma,
                  bool transposed, int64_t bias_leaf, double bias_sigma) {
  const Input in(Operand(x, {"x"}, false), members);
  const Operand target(out, {"out"}, true);
  if (target.type != in.x.type || target.device != in.x.device || !target.contiguous ||
      !target.is_aligned() || target.dims != in.x.dims ||
      !std::equal(in.x.sizes, in.x.sizes + in.x.dims - 1, target.sizes)) {
    refuse("out is ", target.describe(), "; it must be contiguous, and fit x, ", in.x.describe());
  }
  if (rank < 1 || rank > kMostFusedRank || sides < 1 || sides > 2 || first_member < -1 ||
      first_member > kSampleLimit - members || std::min(leaf, bias_leaf) < 0 ||
      std::max(leaf, bias_leaf) >= kLeafLimit) {
    refuse("the rank, the members or the leaves of a low-rank layer are out of range");
  }
  check_overlap({&target, &in.x});
  const int64_t outputs = target.sizes[target.dims - 1];
  const int64_t skipped = first_member < 0;  // the unperturbed member
  if (target.size == 0 || members == skipped) return;
  run_low_rank_layer(
      {uint64_t(seed), noise_at(seed, distribution, 0, 1).distribution, uint32_t(leaf),
       uint32_t(bias_leaf), int32_t(rank), int32_t(sides), transposed, first_member + skipped,
       members - skipped, in.rows, in.width, outputs, sigma / std::sqrt(double(rank)), bias_sigma,
       target.dtype(), in.x.data + skipped * in.rows * in.width * target.width,
       target.data + skipped * in.rows * outputs * target.width},
      target.device);
}

}  // namespace zogx::ops
