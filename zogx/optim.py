"""Optimizers that need only losses."""

from zogx._optim.algorithms import SGD, Adam

__all__ = ["SGD", "Adam"]
