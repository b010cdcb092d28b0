// The walks over a call's arguments in zogx/population/, which each read of a parameter takes.
// Both look into lists and tuples too, and return new arguments and keywords.
#pragma once

#include <pybind11/pybind11.h>

namespace zogx::ops {

// Replaces each argument x of the class by replace(x).
pybind11::tuple replaced(pybind11::type cls, pybind11::handle replace, pybind11::handle args,
                         pybind11::handle keywords);

// Finds the reader of the first stand-in, and replaces that reader's stand-ins by their weights.
// It returns the reader too.
pybind11::tuple with_weights(pybind11::type stand_in_class, pybind11::handle args,
                             pybind11::handle keywords);

}  // namespace zogx::ops
