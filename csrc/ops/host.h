// Quicker ways to a few lines of torch, where a small call's time is all overhead.
//
// These are no operators, and but for `empty_stacks` they are for the CPU. Each takes contiguous
// tensors of the usual types. It refuses any other, and Python then runs its lines of torch, which
// define it, and which tests/kernels/test_direct.py holds it to. A result of its own has no graph
// and no tangent, so none is for a tensor that is differentiated.
#pragma once

#include "ops/operand.h"

namespace zogx::ops {

// For zogx/kernels.py.
double largest(Ref x);
Tensor copied(Ref x);
std::vector<Tensor> empty_stacks(const Tensors& like, int64_t rows);

// For zogx/nn.py.
std::tuple<Tensor, Tensor> fenchel_young(Ref points, Ref solutions, Ref best, double scale);

// For the eager loop of zogx/control/.
std::tuple<Tensor, Tensor> observed(Ref leaf, Ref origin, Ref total, Ref squares, Ref ended);
Tensor standardized(Ref leaf, Ref shift, Ref scale);
std::tuple<Tensor, Tensor, Tensor> rewarded(Ref ended, Ref returns, Ref lengths, Ref reward,
                                            Ref done);

}  // namespace zogx::ops
