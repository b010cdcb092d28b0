"""Training without backpropagation, on fused kernels whose noise is never stored."""

from zogx import control, diff, hook, nn, optim
from zogx._autograd.function import zero_order
from zogx._autograd.settings import Samplable
from zogx._drivers.calibrate import calibrate
from zogx._drivers.replay import replay
from zogx._kernels.noise import accumulate, noise, perturb
from zogx._minimize.loop import minimize
from zogx._minimize.search import Search
from zogx._utilities.backward_graph import make_backward_graph
from zogx._utilities.flat import (
    apply_update,
    compute_gradient,
    flat_grad,
    flatten,
    get_device,
    get_flat_params,
    set_flat_params,
)
from zogx._utilities.hooks import register_hook

__version__ = "0.3.0"

__all__ = [
    "Samplable",
    "Search",
    "accumulate",
    "apply_update",
    "calibrate",
    "compute_gradient",
    "control",
    "diff",
    "flat_grad",
    "flatten",
    "get_device",
    "get_flat_params",
    "hook",
    "make_backward_graph",
    "minimize",
    "nn",
    "noise",
    "optim",
    "perturb",
    "register_hook",
    "replay",
    "set_flat_params",
    "zero_order",
]
