"""Sets up a run of `zogx control`: its settings, its environment and its policy."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

import zogx
from zogx._utils.torch_private import pytree
from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.control import Rollouts, Simulator, swingup

Affine = tuple[Tensor, Tensor]  # x * the first + the second
_UNBOUNDED = 2**31 - 1  # a bound this large stands for none
_WIDEST_TRIED = 64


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
_MAY_CHANGE = "steps", "lr", "halve_at"  # when a run is resumed
_PLAY_FLAGS = "episodes", "seed"  # with --play, these choose the episodes


def file_and_name(env: str) -> tuple[str, str] | None:
    """Splits FILE.py:NAME, and returns None for any other name."""
    match = re.fullmatch(r"(.*\.py)(?::(.*))?", env, re.IGNORECASE)
    return (match[1], match[2] or "") if match else None


def title(env: str) -> str:
    """Returns the name without a file's folder, and without colons, which some disks refuse."""
    parts = file_and_name(env)
    return f"{Path(parts[0]).stem}-{parts[1]}" if parts else env.replace(":", "-")


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "env",
        nargs="?",
        help="swingup, an id of Gymnasium's such as CartPole-v1, or FILE.py:NAME of a Simulator, an"
        " environment or a function that makes one",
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


def with_defaults(
    given: dict[str, Any], is_simulator: bool, is_compiled: bool, rows: int
) -> Settings:
    """Fills in the defaults. The members then fill a vector environment's `rows`."""
    algorithm = given.get("algorithm", "ars")
    task = "" if file_and_name(given["env"]) else given["env"].split(":")[-1].rsplit("-v", 1)[0]
    preset = ALGORITHMS[algorithm] | _ENVIRONMENTS.get(task, {})
    if algorithm == "ars" and given.get("hidden", preset.get("hidden")) == []:
        preset |= _ARS_IF_LINEAR | _TUNED.get(task, {})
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


class Source:
    """What the command line names.

    `first` is a `Simulator`, an environment or a vector environment. `make`, if any, makes another.
    """

    def __init__(self, name: str, keywords: dict[str, Any]) -> None:
        self._name, self._keywords = name, keywords
        self.is_id = name != "swingup" and not file_and_name(name)
        if self.is_id:
            runs.require("control", "gymnasium")
            import gymnasium

            if ":" in name and os.getcwd() not in sys.path:  # module:id, as `python -m` finds it
                sys.path.insert(0, os.getcwd())
            named: Any = functools.partial(gymnasium.make, name)
        elif in_file := file_and_name(name):
            named = runs.load_from_file(*in_file, as_script=True)
        else:
            named = swingup
        if keywords and not callable(named):
            raise UsageError(f"--env-kwargs needs a function or a class, and {name} is neither")
        self.make = functools.partial(named, **keywords) if callable(named) else None
        self.first = self.make() if self.make else named
        self.is_simulator = isinstance(self.first, Simulator)
        if not (self.is_simulator or _is_environment(self.first)):
            raise UsageError(
                f"{name} gives {self.first!r:.60}; it must be a zogx.control.Simulator, a Gymnasium"
                " environment or vector environment, or a function that returns one"
            )

    @property
    def rows(self) -> int:
        """The num_envs of a vector environment, and 0 for any other."""
        return getattr(self.first, "num_envs", 0)

    @property
    def spaces(self) -> tuple[Any, Any]:
        """The observation space and the action space of one environment."""
        prefix = "single_" if self.rows else ""
        return tuple(getattr(self.first, f"{prefix}{x}_space") for x in ("observation", "action"))

    def rollouts(self, policy: nn.Module, settings: Settings, compile: bool) -> Rollouts:
        keywords: dict[str, Any] = {
            "normalize": settings.normalize,
            "episodes": settings.episodes,
            "alive_bonus": settings.alive_bonus,
            "max_steps": settings.max_steps,
            "shared_starts": settings.shared_starts,
        }
        if self.is_simulator:
            return Rollouts(self.first, policy, compile=compile, **keywords)
        from zogx.control.environments import simulator_for

        if self.rows:
            return Rollouts(simulator_for(self.first), policy, **keywords)
        make: Any = self.make or functools.partial(copy.deepcopy, self.first)
        if self.is_id:
            import gymnasium

            limit: Any = {"max_episode_steps": settings.max_steps} if settings.max_steps else {}
            make = functools.partial(make, **limit)
            if settings.vectorize and self.first.spec.vector_entry_point:
                rows = 2 * settings.pairs * settings.episodes
                make = functools.partial(
                    gymnasium.make_vec, self._name, rows, **self._keywords | limit
                )
        return Rollouts(simulator_for(make), policy, **keywords)

    def close(self) -> None:
        self.first.close()


def _is_environment(value: Any) -> bool:
    gymnasium = sys.modules.get("gymnasium")  # the user's file has imported it, if it is one
    return bool(gymnasium and isinstance(value, (gymnasium.Env, gymnasium.vector.VectorEnv)))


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
        outputs = source.first.actions or _action_size(source.first, device.type == "cpu")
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


def first_start(simulator: Simulator, rows: int, device: torch.device) -> tuple[Any, Any]:
    return simulator.start(0, torch.arange(rows), slice(0, rows), device)


def _action_size(simulator: Simulator, trains_on_cpu: bool) -> int:
    """Returns the widest action that `step` takes, or else the width past which nothing changes.

    It tries on the CPU, since on a GPU an index out of range would end the process.
    """
    generator, rows = torch.Generator().manual_seed(0), _WIDEST_TRIED + 3
    actions = torch.randn(rows, _WIDEST_TRIED, generator=generator)
    actions *= torch.logspace(-1, 1, rows)[:, None]
    results, errors = dict[int, Tensor](), []
    for width in range(1, _WIDEST_TRIED + 1):
        try:
            if (result := _after_some_steps(simulator, actions[:, :width])) is not None:
                results[width] = result
        except Exception as error:
            errors.append(error)
    if len(errors) == _WIDEST_TRIED and trains_on_cpu:
        raise errors[0]
    if _WIDEST_TRIED not in results and len(errors) < _WIDEST_TRIED:
        return max(results, default=1)  # without any, Rollouts names the shape that is wrong
    changes = [w for w, x in results.items() if w - 1 not in results or not x.equal(results[w - 1])]
    if not 0 < len(changes) <= 2:  # one column may also work, by broadcasting
        raise UsageError(
            "the width of the simulator's action cannot be told from its step; give it, as in"
            " Simulator(reset, step, actions=1)"
        )
    return changes[-1]


def _after_some_steps(simulator: Simulator, action: Tensor) -> Tensor | None:
    """Returns all results of the last step as a vector, or None if a shape has changed."""
    state, observation = first_start(simulator, len(action), torch.device("cpu"))
    shapes = [x.shape for x in pytree.tree_leaves((state, observation)) if x is not None]
    torch.manual_seed(0)
    for _ in range(min(simulator.max_steps or 4, 4)):
        result = simulator.step(state, action.clone())
        tensors = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]
        if [x.shape for x in tensors] != [*shapes, *[(len(action),)] * 2]:
            return None
        state = result[0]
    return torch.cat([x.double().flatten() for x in tensors]).nan_to_num()
