"""Episodes of one policy in many environments, with one row of a batch for each."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from zogx.integrations import _spaces

_LEAST_VARIANCE = 1e-4


class Outcome(NamedTuple):
    total: float  # of the rewards
    sums: np.ndarray  # of the observations' powers 0, 1 and 2


class Actor(nn.Module):
    """A policy that may be recurrent. As a module, it takes two steps, which `verify` checks."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy, self.is_recurrent = policy, False
        arguments = list(inspect.signature(policy.forward).parameters.values())[1:2]
        needs_state = any(
            a.default is a.empty and a.kind == a.POSITIONAL_OR_KEYWORD for a in arguments
        )
        self._first_state = (None,) if needs_state else ()

    def begin(self) -> None:
        self._state: tuple[Any, ...] = self._first_state
        if callable(reset := getattr(self.policy, "reset", None)):
            reset()

    def act(self, observations: Tensor) -> Tensor:
        output = self.policy(observations, *self._state)
        if isinstance(output, tuple) and len(output) == 2:
            output, self._state, self.is_recurrent = output[0], output[1:], True
        if not isinstance(output, Tensor):
            raise TypeError(
                f"the policy returned a {type(output).__name__}; return a tensor of actions, or the"
                " pair of that and a recurrent state"
            )
        return output

    def forward(self, observations: Tensor) -> Tensor:
        self.begin()
        self.act(observations)
        return self.act(observations.flip(-1))

    def exported(self, shift: Tensor, scale: Tensor) -> nn.Module:
        """A GraphModule is pickled as its own code, and so needs none of zogx's classes."""
        graph = fx.Graph()
        centred = graph.call_function(torch.sub, (graph.placeholder("x"), graph.get_attr("shift")))
        inputs = [graph.call_function(torch.mul, (centred, graph.get_attr("scale")))]
        if self.is_recurrent or self._first_state:
            with graph.inserting_after(next(iter(graph.nodes))):
                inputs.append(graph.placeholder("state", default_value=None))
        graph.output(graph.call_module("policy", tuple(inputs)))
        parts = {"policy": copy.deepcopy(self.policy), "shift": shift, "scale": scale}
        return fx.GraphModule(parts, graph, "Policy").eval()


def shift_and_scale(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What standardises observations with these sums."""
    if not sums[0].any():
        return sums[0], sums[0] + 1
    mean, square = sums[1:] / sums[0]
    return mean, 1 / np.sqrt(np.maximum(square - mean**2, _LEAST_VARIANCE))


def play(
    actor: Actor, envs: Sequence[Any], seeds: Sequence[int], sums: np.ndarray, like: Tensor
) -> list[Outcome]:
    """One episode in each environment. One that has ended keeps its row, and is not stepped."""
    encode, action_space = _spaces.encoder(envs[0].observation_space), envs[0].action_space
    shift, scale = shift_and_scale(sums)
    rows = np.stack([encode(env.reset(seed=seed)[0]) for env, seed in zip(envs, seeds)]).astype(
        float
    )
    first, second = np.zeros_like(rows), np.zeros_like(rows)
    totals, lengths, alive = [0.0] * len(envs), [0] * len(envs), list(range(len(envs)))
    actor.begin()
    while alive:
        outputs = actor.act(torch.from_numpy((rows - shift) * scale).to(like))
        outputs = outputs.float() if outputs.dtype == torch.bfloat16 else outputs
        actions = _spaces.actions(outputs.numpy(force=True), action_space)
        first += rows
        second += rows * rows
        going_on = []
        for i in alive:
            observation, reward, terminated, truncated, _ = envs[i].step(actions[i])
            totals[i] += float(reward)
            lengths[i] += 1
            if terminated or truncated:
                rows[i] = 0  # which adds nothing to the sums
            else:
                rows[i] = encode(observation)
                going_on.append(i)
        alive = going_on
    return [
        Outcome(total, np.stack([np.full_like(a, length), a, b]))
        for total, length, a, b in zip(totals, lengths, first, second)
    ]
