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

Tensor layers(Tensor x, Tensors weights, std::vector<MaybeTensor> biases, Integers activations) {
  if (weights.empty() || biases.size() != weights.size() || activations.size() != weights.size()) {
    refuse("give a weight, a bias or None, and an activation for each of one or more layers");
  }
  const Operand first = checked(x, {"x"});
  const int32_t device = first.device;
  require_backend(device);
  const int64_t members = first.sizes[0], rows = first.sizes[1];
  int64_t inputs = first.sizes[2];
  Stacked in = stacked(first, device, {members, rows, inputs}, false);

  std::vector<LayerJob> jobs;
  Tensors results;
  for (int64_t i = 0; i < int64_t(weights.size()); ++i) {
    if (activations[i] < 0 || activations[i] >= kActivations) {
      refuse("there is no activation number ", activations[i]);
    }
    const Operand weight = checked(weights[i], {"weights", i});
    const int64_t outputs = weight.sizes[2];
    LayerJob job{members, rows, inputs, outputs, in, {}, {}, nullptr, Activation(activations[i])};
    job.weight = stacked(weight, device, {members, inputs, outputs}, false);
    if (biases[i]) {
      job.bias =
          stacked(checked(*biases[i], {"biases", i}), device, {members, rows, outputs}, true);
    }
    results.push_back(torch::stable::new_empty(x, {members, rows, outputs}));
    if (members * rows * outputs > 0) {
      job.out = static_cast<float*>(results.back().mutable_data_ptr());
      jobs.push_back(job);
    }
    in = {job.out, rows * outputs, outputs, 1}, inputs = outputs;
  }
  if (!jobs.empty()) run_layers(jobs, device);
  return results.back();
}

}  // namespace zogx::ops
