// Defers Ctrl-C while zogx changes weights or torch's modes. zogx/guards.py says how it is used.
#pragma once

#include <pybind11/pybind11.h>

namespace zogx::ops {

// Adds `signals_deferred`, `signals_allowed` and `handle_pending_signals` to the module.
void define_signal_blocks(pybind11::module_& module);

}  // namespace zogx::ops
