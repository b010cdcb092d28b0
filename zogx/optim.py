"""Optimizers that need only losses."""

from zogx._algorithms.adam import Adam
from zogx._algorithms.cma import CMA
from zogx._algorithms.guided import Guided
from zogx._algorithms.lmma import LMMA
from zogx._algorithms.pgpe import PGPE
from zogx._algorithms.sep_cma import SepCMA
from zogx._algorithms.sgd import SGD
from zogx._algorithms.snes import SNES
from zogx._algorithms.zero_order import ZeroOrder
from zogx._members.population import Population
from zogx._optim.optimizer import Optimizer
from zogx._optim.scheduler import SigmaScheduler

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
