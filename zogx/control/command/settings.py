"""The settings of `zogx control`: from its flags, a checkpoint, a preset or the defaults."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import zogx
from zogx.cli.runs import UsageError


@dataclasses.dataclass
class Settings:
    env: str
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    max_steps: int | None = None
    algorithm: str = "ars"
    hidden: list[int] = dataclasses.field(default_factory=lambda: [64])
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
    # These have no flag. They are stored, so that a run goes on as it began.
    affine: bool = True  # the policy has gains and a last bias, and is scaled to the spaces
    vectorize: bool = True  # an id's own vector environment is used, if it has one
    shared_starts: bool = True

    @property
    def title(self) -> str:
        return title(self.env)

    def rate(self, steps: int) -> float:
        """It does not depend on the run's length, so a longer run goes on from a shorter one."""
        return self.lr / (1 + (steps / self.halve_at) ** 2)

    def optimizer(self, params: Iterable[torch.Tensor], process_group: Any) -> zogx.optim.Optimizer:
        shared: dict[str, Any] = {"sigma": self.sigma, "seed": self.seed, "maximize": True}
        shared |= {"num_samples": self.pairs, "process_group": process_group, "nonfinite": "worst"}
        if self.top is not None:
            shared["top"] = self.top
        if self.algorithm == "ars":
            return zogx.optim.SGD(params, self.lr, shaping="std", **shared)
        if self.algorithm == "openes":
            return zogx.optim.Adam(params, self.lr, shaping="rank", **shared)
        if self.algorithm == "pgpe":
            return zogx.optim.PGPE(params, self.lr, **shared)
        kind = zogx.optim.CMA if self.algorithm == "cma" else zogx.optim.SNES
        return kind(params, **shared | {"num_samples": 2 * self.pairs})


ALGORITHMS: dict[str, dict[str, Any]] = {
    "ars": {"pairs": 6, "lr": 0.012, "halve_at": 1_500_000},
    "openes": {"lr": 0.01},
    "pgpe": {"lr": 0.05},
    "snes": {},
    "cma": {},
}
# By an environment's name: what holds for every algorithm, and what was tuned for "ars".
_ENVIRONMENTS: dict[str, dict[str, Any]] = {
    "CartPole": {"hidden": [], "steps": 300_000, "normalize": False},
    "Swimmer": {"hidden": [], "normalize": False},
    "Hopper": {"hidden": [], "steps": 1_500_000, "alive_bonus": 1.0},
    "Walker2d": {"hidden": [], "alive_bonus": 1.0},
    "Ant": {"hidden": [], "alive_bonus": 1.0},
    "Humanoid": {"hidden": [], "alive_bonus": 5.0},
}
_TUNED: dict[str, dict[str, Any]] = {
    "CartPole": {"top": None, "sigma": 0.3, "lr": 0.1, "halve_at": 200_000},
    # With a bias, Swimmer can settle for one stroke and a bent body.
    "Swimmer": {"pairs": 4, "top": None, "sigma": 0.3, "lr": 0.12, "affine": False},
    "Hopper": {"pairs": 32, "top": 12, "sigma": 0.04, "lr": 0.004, "halve_at": 600_000},
}
_ARS_IF_LINEAR = {"pairs": 16, "lr": 0.02, "halve_at": 500_000, "shared_starts": False}
# A simulator's steps are a hundred times cheaper, and a kernel's some ten times cheaper again.
_SIMULATORS = {"pairs": 64, "steps": 25_000_000, "halve_at": 12_000_000}
_KERNELS = {"pairs": 128, "episodes": 4, "steps": 200_000_000, "halve_at": 50_000_000}
_MAY_CHANGE = "steps", "lr", "halve_at"
_OF_PLAY = "episodes", "seed"  # with --play, these choose the episodes


def file_and_name(env: str) -> tuple[str, str] | None:
    match = re.fullmatch(r"(.*\.py)(?::(.*))?", env, re.IGNORECASE)
    return (match[1], match[2] or "") if match else None


def title(env: str) -> str:
    """Without a file's folder, and without a colon, which some file systems refuse."""
    found = file_and_name(env)
    return f"{Path(found[0]).stem}-{found[1]}" if found else env.replace(":", "-")


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "env",
        nargs="?",
        help="swingup, an id of Gymnasium's such as CartPole-v1, or FILE.py:NAME of a Simulator, an"
        " environment or a function that makes one",
    )
    add("--env-kwargs", metavar="JSON", help="keywords for the environment, as a JSON object")
    add("--max-steps", type=int, help="of an episode; by default the environment's own limit")
    add("--algorithm", choices=ALGORITHMS, help="ars by default")
    add(
        "--hidden",
        type=int,
        nargs="*",
        help="the hidden layers' widths: 64 by default, and none for linear",
    )
    add("--steps", type=int, help="of the environments, in all")
    add("--normalize", action=argparse.BooleanOptionalAction, help="standardise the observations")
    add("--episodes", type=int, help="for each member in a generation, or to --play")
    add("--alive-bonus", type=float, help="taken off each reward in training")
    add("--pairs", type=int, help="half the members of a generation")
    add("--top", type=int, help="keep only so many pairs, for ars and openes")
    add("--sigma", type=float, help="the size of a perturbation")
    add("--lr", type=float, help="the first learning rate")
    add("--halve-at", type=int, help="the step at which the learning rate has halved")


def given(options: argparse.Namespace, saved: dict[str, Any]) -> dict[str, Any]:
    """The flags, over the settings of the run that is being resumed."""
    names = [field.name for field in dataclasses.fields(Settings)]
    flags = {name: value for name in names if (value := getattr(options, name, None)) is not None}
    if "env_kwargs" in flags:
        flags["env_kwargs"] = _keywords(flags["env_kwargs"])
    if "env" not in flags and (":" in (env := saved.get("env", "")) or file_and_name(env)):
        raise UsageError(
            f"this run used the code in {env!r}, and zogx runs only what its command line names;"
            " give that name again after `zogx control`, if you trust it"
        )
    if options.play:
        _check_positive("episodes", flags.get("episodes", 1))
        flags = {name: value for name, value in flags.items() if name not in _OF_PLAY}
    for name, value in saved.items():
        if name not in names or (name == "algorithm" and value not in ALGORITHMS):
            raise UsageError(f"the checkpoint has the setting {name}={value!r}; upgrade zogx")
        if name == "env":  # its file may have moved
            if title(flags.get(name, value)) != title(value):
                raise UsageError(f"the checkpoint is for {value}; give that, or another --out")
        elif flags.get(name, value) != value and name not in _MAY_CHANGE:
            raise UsageError(
                f"the checkpoint has {name} {value}, not {flags[name]}; leave that out, or start"
                " a new run"
            )
    found_all = saved | flags
    if "env" not in found_all:
        raise UsageError("this checkpoint does not name its environment; give its id")
    if found_all.get("algorithm") in ("snes", "cma") and "lr" in flags:
        raise UsageError(f"{found_all['algorithm']} sets its own rates; leave out --lr")
    return found_all


def completed(given: dict[str, Any], is_simulator: bool, is_compiled: bool, rows: int) -> Settings:
    """With the defaults. `rows` are those of a vector environment, which the members then fill."""
    algorithm = given.get("algorithm", "ars")
    kind = "" if file_and_name(given["env"]) else given["env"].split(":")[-1].rsplit("-v", 1)[0]
    preset = ALGORITHMS[algorithm] | _ENVIRONMENTS.get(kind, {})
    if algorithm == "ars" and given.get("hidden", preset.get("hidden")) == []:
        preset |= _ARS_IF_LINEAR | _TUNED.get(kind, {})
    pairs = preset.get("pairs", Settings.pairs)
    if is_simulator:
        preset |= _KERNELS if is_compiled else _SIMULATORS
        preset |= {"lr": 0.03} if algorithm == "ars" else {}
    elif (times := rows // (2 * pairs * max(given.get("episodes", 1), 1))) > 1:
        scaled = "pairs", "steps", "halve_at"
        preset |= {name: times * preset.get(name, getattr(Settings, name)) for name in scaled}
    if algorithm == "ars" and "pairs" not in given:
        preset.setdefault("top", preset["pairs"] // 2)
    elif algorithm == "ars":
        preset["top"] = None
    settings = Settings(**preset | given)
    for name in ("steps", "halve_at", "pairs", "episodes", "max_steps", "lr", "hidden"):
        _check_positive(name, getattr(settings, name))
    return settings


def _check_positive(name: str, value: Any) -> None:
    values = value if name == "hidden" else [] if value is None else [value]
    if not all(0 < x < math.inf or (x == 0 and name in ("steps", "lr")) for x in values):
        raise UsageError(f"--{name.replace('_', '-')} is {value}; it must be above 0")


def _keywords(text: str) -> dict[str, Any]:
    try:
        keywords = json.loads(text)
    except ValueError:
        keywords = None
    if not isinstance(keywords, dict):
        raise UsageError(f"""--env-kwargs is {text}; give a JSON object, such as '{{"g": 9.81}}'""")
    return keywords
