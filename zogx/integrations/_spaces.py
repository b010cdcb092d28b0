"""Between Gymnasium's spaces and a policy's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np


def observation_shape(space: Any) -> tuple[int, ...]:
    if isinstance(space, gym.spaces.Box):
        return space.shape
    if not space.is_np_flattenable:
        raise ValueError(
            f"the observation space {space} has no fixed size; wrap the environment so that its"
            " observations are a Box"
        )
    return (gym.spaces.flatdim(space),)


def encoder(space: Any) -> Callable[[Any], Any]:
    """A Box keeps its shape. Anything else becomes a vector, with choices one-hot."""
    if isinstance(space, gym.spaces.Box):
        return lambda observation: observation
    return lambda observation: gym.spaces.flatten(space, observation)


def output_size(space: Any) -> int:
    kinds = gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary
    if not isinstance(space, kinds):
        raise ValueError(
            f"the action space {space} is not a Box, Discrete, MultiDiscrete or MultiBinary; wrap"
            " the environment so that it is"
        )
    return gym.spaces.flatdim(space)


def actions(outputs: np.ndarray, space: Any) -> np.ndarray:
    """From one row of outputs for each environment. Integers are the actions themselves."""
    count, is_chosen = len(outputs), outputs.dtype.kind != "f"
    size = math.prod(space.shape) if is_chosen else gym.spaces.flatdim(space)
    if outputs.size != count * size:
        raise ValueError(
            f"the policy returned shape {list(outputs.shape)} for {count} observations; the action"
            f" space {space} needs {size} number(s) for each"
        )
    if isinstance(space, gym.spaces.Box):
        return outputs.reshape(count, *space.shape).clip(space.low, space.high).astype(space.dtype)
    if is_chosen:
        return outputs.reshape(count, *space.shape).astype(space.dtype)
    if isinstance(space, gym.spaces.MultiBinary):
        return (outputs.reshape(count, *space.shape) > 0).astype(space.dtype)
    if isinstance(space, gym.spaces.Discrete):
        return outputs.reshape(count, size).argmax(1) + space.start
    parts = np.split(outputs.reshape(count, size), space.nvec.ravel().cumsum()[:-1], axis=1)
    return (
        np.stack([part.argmax(1) for part in parts], 1).reshape(count, *space.shape) + space.start
    )
