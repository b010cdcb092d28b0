"""Converts between Gymnasium's spaces and a policy's tensors.

An exported policy encodes as training did because its pickle holds this file. So it imports nothing
of zogx's.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

SOURCE: str = globals().get("SOURCE") or Path(__file__).read_text("utf-8")
_CHOICES = spaces.Discrete, spaces.MultiDiscrete
_ARRAYS = spaces.Box, spaces.MultiBinary, *_CHOICES


def each(function: Callable[..., Any], space: Any, *values: Any) -> Any:
    """Applies function(space, *values) to the parts of Dict and Tuple spaces, in their order."""
    if type(space) in _ARRAYS:  # at once, since the next two checks take microseconds
        return function(space, *values)
    if isinstance(space, spaces.Dict):
        return {k: each(function, part, *(v[k] for v in values)) for k, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(each(function, part, *(v[i] for v in values)) for i, part in enumerate(space))
    return function(space, *values)


def parts(space: Any, *values: Any) -> list[Any]:
    """Returns each part of the space, in a tuple with its values."""
    listed: list[Any] = []
    each(lambda *part: listed.append(part), space, *values)
    return listed


def as_tensor(array: Any) -> Tensor:
    """Converts an array to a tensor, in the same memory where it can, on the host or a device."""
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array if array.flags.carray else array.copy())
    if isinstance(array, Tensor):
        return array
    return torch.from_dlpack(array) if hasattr(array, "__dlpack__") else as_tensor(np.array(array))


def as_array(tensor: Tensor, like: Any) -> Any:
    """Converts a tensor to an array of the library and the device of `like`."""
    if isinstance(like, Tensor):
        return tensor.to(like.device)
    if isinstance(like, np.ndarray) or not hasattr(like, "__dlpack__"):
        return tensor.numpy(force=True)
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules[type(like).__module__.split(".")[0]]
    return library.from_dlpack(tensor.to(as_tensor(like).device).contiguous())


def _is_real(space: Any) -> bool:
    return space.dtype.kind == "f"


def is_measurement(space: Any) -> bool:
    """Returns whether a space is normalised: it holds real numbers, and is no image."""
    return isinstance(space, spaces.Box) and _is_real(space) and len(space.shape) < 3


class Codec:
    """Converts between a Gymnasium space and tensors, for a batch or a single environment.

    If the action space is None, the action is the policy's output as it is.
    """

    def __init__(self, observations: Any, actions: Any, flatten: bool) -> None:
        for (part,) in parts(observations):
            if not (isinstance(part, _ARRAYS) or part.is_np_flattenable):
                raise ValueError(
                    f"the observation space {part} has no fixed size; wrap the environment so that"
                    " its observations are a Box"
                )
        action_parts = [] if actions is None else parts(actions)
        for (part,) in action_parts:
            if not isinstance(part, _ARRAYS):
                raise ValueError(
                    f"the action space {part} is not a Box, Discrete, MultiDiscrete or MultiBinary;"
                    " wrap the environment so that it is"
                )
        self.observations, self.actions, self.flatten = observations, actions, flatten
        self._is_one_box = isinstance(observations, spaces.Box)
        self._is_one_action = isinstance(actions, _ARRAYS)
        self._scores = [spaces.flatdim(part) for (part,) in action_parts]
        self._elements = [math.prod(part.shape) for (part,) in action_parts]
        self._constants: dict[tuple[int, torch.device], list[Tensor]] = {}

    def stacked(self, rows: list[Any]) -> Any:
        """Stacks single environments' observations, as a vector environment would give them."""
        if self._is_one_box:
            return np.array(rows)

        def stack(space: Any, *values: Any) -> Any:
            if isinstance(values[0], Tensor):
                return torch.stack(values)
            return np.array(values) if isinstance(space, _ARRAYS) else values

        return each(stack, self.observations, *rows)

    def tensors(self, batch: Any) -> Any:
        """Converts observations: a Box keeps its shape, the rest is flat, and choices one-hot."""
        if not self.flatten:
            return each(self._kept, self.observations, batch)
        if self._is_one_box:
            return _floating(as_tensor(batch))
        return torch.cat([self._flat(*part) for part in parts(self.observations, batch)], 1)

    def measurements(self) -> Tensor:
        """Returns a mask of the elements of a flattened observation that are normalised."""
        leaves = [part for (part,) in parts(self.observations)]
        mask = np.concatenate([np.full(spaces.flatdim(p), is_measurement(p)) for p in leaves])
        return torch.from_numpy(mask.reshape(leaves[0].shape if self._is_one_box else -1))

    def _kept(self, space: Any, batch: Any) -> Tensor:
        if not isinstance(space, _ARRAYS):
            return as_tensor(np.array([spaces.flatten(space, row) for row in batch]))
        tensor = as_tensor(batch)
        if isinstance(space, _CHOICES):
            return tensor.long()
        return _floating(tensor) if _is_real(space) else tensor.to(_dtype(space))

    def _flat(self, space: Any, batch: Any) -> Tensor:
        rows = self._kept(space, batch)
        rows = rows.reshape(rows.shape[0], -1)
        if isinstance(space, _CHOICES):
            owners, values = self._constant(space, rows.device)
            rows = rows[:, owners] == values
        return _floating(rows)

    def _constant(self, space: Any, device: torch.device) -> list[Tensor]:
        """Returns a Box's bounds, or the element and the value that each score stands for."""
        if (tensors := self._constants.get((id(space), device))) is None:
            if isinstance(space, spaces.Box):
                arrays = [x.astype(np.result_type(x, np.float16)) for x in (space.low, space.high)]
            else:
                counts, starts = _counts(space), np.ravel(space.start).astype(np.int64)
                values = [start + np.arange(count) for start, count in zip(starts, counts)]
                arrays = [np.arange(len(counts)).repeat(counts), np.concatenate(values)]
            tensors = self._constants[id(space), device] = [as_tensor(x).to(device) for x in arrays]
        return tensors

    def to_actions(self, outputs: Any, count: int) -> Any:
        """Converts each environment's row of outputs to actions. Integers stay as they are."""
        if not isinstance(outputs, Tensor):
            raise TypeError(
                f"the policy returned a {type(outputs).__name__}; return a tensor of actions, or"
                " the pair of that and a recurrent state"
            )
        if self.actions is None:
            return outputs
        sizes = self._scores if outputs.is_floating_point() else self._elements
        if outputs.shape == (count, sizes[0]) and self._is_one_action:
            return self._action(self.actions, outputs)
        if outputs.numel() != count * sum(sizes):
            raise ValueError(
                f"the policy returned shape {list(outputs.shape)} for {count} observations; the"
                f" action space {self.actions} needs {sum(sizes)} number(s) for each"
            )
        pieces = iter(outputs.reshape(count, -1).split(sizes, 1))
        return each(lambda space: self._action(space, next(pieces)), self.actions)

    def _action(self, space: Any, outputs: Tensor) -> Tensor:
        if isinstance(space, spaces.Box):
            low, high = self._constant(space, outputs.device)
            outputs = outputs.view(-1, *space.shape) if len(space.shape) != 1 else outputs
            outputs = outputs if _is_real(space) else outputs.double().round()
            return outputs.clamp(low, high).to(_dtype(space))
        if not outputs.is_floating_point():
            chosen = outputs
        elif isinstance(space, spaces.MultiBinary):
            chosen = outputs > 0
        elif isinstance(space, spaces.Discrete):
            if type(outputs) is Tensor and outputs.is_cpu and outputs.dtype == torch.float32:
                chosen = outputs.numpy().argmax(1)  # in a third of torch's time
                chosen = chosen + space.start if space.start else chosen
                return torch.from_numpy(chosen.astype(space.dtype, copy=False))
            return (outputs.argmax(1) + int(space.start)).to(_dtype(space))
        else:
            counts, (_, values) = _counts(space), self._constant(space, outputs.device)
            runs = zip(outputs.split(counts, 1), itertools.accumulate(counts, initial=0))
            chosen = values[torch.stack([run.argmax(1) + first for run, first in runs], 1)]
        return chosen.reshape(-1, *space.shape).to(_dtype(space))

    def _first_part(self, observation: Any) -> tuple[Any, bool]:
        """Returns the observation's first array, and whether it is a batch."""
        space, array = parts(self.observations, observation)[0]
        return array, isinstance(space, _ARRAYS) and np.ndim(array) > len(space.shape or ())

    def batch(self, observation: Any) -> Any:
        """Returns one observation, or a batch of them, as tensors in the space's structure."""
        batch = observation if self._first_part(observation)[1] else self.stacked([observation])

        def tensor(space: Any, values: Any) -> Tensor:
            if not isinstance(space, _ARRAYS):
                raise ValueError(f"the observation space {space} is no array; flatten it first")
            return as_tensor(values).to(_dtype(space))

        return each(tensor, self.observations, batch)

    def encode(self, observation: Any) -> Any:
        is_batch = self._first_part(observation)[1]
        return self.tensors(observation if is_batch else self.stacked([observation]))

    def decode(self, outputs: Tensor, observation: Any) -> Any:
        like, is_batch = self._first_part(observation)
        actions = self.to_actions(outputs, len(like) if is_batch else 1)
        rows = slice(None) if is_batch else 0
        return each(lambda _, action: as_array(action, like)[rows], self.actions, actions)

    def __reduce__(self) -> tuple[Any, ...]:
        made = "exec(SOURCE, globals()) or Codec(*arguments)"
        arguments = self.observations, self.actions, self.flatten
        return eval, (made, {"SOURCE": SOURCE, "__name__": "spaces", "arguments": arguments})


def _counts(space: Any) -> list[int]:
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()


def _dtype(space: Any) -> torch.dtype:
    return getattr(torch, space.dtype.type.__name__)  # a dtype takes microseconds to give its name


def _floating(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.float()
