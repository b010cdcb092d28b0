"""Evolution strategies on batched simulators."""

from zogx.control.rollouts import Rollouts
from zogx.control.simulator import Simulator
from zogx.control.swing_up import swingup

__all__ = ["Rollouts", "Simulator", "swingup"]
