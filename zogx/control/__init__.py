"""Evolution strategies on batched simulators."""

from zogx.control.extras import Summary, Trajectory
from zogx.control.rollouts import Rollouts
from zogx.control.simulator import Simulator, swingup

__all__ = ["Rollouts", "Simulator", "Summary", "Trajectory", "swingup"]
