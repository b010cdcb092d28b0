"""Finds the environment that the command line of `zogx control` names, and adapts it."""

from __future__ import annotations

import copy
import functools
import os
import re
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from zogx._utils.torch_private import pytree
from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.control import Rollouts, Simulator, swingup
from zogx.control.stateful import playable
from zogx.integrations import jax, mujoco, rsl_rl

if TYPE_CHECKING:
    from zogx.control.command_setup import Settings

_WIDEST_TRIED = 64
_JAX_BATCH_STEPS = 50_000  # of a batch of held-out episodes, if they all run to the limit


def file_and_name(env: str) -> tuple[str, str] | None:
    """Splits FILE.py:NAME, and returns None for any other name."""
    match = re.fullmatch(r"(.*\.py)(?::(.*))?", env, re.IGNORECASE)
    return (match[1], match[2] or "") if match else None


class Source:
    """What the command line names.

    `first` is a `Simulator`, an environment or a vector environment. `make`, if any, makes another.
    """

    def __init__(self, name: str, keywords: dict[str, Any]) -> None:
        self._name, self._keywords = name, keywords
        self.is_id = name != "swingup" and not file_and_name(name)
        if name.lower().endswith((".xml", ".mjb")):
            raise UsageError(
                f"{name} is a model, which has no reward; give FILE.py:NAME of what"
                " zogx.integrations.mujoco.simulator() returns for it"
            )
        if self.is_id:
            runs.require("control", "gymnasium")
            import gymnasium

            if ":" in name and os.getcwd() not in sys.path:  # module:id, as `python -m` finds it
                sys.path.insert(0, os.getcwd())
            named: Any = functools.partial(gymnasium.make, name)
        elif in_file := file_and_name(name):
            named = runs.defined_in(runs.run_file(in_file[0], as_script=True), *in_file)
        else:
            named = swingup
        if keywords and not callable(named):
            raise UsageError(f"--env-kwargs needs a function or a class, and {name} is neither")
        self.make = functools.partial(named, **keywords) if callable(named) else None
        self.first = _adapted(self.make() if self.make else named)
        self.is_simulator = isinstance(self.first, Simulator)
        if not (self.is_simulator or _is_environment(self.first)):
            raise UsageError(
                f"{name} gives {self.first!r:.60}; it must be a zogx.control.Simulator, an"
                " environment of Gymnasium, gymnax, Brax, MuJoCo Playground or rsl_rl, or a"
                " function that returns one"
            )

    @property
    def rows(self) -> int:
        """The number of rows, if it is fixed as for a vector environment, and else 0."""
        if self.is_simulator:
            return (self.is_stateful and self.first.capacity) or 0
        return getattr(self.first, "num_envs", 0)

    @property
    def is_stateful(self) -> bool:
        return self.is_simulator and self.first.stateful

    @property
    def is_mujoco(self) -> bool:
        return isinstance(self.first, mujoco.MuJoCoSimulator)

    @property
    def may_compile(self) -> bool:
        """Whether it is a simulator in torch, which the kernel may take."""
        return self.is_simulator and not (self.is_stateful or self.first.why_eager)

    def action_size(self, device: torch.device) -> int:
        if self.first.actions is None and (self.is_stateful or self.first.loop_class):
            raise UsageError(
                "the width of this simulator's action is not known; give it, as in"
                " actions=1, where you make the simulator"
            )
        return self.first.actions or _action_size(self.first, device.type == "cpu")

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
            cls = _InEqualBatches if self.first.loop_class else Rollouts
            return cls(self.first, policy, compile=compile, **keywords)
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


class _InEqualBatches(Rollouts):
    """Plays held-out episodes in batches of one size, since JAX compiles again for each size."""

    def play(self, episodes: int = 20, first: int = 0) -> tuple[Tensor, Tensor]:
        play = super().play
        size = min(max(_JAX_BATCH_STEPS // (self.max_steps or 1000), 20), 250)
        parts = [play(size, first + done) for done in range(0, episodes, size)]
        returns, lengths = (torch.cat(pieces)[:episodes] for pieces in zip(*parts))
        return returns, lengths


def _adapted(value: Any) -> Any:
    """Returns another library's environment as a simulator, and anything else as it is."""
    if rsl_rl.is_environment(value):
        return rsl_rl.simulator(value)
    return jax.simulator(value) if jax.is_environment(value) else value


def _is_environment(value: Any) -> bool:
    gymnasium = sys.modules.get("gymnasium")  # the user's file has imported it, if it is one
    return bool(gymnasium and isinstance(value, (gymnasium.Env, gymnasium.vector.VectorEnv)))


def first_start(simulator: Simulator, rows: int, device: torch.device) -> tuple[Any, Any]:
    rows = min(rows, simulator.capacity or rows) if simulator.stateful else rows
    return playable(simulator).start(0, torch.arange(rows), slice(0, rows), device)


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
        tensors = [x for x in pytree.tree_leaves(result[:4]) if isinstance(x, Tensor)]
        if [x.shape for x in tensors] != [*shapes, *[(len(action),)] * 2]:
            return None
        state = result[0]
    return torch.cat([x.double().flatten() for x in tensors]).nan_to_num()
