"""The command's own policy: a perceptron that fits the environment's observations and actions."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from zogx._utils.torch_private import pytree
from zogx.cli.runs import UsageError
from zogx.control import Simulator
from zogx.control.command.environments import Source
from zogx.control.command.settings import Settings

Affine = tuple[Tensor, Tensor]  # x * the first + the second
_UNBOUNDED = 2**31 - 1  # a bound this large stands for none
_WIDEST_TRIED = 64


def policy_for(source: Source, settings: Settings, device: torch.device) -> nn.Module:
    """Its last layer starts at zero. As a graph, it is saved with its own code."""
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
        outputs, to_actions = (
            source.first.actions or _action_size(source.first, device.type == "cpu"),
            None,
        )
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
    """With hidden layers, each layer has a trained gain, so that one σ suits very different tasks.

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
    """With no gains and no last bias, as for Swimmer and in the runs of release 0.2."""
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        x = x @ parameter(torch.randn(inputs, outputs) / inputs**0.5)
        x = (x + parameter(torch.zeros(1, outputs))).tanh()
    return x @ parameter(torch.zeros(widths[-2:]))


def _vector(x: Any, axes: int) -> Any:
    """From rows of so many axes."""
    return x if axes == 1 else x.flatten(-axes) if axes else x.unsqueeze(-1)


def _joined(x: Any, example: Any) -> tuple[Any, int]:
    """A simulator's observation as one vector, and its length. Bytes are taken for pixels."""
    vectors, length = [], 0
    for path, leaf in pytree.tree_leaves_with_path(example):
        vector = _vector(pytree.key_get(x, path), leaf.ndim - 1)
        if not leaf.is_floating_point():
            vector = vector.float() / (255 if leaf.dtype == torch.uint8 else 1)
        vectors.append(vector)
        length += leaf[0].numel()
    return (torch.cat(vectors, -1) if len(vectors) > 1 else vectors[0]), length


def _from_bounds(observations: Any, actions: Any) -> tuple[Affine, Affine]:
    """What is not normalised, such as pixels, goes to [0, 1]. Outputs in [-1, 1] span a Box."""
    from gymnasium import spaces

    from zogx.control.spaces import Codec, is_measurement, parts

    Codec(observations, actions, flatten=True)  # which refuses what cannot be trained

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
    to_actions = (
        ((high - low) / 2).where(bounded, 1),
        ((high + low) / 2).where(bounded, nearest_zero),
    )
    return pytree.tree_map(Tensor.float, (to_inputs, to_actions))


def first_start(simulator: Simulator, rows: int, device: torch.device) -> tuple[Any, Any]:
    return simulator.start(0, torch.arange(rows), slice(0, rows), device)


def _action_size(simulator: Simulator, trains_on_cpu: bool) -> int:
    """The widest action that `step` takes, or else the width past which nothing changes.

    It tries on the CPU, since on a GPU an index out of range would end the process.
    """
    generator, rows = torch.Generator().manual_seed(0), _WIDEST_TRIED + 3
    actions = (
        torch.randn(rows, _WIDEST_TRIED, generator=generator) * torch.logspace(-1, 1, rows)[:, None]
    )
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
    """All that the last one returns, or None if the action has changed a shape."""
    state, observation = first_start(simulator, len(action), torch.device("cpu"))
    shapes = [x.shape for x in pytree.tree_leaves((state, observation)) if x is not None]
    torch.manual_seed(0)
    for _ in range(min(simulator.max_steps or 4, 4)):
        result = simulator.step(state, action.clone())
        found = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]
        if [x.shape for x in found] != [*shapes, *[(len(action),)] * 2]:
            return None
        state = result[0]
    return torch.cat([x.double().flatten() for x in found]).nan_to_num()
