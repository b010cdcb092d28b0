"""From the name on the command line to a simulator or an environment, and its quickest rollouts."""

from __future__ import annotations

import copy
import functools
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from torch import nn

from zogx import control
from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.control import gymnasium as adapter
from zogx.control.command.settings import Settings, file_and_name


class Source:
    """`first` is a `Simulator`, an environment or a vector one. `make`, if any, makes another."""

    def __init__(self, name: str, keywords: dict[str, Any]) -> None:
        self._name, self._keywords = name, keywords
        self.is_id = name != "swingup" and not file_and_name(name)
        if self.is_id:
            runs.require("control", "gymnasium")
            import gymnasium

            if ":" in name:  # module:id, found as `python -m` would find it
                _look_in(os.getcwd())
            found: Any = functools.partial(gymnasium.make, name)
        else:
            found = control.swingup if name == "swingup" else _defined_in_file(name)
        if keywords and not callable(found):
            raise UsageError(f"--env-kwargs needs a function or a class, and {name} is neither")
        self.make = functools.partial(found, **keywords) if callable(found) else None
        self.first = self.make() if self.make else found
        self.is_simulator = isinstance(self.first, control.Simulator)
        if not (self.is_simulator or _is_environment(self.first)):
            raise UsageError(
                f"{name} gives {self.first!r:.60}; it must be a zogx.control.Simulator, a Gymnasium"
                " environment or vector environment, or a function that returns one"
            )

    @property
    def rows(self) -> int:
        """Of a vector environment, or else 0."""
        return getattr(self.first, "num_envs", 0)

    @property
    def spaces(self) -> tuple[Any, Any]:
        """Of one environment's observations and actions."""
        prefix = "single_" if self.rows else ""
        return tuple(getattr(self.first, f"{prefix}{x}_space") for x in ("observation", "action"))

    def rollouts(self, policy: nn.Module, settings: Settings, compile: bool) -> control.Rollouts:
        keywords: dict[str, Any] = {
            "normalize": settings.normalize,
            "episodes": settings.episodes,
            "alive_bonus": settings.alive_bonus,
            "max_steps": settings.max_steps,
            "shared_starts": settings.shared_starts,
        }
        if self.is_simulator:
            return control.Rollouts(self.first, policy, compile=compile, **keywords)
        if self.rows:
            return adapter.Rollouts(self.first, policy, **keywords)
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
        return adapter.Rollouts(make, policy, **keywords)

    def close(self) -> None:
        self.first.close()


def _is_environment(value: Any) -> bool:
    gymnasium = sys.modules.get("gymnasium")  # the user's file has imported it, if it is one
    return bool(gymnasium and isinstance(value, (gymnasium.Env, gymnasium.vector.VectorEnv)))


def _look_in(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)


def _defined_in_file(text: str) -> Any:
    file, name = file_and_name(text) or ("", "")
    if not Path(file).is_file():
        raise UsageError(f"there is no file {file}; give FILE.py:NAME, or an id of Gymnasium's")
    _look_in(str(Path(file).resolve().parent))  # for its own imports, as if it were run
    spec: Any = importlib.util.spec_from_file_location(f"users_{Path(file).stem}", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, name):
        raise UsageError(
            f"{file} defines no {name!r}; give {file}:NAME, with the name of its simulator or"
            " environment"
        )
    return getattr(module, name)
