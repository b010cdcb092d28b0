"""Optimizers that need only losses."""

from zogx._algorithms.guided import Guided
from zogx.optim.adam import Adam
from zogx.optim.cma import CMA
from zogx.optim.lmma import LMMA
from zogx.optim.optimizer import Optimizer
from zogx.optim.pgpe import PGPE
from zogx.optim.scheduler import SigmaScheduler
from zogx.optim.sep_cma import SepCMA
from zogx.optim.sgd import SGD
from zogx.optim.snes import SNES
from zogx.optim.zero_order import ZeroOrder
from zogx.population.population import Population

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
