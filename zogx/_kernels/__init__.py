"""The compiled operators, and their public wrappers: `noise`, `perturb` and `accumulate`."""
