"""Optimizers that need only losses."""

from zogx._optim.sgd import SGD, Adam

__all__ = ["SGD", "Adam"]
