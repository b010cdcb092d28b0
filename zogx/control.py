"""Evolution strategies on batched simulators."""

from zogx._control.rollouts import Rollouts
from zogx._control.simulator import Simulator
from zogx._control.swingup import swingup

__all__ = ["Rollouts", "Simulator", "swingup"]
