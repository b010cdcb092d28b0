"""Optimizers that need only losses."""

from zogx._members.population import Population
from zogx._optim.adam import Adam
from zogx._optim.adaptive import PGPE, SNES, SepCMA
from zogx._optim.optimizer import Optimizer
from zogx._optim.scheduler import SigmaScheduler
from zogx._optim.sgd import SGD
from zogx._optim.zero_order import ZeroOrder

__all__ = [
    "PGPE",
    "SGD",
    "SNES",
    "Adam",
    "Optimizer",
    "Population",
    "SepCMA",
    "SigmaScheduler",
    "ZeroOrder",
]
