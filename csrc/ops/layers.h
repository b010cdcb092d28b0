// The operator for many members' small linear layers.
#pragma once

#include "ops/operand.h"

namespace zogx::ops {

// Returns bmm(x, weight) + bias: see core/layer.h.
Tensor layer(Tensor x, Tensor weight, MaybeTensor bias);

}  // namespace zogx::ops
