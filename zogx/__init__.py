"""Training without backpropagation, on fused kernels whose noise is never stored."""

from zogx import _pickles as _pickles
from zogx import control, diff, hook, nn, optim
from zogx.backward_graph import make_backward_graph
from zogx.estimators import zero_order
from zogx.estimators.settings import Samplable
from zogx.gradients import (
    apply_update,
    compute_gradient,
    flat_grad,
    flatten,
    get_device,
    get_flat_params,
    set_flat_params,
)
from zogx.hook import register_hook
from zogx.kernels import accumulate, noise, perturb
from zogx.language.guided import Guided as _Guided
from zogx.optim.replay import replay
from zogx.optim.tuning import calibrate
from zogx.search import Search, minimize

optim.Guided = _Guided  # type: ignore[misc]

__version__ = "0.4.0"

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
