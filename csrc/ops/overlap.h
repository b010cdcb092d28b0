#pragma once

#include "ops/operand.h"

namespace zogx::ops {

// Refuses if any byte that is written belongs to a second element, of the same operand or another.
// The answer is exact: views that interleave, such as the columns of a matrix, pass.
void check_overlap(const std::vector<const Operand*>& operands);

}  // namespace zogx::ops
