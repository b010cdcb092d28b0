"""What Rollouts needs of a simulator, the checks of what it returns, and the built-in swing-up."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zogx import guards
from zogx._utils import checks, trees
from zogx._utils.torch_private import pytree
from zogx.control.draws import Draws, Probe
from zogx.kernels import step_seeds

_HELD_OUT_SEED = 0x5EED_0000
STATEFUL = (
    ". An object that holds its own environments needs Simulator(..., stateful=True), and capacity="
    " too if their number is fixed"
)


class RowsError(ValueError):
    """A tensor of a state or an observation has another number of rows than was asked for."""


class Simulator:
    """Many environments as one batch of tensors, with a row for each on axis 0.

    Args:
        reset: ``reset(count)`` returns ``(state, observation)`` for ``count`` random starts. It
            draws from torch's generator, which ``Rollouts`` seeds. Both are pytrees of tensors.
        step: ``step(state, action)`` returns ``(state, observation, reward, done)``. The action is
            the policy's output. A row that is done is still stepped, and its values are ignored.
            A fifth value, the extras, is a dict of tensors that ``Rollouts.last`` sums up.
        actions: How many numbers an action has. Only ``zogx control`` reads it, to size its policy.
        max_steps: The step at which episodes are cut, unless ``Rollouts`` is given another number.
        stateful: The functions drive an object that holds its own environments. The state may then
            be anything, and is never copied. Only a row's first episode counts.
        capacity: The most rows that it can hold at once. More episodes take several batches. For a
            stateful simulator, ``count`` is always this number.

    The other methods are for a subclass that adapts another library's environments.

    Example:
        >>> def reset(count):
        ...     position = torch.randn(count, 1)
        ...     return position, position
        >>> def step(position, action):
        ...     position = position + 0.1 * action
        ...     distance = position[:, 0].abs()
        ...     return position, position, -distance, distance > 9
        >>> simulator = zogx.control.Simulator(reset, step, actions=1, max_steps=20)
        >>> zogx.control.Rollouts(simulator, torch.nn.Linear(1, 1)).evaluate() < 0
        True
    """

    capacity: int | None = None
    stateful = False
    #: Without ``max_steps``, an episode that passes this many steps is an error.
    step_limit = 10_000
    #: Why ``step`` cannot be compiled, if that is known beforehand.
    why_eager: str | None = None
    #: An object with ``encode(observation)`` and ``decode(outputs, observation)``, which an export
    #: pickles. Its ``act`` calls them before and after the policy.
    codec: Any = None
    loop_class: Any = None  # a class like the kernel's `Compiled`, used without compile=True
    _has_rows_first = False  # whether a reset with another count has shown that axis 0 has the rows

    def __init__(
        self,
        reset: Callable[[int], tuple[Any, Any]],
        step: Callable[[Any, Any], tuple[Any, ...]],
        *,
        actions: int | None = None,
        max_steps: int | None = None,
        stateful: bool = False,
        capacity: int | None = None,
    ) -> None:
        for name, function in (("reset", reset), ("step", step)):
            if not callable(function):
                raise TypeError(f"{name} must be a function, but is {checks.describe(function)}")
        self.reset, self.step = reset, step
        self.actions = checks.optional_count("actions", actions)
        self.max_steps = checks.optional_count("max_steps", max_steps)
        if checks.flag("stateful", stateful):  # a subclass may have set either of these
            self.stateful = True
        if capacity is not None:
            self.capacity = checks.optional_count("capacity", capacity)

    def start(
        self, seed: int | None, starts: Tensor, rows: slice, device: torch.device
    ) -> tuple[Any, Any]:
        """Returns the first state and observation of some rows of a batch.

        Args:
            seed: The generation's seed, or None for the starts that are held out of training.
            starts: A number for each row of the batch. Rows with the same number start alike.
            rows: The rows of the batch that this process plays now.
            device: The policy's device.
        """
        first, last = map(int, starts.aminmax())
        count = last + 1 - first
        chosen = (starts[rows] - first).to(device, non_blocking=True)
        torch_seed = seed_of_starts(seed, first)

        def reset(count: int, draws: Draws | None = None) -> tuple[Any, Any]:
            with (
                guards.forked(guards.generators_for([chosen]), torch_seed),
                device if device != torch.get_default_device() else contextlib.nullcontext(),
                draws.active() if draws else contextlib.nullcontext(),
            ):
                return _checked_reset(self.reset, count)

        def draws_of(count: int, probe: Probe | None) -> Draws:
            numbers = torch.arange(first, first + count, device="cpu")
            return Draws(seed_of_draws(None, 1), numbers, device, probe)

        # Another count tells the rows from any other axis. The real call comes last, since the
        # simulator may keep something of it.
        other = count - 1 if count > 2 else min(count + 1, self.capacity or 3)
        if seed is None:  # draws go by a start's number, so it is the same in a batch of any size
            reset(other, listed := draws_of(other, None))
            result = reset(count, draws_of(count, Probe(other, listed.shapes, shares_others=False)))
        else:
            result = reset(count)
            tensors = _tensors(result[0]) + _tensors(result[1])
            is_unclear = count > 1 and any(count in x.shape[1:] for x in tensors)
            if is_unclear and not self._has_rows_first:
                reset(other)
                result, self._has_rows_first = reset(count), True
        return _rows_of(result[0], chosen), _rows_of(result[1], chosen)

    def while_playing(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that is entered after ``start``, for the steps of those episodes."""
        return contextlib.nullcontext()

    def is_over(self, state: Any) -> bool:
        """Returns whether all rows are known to be done. Each step calls it: it must not sync."""
        return False

    def standardized(self, leaf: Tensor) -> Tensor:
        """Returns a mask of the elements to normalise, for one row of an observation's tensor."""
        is_image = leaf.ndim > 3
        return torch.full(leaf.shape[1:], leaf.is_floating_point() and not is_image, device="cpu")

    def by_key(self, masks: Any) -> Any:
        """Returns views of the observation's masks, under the keys that ``normalize`` may name."""
        return masks._asdict() if hasattr(masks, "_asdict") else masks

    def close(self) -> None:
        """Frees what the environments hold."""


def masks_of(simulator: Simulator, observation: Any, keys: bool | list[Any]) -> list[Tensor]:
    """Returns the elements to normalise in each tensor of the observation. `keys` narrows them."""
    leaves, structure = pytree.tree_flatten(observation)
    masks = [simulator.standardized(leaf).clone() for leaf in leaves]
    if isinstance(keys, bool):
        return masks
    parts = simulator.by_key(structure.unflatten(masks))
    if not isinstance(parts, dict):
        raise ValueError(f"normalize is {keys}, but the observation is no dict; pass True or False")
    usable = [key for key, part in parts.items() if any(mask.any() for mask in _tensors(part))]
    if unusable := [key for key in keys if key not in usable]:
        raise ValueError(
            f"normalize names {unusable[0]!r}; choose among {usable}, the observation's keys with"
            " real numbers that are no image"
        )
    for mask in _tensors([part for key, part in parts.items() if key not in keys]):
        mask.fill_(False)
    return masks


def seed_of_starts(seed: int | None, first: int) -> int:
    """Returns torch's seed for a batch that begins with this start, in a generation or held out."""
    return ((_HELD_OUT_SEED if seed is None else seed) + first) % (1 << 64)


def seed_of_draws(seed: int | None, purpose: int = 0) -> int:
    """Returns the seed of the steps' draws, from a generation's, or None for held-out episodes.

    Purpose 1 is the draws of the held-out starts.
    """
    return step_seeds(_HELD_OUT_SEED if seed is None else seed, purpose, 0)[0]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in trees.flatten(tree)[0] if isinstance(leaf, Tensor)]


def _rows_of(tree: Any, rows: Tensor) -> Any:
    """Returns a copy of these rows of each tensor, on their device."""

    def select(x: Tensor) -> Tensor:
        return x.to(rows.device).index_select(0, rows) if x.ndim else x.to(rows.device, copy=True)

    leaves, rebuild = trees.flatten(tree)
    return rebuild([None if leaf is None else select(leaf) for leaf in leaves])


def checked_pair(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"reset returned {_summary(result)}; return (state, observation)")
    return result


def _checked_reset(reset: Callable[[int], Any], count: int) -> tuple[Any, Any]:
    result = checked_pair(reset(count))
    check_rows(f"reset({count})", *result, count)
    for whole, part in itertools.permutations(_tensors(result[0]), 2):
        if _is_slice_of(part, whole):  # repeating the rows would end their sharing of memory
            raise ValueError(
                f"the state from reset holds a tensor of shape {list(whole.shape)} and a view of it"
                f" of shape {list(part.shape)}; keep only the first, and slice it in step"
            )
    return result


def _is_slice_of(part: Tensor, whole: Tensor) -> bool:
    """Returns whether `part` has another shape than `whole`, and begins at one of its elements."""
    if part.shape == whole.shape or part.untyped_storage() is not whole.untyped_storage():
        return False
    offset = part.storage_offset() - whole.storage_offset()
    for stride, size in sorted(zip(whole.stride(), whole.shape), reverse=True):
        if stride and offset > 0:
            offset -= stride * min(offset // stride, size - 1)
    return offset == 0


def check_rows(
    source: str, state: Any, observation: Any, count: int, advice: str = STATEFUL
) -> None:
    """Raises unless each tensor of a state has the rows on axis 0, or has no axes at all."""
    for name, tree in (("state", state), ("observation", observation)):
        for place, leaf in enumerate(trees.flatten(tree)[0]):
            shape = leaf.shape if isinstance(leaf, Tensor) else None
            if shape and shape[0] == count:
                continue
            if name == "state" and (leaf is None or shape == ()):
                continue
            path = pytree.keystr(pytree.tree_leaves_with_path(tree)[place][0])
            where = f"{source} returned {checks.describe(leaf)} as {name}{path}"
            if shape is None:
                advice = advice if name == "state" else ""
                if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
                    call = f"torch.export.register_dataclass({type(leaf).__name__})"
                    advice = f". To make a dataclass of tensors a pytree, call {call}"
                raise TypeError(
                    f"{where}; the {name} must be a tensor, or a pytree of tensors{advice}"
                )
            raise RowsError(f"{where}; give each tensor the {count} rows on axis 0{advice}")


def check_first_step(state: Any, observation: Any, count: int, shapes: list[list[int]]) -> None:
    """Checks a first step fully. `shapes` are those of one row of the first observation."""
    check_rows("step", state, observation, count)
    if sorted(new := [list(x.shape[1:]) for x in _tensors(observation)]) != sorted(shapes):
        raise ValueError(
            f"step returned an observation whose rows have the shapes {new}, and reset one with"
            f" {shapes}; let both return the same"
        )


def checked_step(result: Any, rows: tuple[int, ...]) -> tuple[Any, ...]:
    """Returns the five results of `step`, after the checks that are cheap enough for every step."""
    if not (isinstance(result, tuple) and len(result) in (4, 5)):
        raise TypeError(
            f"step returned {_summary(result)}; return (state, observation, reward, done), and a"
            " dict of extras if there are any"
        )
    for name, value in (("reward", result[2]), ("done", result[3])):
        if not (isinstance(value, Tensor) and value.shape == rows):
            raise ValueError(
                f"step returned {checks.describe(value)} as {name}; return a tensor of shape"
                f" {list(rows)}, with one value for each row"
            )
    if len(result) == 4:
        return *result, {}
    if not isinstance(extras := result[4], dict):
        raise TypeError(
            f"step returned {checks.describe(extras)} as its fifth value; return a dict of extras"
        )
    for key, value in extras.items():
        if not (isinstance(value, Tensor) and value.shape[:1] == rows):
            raise ValueError(
                f"step returned {checks.describe(value)} as the extra {key!r}; return a tensor with"
                f" the {rows[0]} rows on axis 0, or leave it out"
            )
    return result


def _summary(result: Any) -> str:
    return f"{len(result)} values" if isinstance(result, tuple) else checks.describe(result)


# The built-in swing-up, in SI units. Users' pickles name `_reset` and `_step`.
CART, POLE, HALF_LENGTH = 1.0, 0.1, 0.5  # two masses, and half of the pole's length
GRAVITY, FORCE, TRACK, DT = 9.81, 15.0, 2.4, 0.025
State = tuple[Tensor, ...]  # position, speed, angle from upright, spin, and the angle's sin and cos


def _observed(x: Tensor, speed: Tensor, angle: Tensor, spin: Tensor) -> tuple[State, Tensor]:
    sin, cos = angle.sin(), angle.cos()
    return (x, speed, angle, spin, sin, cos), torch.stack([x, speed, sin, cos, spin], 1)


def _reset(count: int) -> tuple[State, Tensor]:
    x, speed, angle, spin = 0.1 * torch.randn(4, count)
    return _observed(x, speed, angle + torch.pi, spin)


def _step(state: State, action: Tensor) -> tuple[State, Tensor, Tensor, Tensor]:
    x, speed, angle, spin, sin, cos = state
    push = (FORCE * action[:, 0].clamp(-1, 1) + POLE * HALF_LENGTH * spin**2 * sin) / (CART + POLE)
    inertia = HALF_LENGTH * (4 / 3 - POLE * cos**2 / (CART + POLE))
    angular = (GRAVITY * sin - cos * push) / inertia  # the pole's acceleration
    speed = speed + DT * (push - POLE * HALF_LENGTH * angular * cos / (CART + POLE))
    spin = spin + DT * angular
    x, angle = x + DT * speed, angle + DT * spin
    state, observation = _observed(x, speed, angle, spin)
    centred, calm = 1 - 0.5 * (x / TRACK) ** 2, 0.5 + 0.5 / (1 + spin**2 / 8)
    return state, observation, (1 + state[5]) / 2 * centred * calm, x.abs() >= TRACK


def swingup() -> Simulator:
    """Returns a simulator of a pole that hangs from a cart, to be swung up and balanced.

    An observation is the cart's position and speed, the sine and cosine of the pole's angle from
    upright, and its spin. An action is one force, clipped to [-1, 1]. A reward is at most 1, for a
    pole at rest upright over the middle. An episode ends off the track, or after 240 steps.

    Example:
        >>> simulator = zogx.control.swingup()
        >>> state, observation = simulator.reset(3)
        >>> observation.shape, simulator.max_steps
        (torch.Size([3, 5]), 240)
    """
    return Simulator(_reset, _step, actions=1, max_steps=240)
