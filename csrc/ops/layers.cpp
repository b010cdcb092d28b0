#include "ops/layers.h"

#include <torch/csrc/stable/ops.h>

#include <array>

#include "ops/backend.h"

namespace zogx::ops {
namespace {

Operand checked(const Tensor& tensor, Name name) {
  const Operand operand(tensor, name, false);
  if (operand.dtype() != Dtype::kFloat32 || operand.dims != 3) {
    refuse(name, " is ", operand.describe(), "; a layer takes float32 with three axes");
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

Tensor layer(Tensor x, Tensor weight, MaybeTensor bias) {
  const Operand in = checked(x, {"x"}), matrices = checked(weight, {"weight"});
  const int32_t device = in.device;
  require_backend(device);
  const int64_t members = in.sizes[0], rows = in.sizes[1], inputs = in.sizes[2];
  const int64_t outputs = matrices.sizes[2];

  LayerJob job{members, rows, inputs, outputs, {}, {}, {}, nullptr};
  job.x = stacked(in, device, {members, rows, inputs}, false);
  job.weight = stacked(matrices, device, {members, inputs, outputs}, false);
  if (bias) job.bias = stacked(checked(*bias, {"bias"}), device, {members, rows, outputs}, true);
  Tensor result = torch::stable::new_empty(x, {members, rows, outputs});
  if (members * rows * outputs > 0) {
    job.out = static_cast<float*>(result.mutable_data_ptr());
    run_layer(job, device);
  }
  return result;
}

}  // namespace zogx::ops
