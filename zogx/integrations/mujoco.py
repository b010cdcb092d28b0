"""Evolution strategies on a MuJoCo model. It needs the `mujoco` extra."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from zogx import guards
from zogx._utils import checks
from zogx._utils.torch_private import pytree
from zogx.control.draws import Draws, Probe
from zogx.control.simulator import Simulator, check_rows, seed_of_draws
from zogx.integrations._mujoco_data import Data, written

__all__ = ["simulator"]

_TRIAL_ROWS = 7
_STEPS_BETWEEN_REPORTS = 16  # a report waits for a GPU, as the loop does after as many steps
_USE_CUSTOM = "keep what an episode must remember in the dict data.custom, with a row for each"


def simulator(
    model: Any,
    *,
    observe: Callable[[Any], Any],
    reward: Callable[[Any], Tensor],
    done: Callable[[Any], Tensor] | None = None,
    reset: Callable[[Any], Any] | None = None,
    extras: Callable[[Any], dict[str, Tensor]] | None = None,
    substeps: int = 1,
    max_steps: int | None = 1000,
    backend: str | None = None,
    nconmax: int | None = None,
    njmax: int | None = None,
) -> Simulator:
    """Returns a simulator of a MuJoCo model, whose action is the model's ``ctrl``.

    Each function gets ``data``. Its fields, such as ``qpos`` and ``sensordata``, are float32
    tensors with a row for each episode. An episode whose physics fails ends, and its return is NaN.

    Args:
        model: A path, a string of MJCF, an ``MjSpec`` or an ``MjModel``, which is copied.
        observe: Returns the observation, which is a tensor or a pytree of tensors.
        reward: Returns each row's reward for the step that has just been taken.
        done: Returns which rows have ended. They cost no more physics on the CPU.
        reset: Writes random starts into ``data`` with torch's random functions. Without it, all
            episodes start from the model's default state.
        extras: Returns a dict of tensors for ``Rollouts.last`` and ``Rollouts.record``.
        substeps: The number of MuJoCo's timesteps for which an action is held.
        max_steps: The step at which episodes are cut, unless ``Rollouts`` is given another number.
        backend: ``"batch"`` is ``mujoco.batch``, on torch's number of threads. ``"warp"`` is MuJoCo
            Warp, on the policy's device. The default is Warp for a policy on a GPU.
        nconmax: Warp's room for contacts, on average for each row.
        njmax: Warp's room for constraints, for each row.

    Example:
        >>> from zogx.integrations.mujoco import simulator
        >>> slider = simulator(
        ...     '<mujoco><worldbody><body><joint name="x" type="slide"/><geom size="0.1"/></body>'
        ...     '</worldbody><actuator><motor joint="x"/></actuator></mujoco>',
        ...     observe=lambda data: torch.cat([data.qpos, data.qvel], 1),
        ...     reward=lambda data: -data.qpos[:, 0].abs(),
        ...     max_steps=10,
        ... )
        >>> zogx.control.Rollouts(slider, torch.nn.Linear(2, 1)).evaluate() < 0
        True
    """
    task = _Task(observe, reward, done, reset, extras)
    for name, function in vars(task).items():
        if not callable(function) and (function is not None or name in ("observe", "reward")):
            raise TypeError(f"{name} must be a function, but is {checks.describe(function)}")
    sizes = {"nconmax": nconmax, "njmax": njmax}
    return MuJoCoSimulator(
        _loaded(model),
        task,
        checks.integer("substeps", substeps, 1, 31),
        checks.optional_count("max_steps", max_steps),
        checks.choice("backend", backend, (None, "batch", "warp")),
        {name: checks.optional_count(name, size) for name, size in sizes.items()},
    )


def _loaded(model: Any) -> Any:
    """Returns an MjModel that nothing else refers to."""
    try:
        import mujoco.batch
    except ImportError as error:
        raise ImportError(
            "a MuJoCo model needs MuJoCo 4.2 or later: pip install 'zogx[mujoco]'"
        ) from error
    if isinstance(model, mujoco.MjModel):
        return copy.copy(model)
    if isinstance(model, mujoco.MjSpec):
        return model.compile()
    if isinstance(model, str) and model.lstrip().startswith("<"):
        return mujoco.MjModel.from_xml_string(model.lstrip())
    if not isinstance(model, (str, os.PathLike)):
        raise TypeError(
            f"model is {checks.describe(model)}; pass a path, a string of MJCF, an MjSpec or an"
            " MjModel"
        )
    if not os.path.isfile(path := os.path.abspath(model)):
        raise FileNotFoundError(f"there is no file {path!r}; pass the path of an MJCF file")
    if path.endswith(".mjb"):
        return mujoco.MjModel.from_binary_path(path)
    return mujoco.MjModel.from_xml_path(path)


@dataclasses.dataclass
class _Task:
    """Holds the user's functions, and checks what they do."""

    observe: Callable[[Data], Any]
    reward: Callable[[Data], Tensor]
    done: Callable[[Data], Tensor] | None
    reset: Callable[[Data], Any] | None
    extras: Callable[[Data], dict[str, Tensor]] | None

    def starts(self, data: Data) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns the fields that `reset` writes, and its custom values."""
        result = self.reset(data) if self.reset else None
        fields = written(data, compares=True)
        if result is not None and not (fields or data.custom):
            raise ValueError(
                f"reset returned {checks.describe(result)} and wrote nothing; write the starts into"
                " data, as in data.qpos += noise"
            )
        for key, value in data.custom.items():
            if not (isinstance(value, Tensor) and value.shape[:1] == (len(data),)):
                raise ValueError(
                    f"reset set data.custom[{key!r}] to {checks.describe(value)}; give it a tensor"
                    f" with the len(data) = {len(data)} rows on axis 0"
                )
        return fields, {key: value.clone() for key, value in data.custom.items()}

    def observation(self, data: Data) -> Any:
        observation = self.observe(data)
        _refuse_writes(data, compares=False)
        return observation

    def results(self, data: Data) -> tuple[Any, Tensor, Tensor | None, dict[str, Tensor]]:
        """Returns a step's observation, reward, end and extras. The observation is made last."""
        reward = _one_each("reward", self.reward(data), len(data))
        done = _one_each("done", self.done(data), len(data)) if self.done else None
        extras = self.extras(data) if self.extras else {}
        return self.observation(data), reward, done, extras


def _refuse_writes(data: Data, compares: bool) -> None:
    for name in written(data, compares):
        raise ValueError(
            f"data.{name} was changed outside of reset, which has no effect on the physics; change"
            " a clone() of it"
        )


def _one_each(name: str, value: Any, rows: int) -> Tensor:
    if not (isinstance(value, Tensor) and value.shape == (rows,)):
        raise ValueError(
            f"{name} returned {checks.describe(value)}; return a tensor of shape [{rows}], with one"
            " value for each row"
        )
    return value


@dataclasses.dataclass
class _Current:
    """Holds a batch of episodes that is under way."""

    physics: Any
    custom: dict[str, Any]
    draws: Draws | None
    rows: int
    steps: int = 0


class MuJoCoSimulator(Simulator):
    """A simulator over MuJoCo. The physics holds the state, so `step` gets None."""

    why_eager = "MuJoCo's physics cannot be traced"

    def __init__(
        self,
        model: Any,
        task: _Task,
        substeps: int,
        max_steps: int | None,
        backend: str | None,
        sizes: dict[str, int | None],
    ) -> None:
        from zogx.integrations._mujoco_physics import defaults

        if not model.nu:
            raise ValueError("the model has no actuator for a policy to drive; add one")
        self.actions, self.max_steps = model.nu, max_steps
        self._model, self._task, self._defaults = model, task, defaults(model)
        self._substeps, self._backend, self._sizes = substeps, backend, sizes
        self._starts = Simulator(self._draw_starts, self.step)
        self._probes: list[Probe] = []  # the draws at the start, and in a step
        self._reported: set[str] = set()
        self._physics: dict[Any, Any] = {}
        self._now: _Current | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_physics": {}, "_now": None}

    def close(self) -> None:
        self._physics, self._now = {}, None

    @contextlib.contextmanager
    def while_playing(self) -> Iterator[None]:
        """Keeps torch to one thread, since its idle ones spin, and take the cores from MuJoCo's."""
        threads = torch.get_num_threads()
        try:
            torch.set_num_threads(1)
            yield
        finally:
            torch.set_num_threads(threads)

    def reset(self, count: int) -> tuple[None, Any]:
        """Starts episodes for a loop by hand, from a seed that torch's generator gives."""
        seed, starts = int(torch.randint(1 << 62, ())), torch.arange(count, device="cpu")
        return self.start(seed, starts, slice(0, count), torch.empty(0).device)

    def _draw_starts(self, count: int) -> tuple[Any, Any]:
        def read(name: str) -> Tensor:
            default = self._defaults[name]
            return default.new_empty(count, *default.shape, device=device).copy_(default)

        device = torch.get_default_device()
        return self._task.starts(Data(self._model, read, count, {}, in_reset=True))

    def start(
        self, seed: int | None, starts: Tensor, rows: slice, device: torch.device
    ) -> tuple[None, Any]:
        self._report()
        self._now, count = None, rows.stop - rows.start
        uses_warp = self._backend == "warp" or (not self._backend and device.type == "cuda")
        device = device if uses_warp else torch.device("cpu")
        fields, custom = self._starts.start(seed, starts, rows, device)
        physics = self._physics_for(count, device, uses_warp)
        physics.start(fields)
        like = torch.empty(count, device=device)
        if not self._probes:
            self._probes = self._try_task(physics, custom, like)
            return self.start(seed, starts, rows, device)  # the trial may have spoilt a counter
        noise_seed = seed_of_draws(seed, purpose=2)
        with guards.forked(guards.generators_for([like]), noise_seed):
            first, later = (
                Draws(noise_seed, starts[rows], device, probe) if probe.shapes else None
                for probe in self._probes
            )
            with first.active() if first else contextlib.nullcontext():
                observation = self._task.observation(Data(self._model, physics.read, count, custom))
        self._now = _Current(physics, custom, later, count)
        return None, observation

    def _physics_for(self, rows: int, device: torch.device, uses_warp: bool) -> Any:
        """Returns the physics for this many rows. The last two stay, for training and playing."""
        from zogx.integrations._mujoco_physics import BatchPhysics, WarpPhysics

        threads = torch.get_num_threads()
        key = rows, device if uses_warp else threads
        physics = self._physics.pop(key, None)
        self._physics = dict(list(self._physics.items())[-1:])
        if not physics and uses_warp:
            with torch.inference_mode(False):  # its tensors are written in later episodes too
                physics = WarpPhysics(self._model, rows, self._substeps, device, self._sizes)
        self._physics[key] = physics or BatchPhysics(self._model, rows, self._substeps, threads)
        return self._physics[key]

    def _try_task(self, physics: Any, custom: dict[str, Tensor], like: Tensor) -> list[Probe]:
        """Checks that the functions depend on `data` alone, and returns the shapes of their draws.

        They run on a few copies of the starts, then on other values, and then on the copies again.
        """
        rows = torch.arange(_TRIAL_ROWS, device=like.device) % len(like)
        first, later = (Draws.for_trials(_TRIAL_ROWS, like.device, None) for _ in range(2))

        def run(shift: float) -> list[Any]:
            def read(name: str) -> Tensor:
                value = physics.read(name)[rows]
                return value + shift if value.is_floating_point() else value

            kept = {key: value[rows] for key, value in custom.items()}
            with guards.forked(guards.generators_for([like]), 0):
                with first.active():
                    seen = self._task.observation(Data(self._model, read, _TRIAL_ROWS, kept))
                check_rows("observe", None, seen, _TRIAL_ROWS, advice="")
                with later.active():
                    data = Data(self._model, read, _TRIAL_ROWS, kept)
                    results = seen, self._task.results(data)
                _refuse_writes(data, compares=True)
            return [x.double().clone() for x in pytree.tree_leaves(results) if torch.is_tensor(x)]

        try:
            before, _, after = run(0.0), run(0.125), run(0.0)
        except RuntimeError as error:
            raise ValueError(
                f"the task's functions failed on a trial of {_TRIAL_ROWS} rows: {error}. If they"
                f" only take the number of rows that reset had, {_USE_CUSTOM}"
            ) from error
        if not all(a.allclose(b, 1e-5, 1e-7, equal_nan=True) for a, b in zip(before, after)):
            raise ValueError(
                "observe, reward, done or extras gave another result on the same data, so it keeps"
                f" state that would pass between episodes; {_USE_CUSTOM}, and draw random numbers"
                " from torch"
            )
        return [Probe(_TRIAL_ROWS, draws.shapes) for draws in (first, later)]

    def step(self, state: None, action: Any) -> tuple[Any, ...]:
        if not (now := self._now):
            raise RuntimeError("no episodes are under way; call reset(count) before step")
        if not (isinstance(action, Tensor) and action.shape == (now.rows, self.actions)):
            raise ValueError(
                f"the policy returned {checks.describe(action)}, but the model has {self.actions}"
                f" controls; return a tensor of shape {[now.rows, self.actions]}"
            )
        failed = now.physics.step(action)
        now.steps += 1
        with now.draws.active(now.steps) if now.draws else contextlib.nullcontext():
            data = Data(self._model, now.physics.read, now.rows, now.custom)
            observation, reward, done, extras = self._task.results(data)
        if failed is not None:
            reward = torch.where(failed, torch.nan, reward)
            if failed.is_cpu or now.steps % _STEPS_BETWEEN_REPORTS == 0:
                self._report()
        return None, observation, reward, now.physics.end(failed, done), extras

    def is_over(self, state: None) -> bool:
        return bool(self._now and self._now.physics.is_over())

    def _report(self) -> None:
        """Warns once of each cause of failure."""
        for cause in sorted(self._now.physics.failures() - self._reported) if self._now else ():
            self._reported.add(cause)
            message = f"MuJoCo failed in an episode, whose return is NaN: {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
