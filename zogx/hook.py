"""Hooks that take NaNs out of gradients."""

from zogx._utilities.hooks import nan_to_num_hook, register_hook, zero_nan_hook

__all__ = ["nan_to_num_hook", "register_hook", "zero_nan_hook"]
