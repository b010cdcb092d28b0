"""Optimizers that need only losses."""

from zogx._optim.adam import Adam
from zogx._optim.sgd import SGD

__all__ = ["SGD", "Adam"]
