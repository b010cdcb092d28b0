// Calls from Python that go straight to an operator. The dispatcher takes about two microseconds,
// and a fifth of one for each tensor, which is more than a small kernel does.
//
// Such a call is made only if the dispatcher would do nothing but pass it on: all tensors are of
// the plain classes, and no mode, transform, tracer or profiler is on. Any other goes to a
// fallback, and so does one that the operator refuses, which has then written nothing.
#pragma once

#include <pybind11/pybind11.h>

namespace zogx::ops {

// Adds `connect`, `direct` and the `plain_` functions to the module.
void define_direct_calls(pybind11::module_& module);

}  // namespace zogx::ops
