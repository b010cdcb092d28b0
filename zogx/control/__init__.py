"""Evolution strategies on batched simulators."""

from zogx.control.rollouts import Rollouts
from zogx.control.simulator import Simulator, swingup

__all__ = ["Rollouts", "Simulator", "swingup"]
