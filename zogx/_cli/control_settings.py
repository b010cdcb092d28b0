"""The settings of `zogx control`: from its flags, a checkpoint, a preset or the defaults."""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import torch

import zogx
from zogx._cli.runs import UsageError


@dataclasses.dataclass
class Settings:
    env: str
    algorithm: str = "ars"
    hidden: list[int] = dataclasses.field(default_factory=list)
    normalize: bool = True
    seed: int = 0
    steps: int = 1_000_000
    episodes: int = 1
    alive_bonus: float = 0.0
    pairs: int = 16
    top: int | None = None
    sigma: float = 0.1
    lr: float = 0.02
    halve_at: int = 500_000

    def rate(self, steps: int) -> float:
        """It does not depend on the run's length, so a longer run goes on from a shorter one."""
        return self.lr / (1 + (steps / self.halve_at) ** 2)

    def optimizer(self, params: Iterable[torch.Tensor], process_group: Any) -> zogx.optim.Optimizer:
        shared: dict[str, Any] = {"sigma": self.sigma, "seed": self.seed, "maximize": True}
        shared |= {"num_samples": self.pairs, "process_group": process_group}
        if self.top is not None:
            shared["top"] = self.top
        if self.algorithm == "ars":
            return zogx.optim.SGD(params, self.lr, shaping="std", **shared)
        if self.algorithm == "openes":
            return zogx.optim.Adam(params, self.lr, shaping="rank", **shared)
        if self.algorithm == "pgpe":
            return zogx.optim.PGPE(params, self.lr, **shared)
        return zogx.optim.SNES(params, **shared | {"num_samples": 2 * self.pairs})


ALGORITHMS: dict[str, dict[str, Any]] = {
    "ars": {"top": 8},
    "openes": {"lr": 0.01},
    "pgpe": {"lr": 0.05},
    "snes": {},
}
# By an environment's name: what holds for every algorithm, and what was tuned for "ars".
_ENVIRONMENTS: dict[str, dict[str, Any]] = {
    "CartPole": {"steps": 300_000, "normalize": False},
    "Swimmer": {"normalize": False},
    "Hopper": {"steps": 1_500_000, "alive_bonus": 1.0},
    "Walker2d": {"alive_bonus": 1.0},
    "Ant": {"alive_bonus": 1.0},
    "Humanoid": {"alive_bonus": 5.0},
}
_TUNED: dict[str, dict[str, Any]] = {
    "CartPole": {"pairs": 16, "top": None, "sigma": 0.3, "lr": 0.1, "halve_at": 200_000},
    "Swimmer": {"pairs": 4, "top": None, "sigma": 0.3, "lr": 0.12},
    "Hopper": {"pairs": 32, "top": 12, "sigma": 0.04, "lr": 0.004, "halve_at": 600_000},
}
_MAY_CHANGE = "steps", "lr", "halve_at"


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", help="an id of Gymnasium's, such as CartPole-v1")
    add("--algorithm", choices=ALGORITHMS, help="ars by default")
    add("--hidden", type=int, nargs="*", help="the hidden layers' widths; none means linear")
    add("--steps", type=int, help="of the environments, in all")
    add("--normalize", action=argparse.BooleanOptionalAction, help="standardise the observations")
    add("--episodes", type=int, help="for each member in a generation")
    add("--alive-bonus", type=float, help="taken off each reward in training")
    add("--pairs", type=int, help="half the members of a generation")
    add("--top", type=int, help="keep only so many pairs, for ars and openes")
    add("--sigma", type=float, help="the size of a perturbation")
    add("--lr", type=float, help="the first learning rate")
    add("--halve-at", type=int, help="the step at which the learning rate has halved")


def chosen(options: argparse.Namespace, saved: dict[str, Any] | None) -> Settings:
    """`saved` has those of the run that is being resumed."""
    names = [field.name for field in dataclasses.fields(Settings)]
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    for name, value in (saved or {}).items():
        if name not in names:
            raise UsageError(f"the checkpoint has the setting {name!r}; upgrade zogx")
        if name == "env" and value != options.env:
            raise UsageError(f"the checkpoint is for {value}; give that id, or another --out")
        if given.get(name, value) != value and name not in _MAY_CHANGE:
            raise UsageError(
                f"the checkpoint has {name} {value}, not {given[name]}; leave that out, or start"
                " a new run"
            )
    given = (saved or {}) | given
    kind, algorithm = options.env.rsplit("-v", 1)[0], given.get("algorithm", "ars")
    tuned = _TUNED.get(kind, {}) if algorithm == "ars" else {}
    if "pairs" in given:
        tuned = tuned | {"top": None}
    settings = Settings(**ALGORITHMS[algorithm] | _ENVIRONMENTS.get(kind, {}) | tuned | given)
    if algorithm == "snes" and options.lr is not None:
        raise UsageError("snes sets its own rates; leave out --lr")
    for name in ("steps", "halve_at", "pairs", "lr", "hidden"):
        value = getattr(settings, name)
        values = value if name == "hidden" else [value]
        if not all(0 < x < math.inf or (x == 0 and name in ("steps", "lr")) for x in values):
            raise UsageError(f"--{name.replace('_', '-')} is {value}; it must be above 0")
    return settings
