"""Sets up a run of `zogx control`: its settings and its policy."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

import zogx
from zogx._utils.torch_private import pytree
from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.control.command_source import Source, file_and_name, first_start

Affine = tuple[Tensor, Tensor]  # x * the first + the second
_UNBOUNDED = 2**31 - 1  # a bound this large stands for none


@dataclasses.dataclass
class Settings:
    """The settings of a run, which its checkpoint stores."""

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
    vectorize: bool = True  # an id's vector environment is used, if it has one
    shared_starts: bool = True

    def rate(self, steps: int) -> float:
        """Returns the learning rate. It ignores the run's length, so a run can be extended."""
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
        strategy = zogx.optim.CMA if self.algorithm == "cma" else zogx.optim.SNES
        shared["num_samples"] = 2 * self.pairs
        return strategy(params, **shared)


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
_MUJOCO = {"pairs": 32, "steps": 3_000_000, "halve_at": 1_500_000}  # its steps are dear
_MAY_CHANGE = "steps", "lr", "halve_at"  # when a run is resumed
_PLAY_FLAGS = "episodes", "seed"  # with --play, these choose the episodes


def title(env: str) -> str:
    """Returns the name without a file's folder, and without colons, which some disks refuse."""
    parts = file_and_name(env)
    return f"{Path(parts[0]).stem}-{parts[1]}" if parts else env.replace(":", "-")


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "env",
        nargs="?",
        help="swingup, an id of Gymnasium's such as CartPole-v1, or FILE.py:NAME of a Simulator, of"
        " an environment of Gymnasium, gymnax, Brax, MuJoCo Playground or rsl_rl, or of a function"
        " that makes one",
    )
    add("--env-kwargs", metavar="JSON", help="keywords for the environment, as a JSON object")
    add("--max-steps", type=int, help="the limit of an episode; by default the environment's")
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
    add("--top", type=int, help="keep only this many pairs, for ars and openes")
    add("--sigma", type=float, help="the size of a perturbation")
    add("--lr", type=float, help="the first learning rate")
    add("--halve-at", type=int, help="the step at which the learning rate has halved")


def given_settings(options: argparse.Namespace, saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings of the run that is being resumed, if any, updated by the flags."""
    names = [field.name for field in dataclasses.fields(Settings)]
    flags = runs.given_flags(options, Settings)
    if "env_kwargs" in flags:
        flags["env_kwargs"] = _keywords(flags["env_kwargs"])
    if "env" not in flags and (":" in (env := saved.get("env", "")) or file_and_name(env)):
        raise UsageError(
            f"this run used the code in {env!r}, and zogx runs only what its command line names;"
            " give that name again after `zogx control`, if you trust it"
        )
    if options.play:
        _check_positive("episodes", flags.get("episodes", 1))
        flags = {name: value for name, value in flags.items() if name not in _PLAY_FLAGS}
    for name, value in saved.items():
        if name not in names or (name == "algorithm" and value not in ALGORITHMS):
            raise UsageError(f"the checkpoint has the setting {name}={value!r}; upgrade zogx")
        if name == "env" and title(flags.get(name, value)) != title(value):  # its file may move
            raise UsageError(f"the checkpoint is for {value}; give that, or another --out")
    runs.refuse_changes(flags, saved, (*_MAY_CHANGE, "env"))
    merged = saved | flags
    if "env" not in merged:
        raise UsageError("this checkpoint does not name its environment; give its id")
    if merged.get("algorithm") in ("snes", "cma") and "lr" in flags:
        raise UsageError(f"{merged['algorithm']} sets its own rates; leave out --lr")
    return merged


def with_defaults(given: dict[str, Any], source: Source, is_compiled: bool) -> Settings:
    """Fills in the defaults. Where the number of rows is fixed, the members then fill them."""
    algorithm = given.get("algorithm", "ars")
    task = "" if file_and_name(given["env"]) else given["env"].split(":")[-1].rsplit("-v", 1)[0]
    preset = ALGORITHMS[algorithm] | _ENVIRONMENTS.get(task, {})
    if algorithm == "ars" and given.get("hidden", preset.get("hidden")) == []:
        preset |= _ARS_IF_LINEAR | _TUNED.get(task, {})
    pairs = preset.get("pairs", Settings.pairs)
    fitting = source.rows // (2 * max(given.get("episodes", 1), 1))  # pairs
    if source.is_simulator:
        preset |= _KERNELS if is_compiled else _MUJOCO if source.is_mujoco else _SIMULATORS
        preset |= {"lr": 0.03} if algorithm == "ars" else {}
        preset |= {"shared_starts": False} if source.is_stateful else {}
        if source.rows:  # each rank has its rows, and a few pairs may take several batches
            preset["pairs"] = max(fitting * int(os.environ.get("WORLD_SIZE", 1)), 4)
            for name in ("steps", "halve_at"):  # so that the number of generations stays
                preset[name] = preset[name] * preset["pairs"] // _SIMULATORS["pairs"]
    elif (times := fitting // pairs) > 1:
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


def policy_for(source: Source, settings: Settings, device: torch.device) -> nn.Module:
    """Builds a perceptron whose last layer starts at zero, as an fx graph that saves its code."""
    graph, parts = fx.Graph(), dict[str, Tensor]()
    observation = fx.Proxy(graph.placeholder("x"))

    def attribute(value: Tensor, name: str = "constant") -> fx.Proxy:
        parts[name := f"{name}_{len(parts)}"] = value
        return fx.Proxy(graph.get_attr(name), observation.tracer)

    def parameter(value: Tensor) -> fx.Proxy:
        return attribute(nn.Parameter(value), "weight")

    def mapped(x: Any, affine: Affine | None) -> Any:
        if affine is None or not settings.affine or ((affine[0] == 1) & (affine[1] == 0)).all():
            return x
        return x * attribute(affine[0]) + attribute(affine[1])

    if source.is_simulator:
        x, inputs = _joined(observation, first_start(source.first, 2, device)[1])
        outputs = source.action_size(device)
        to_actions = None
    else:
        to_inputs, to_actions = _from_bounds(*source.spaces)
        inputs, outputs = len(to_inputs[0]), len(to_actions[0])
        axes = len(source.spaces[0].shape or ()) if hasattr(source.spaces[0], "low") else 1
        x = mapped(_vector(observation, axes), to_inputs)

    torch.manual_seed(settings.seed)
    widths = [inputs, *settings.hidden, outputs]
    x = (_layers if settings.affine else _plain_layers)(x, widths, parameter)
    graph.output(mapped(x, to_actions).node)
    return fx.GraphModule(parts, graph, "Perceptron").to(device)


def _layers(x: Any, widths: list[int], parameter: Callable[[Tensor], Any]) -> Any:
    """Applies the layers. Unless it is the only one, each has a gain, so one σ suits many tasks.

    Swinging a pendulum up takes sharp features and saturated actions, and holding a set point takes
    small ones. A gain is an exponential, and so gets from one to the other in a few steps.
    """

    def gain(first: float, inputs: int) -> Any:
        return (parameter(torch.zeros(1)) * 0.7).exp() * (first / inputs**0.5)

    for depth, (inputs, outputs) in enumerate(itertools.pairwise(widths[:-1])):
        scale = gain(4 if depth else 14, inputs)
        x = (x * scale) @ parameter(0.2 * torch.randn(inputs, outputs))
        x = (x + parameter(torch.zeros(outputs)) * scale).tanh()
    x = x @ parameter(torch.zeros(widths[-2:]))
    x = x * gain(4, widths[-2]) if len(widths) > 2 else x
    return x + parameter(torch.zeros(widths[-1]))


def _plain_layers(x: Any, widths: list[int], parameter: Callable[[Tensor], Any]) -> Any:
    """Applies layers with no gains and no last bias, as for Swimmer and in release 0.2."""
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        x = x @ parameter(torch.randn(inputs, outputs) / inputs**0.5)
        x = (x + parameter(torch.zeros(1, outputs))).tanh()
    return x @ parameter(torch.zeros(widths[-2:]))


def _vector(x: Any, axes: int) -> Any:
    """Makes a vector of each row, which has `axes` axes."""
    return x if axes == 1 else x.flatten(-axes) if axes else x.unsqueeze(-1)


def _joined(x: Any, example: Any) -> tuple[Any, int]:
    """Returns an observation as one vector, and its length. Bytes are taken for pixels."""
    vectors, length = [], 0
    for path, leaf in pytree.tree_leaves_with_path(example):
        vector = _vector(pytree.key_get(x, path), leaf.ndim - 1)
        if not leaf.is_floating_point():
            vector = vector.float() / (255 if leaf.dtype == torch.uint8 else 1)
        vectors.append(vector)
        length += leaf[0].numel()
    return (torch.cat(vectors, -1) if len(vectors) > 1 else vectors[0]), length


def _from_bounds(observations: Any, actions: Any) -> tuple[Affine, Affine]:
    """Returns maps of unnormalised inputs to [0, 1], and of outputs in [-1, 1] to a Box."""
    from gymnasium import spaces

    from zogx.control.spaces import Codec, is_measurement, parts

    Codec(observations, actions, flatten=True)  # raises for spaces that cannot be trained

    def bounds(space: Any, skip: Any) -> tuple[Tensor, Tensor, Tensor]:
        sides = [
            torch.tensor(
                [part.low.ravel().tolist(), part.high.ravel().tolist()], dtype=torch.float64
            )
            if isinstance(part, spaces.Box) and not skip(part)
            else torch.tensor([[-torch.inf], [torch.inf]]).expand(2, spaces.flatdim(part))
            for (part,) in parts(space)
        ]
        low, high = torch.cat(sides, 1).double()
        return low, high, (low < high) & (low > -_UNBOUNDED) & (high < _UNBOUNDED)

    low, high, bounded = bounds(observations, is_measurement)
    to_inputs = (1 / (high - low)).where(bounded, 1), (low / (low - high)).where(bounded, 0)
    low, high, bounded = bounds(actions, lambda _: False)
    nearest_zero = torch.zeros_like(low).clamp(low, high)
    radius, middle = (high - low) / 2, (high + low) / 2
    to_actions = radius.where(bounded, 1), middle.where(bounded, nearest_zero)
    return pytree.tree_map(Tensor.float, (to_inputs, to_actions))
