// The operator for many members' small linear layers.
#pragma once

#include "ops/operand.h"

namespace zogx::ops {

// For each layer in turn, x = activation(bmm(x, weight) + bias): see core/layer.h.
Tensor layers(Tensor x, Tensors weights, std::vector<MaybeTensor> biases, Integers activations);

}  // namespace zogx::ops
