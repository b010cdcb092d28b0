"""Evolution strategies on Gymnasium's environments. It needs the `control` extra."""

from zogx.control.gymnasium import Rollouts

__all__ = ["Rollouts"]
