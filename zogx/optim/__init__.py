"""Optimizers that need only losses."""

from typing import TYPE_CHECKING

from zogx.optim.adam import Adam
from zogx.optim.cma import CMA
from zogx.optim.lmma import LMMA
from zogx.optim.optimizer import Optimizer
from zogx.optim.separable import PGPE, SNES, SepCMA
from zogx.optim.sgd import SGD
from zogx.optim.tuning import SigmaScheduler
from zogx.optim.zero_order import ZeroOrder
from zogx.population import Population

if TYPE_CHECKING:  # the core imports no application, so zogx/__init__.py puts this name here
    from zogx.language.guided import Guided

__all__ = [
    "CMA",
    "LMMA",
    "PGPE",
    "SGD",
    "SNES",
    "Adam",
    "Guided",
    "Optimizer",
    "Population",
    "SepCMA",
    "SigmaScheduler",
    "ZeroOrder",
]
