"""A matrix of weights as a population, so that its rows are played as members are."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zogx import kernels
from zogx._utils import checks
from zogx.directions import METHODS, Directions, Group
from zogx.population import Population
from zogx.population.evaluator import CopyingEvaluator, Draw


@dataclasses.dataclass
class _Rows(Directions):
    """Copies each member's values from its row of a matrix, in place of drawing them."""

    columns: list[Tensor]  # the matrix's part for each leaf, as [member, *the parameter's shape]

    def _write(self, out: Sequence[Tensor], group: Group, start: int, rows: int) -> None:
        with torch.no_grad():
            for target, leaf in zip(out, group.leaves):
                part = self.columns[leaf]
                target.copy_(part[start : start + rows] if rows else part[start])


class CandidatesEvaluator(CopyingEvaluator):
    """Keeps what `members()` has found out about the policy, from one matrix to the next."""

    is_hidden_from_snapshots = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class Candidates(Population):
    """Members with given values of all parameters, frozen or not. `stacks` has them for each."""

    def __init__(
        self, params: list[Tensor], stacks: list[Tensor], seed: int, evaluator: CandidatesEvaluator
    ) -> None:
        self.params, self.local = params, range(count := len(stacks[0]))
        self.seed, torch_seed = kernels.step_seeds(seed, 0, 0)  # near seeds would share starts
        rows = _Rows(METHODS["naive"], self.seed, "normal", stacks)
        groups = [Group(params, list(range(len(params))), 1.0)]
        self._draw = evaluator.draw = Draw(params, groups, rows, count, self.local, torch_seed)
        self._evaluator, self._on_error = evaluator, lambda _: None

    def at_random(self) -> Candidates:
        """Returns others for checking the policy, since the user's zeros could hide a fault."""
        return Candidates(self.params, random_stacks(self.params, 2), 0, CandidatesEvaluator())


def random_stacks(params: Sequence[Tensor], count: int) -> list[Tensor]:
    """Returns `count` values near each parameter's. They keep its signs, as it may be a scale."""
    generator, stacks = torch.Generator().manual_seed(0), []
    for param in map(Tensor.detach, params):
        noise = torch.randn(count, *param.shape, generator=generator, device="cpu").to(param)
        near = (param * (0.3 * noise).exp()).where(param != 0, 0.1 * noise)
        stacks.append(near if param.is_floating_point() else param.expand_as(noise).clone())
    return stacks


def stacks_of(weights: Any, params: list[Tensor]) -> list[Tensor]:
    """Splits a tensor, an array or a list of rows into the candidates' values of each parameter."""
    width = sum(sizes := [param.numel() for param in params])
    rows = weights if isinstance(weights, (list, tuple)) else ()
    for number, row in enumerate(rows):
        if hasattr(row, "__len__") and len(row) != width:
            raise ValueError(
                f"row {number} of weights has {len(row)} numbers, but the policy has {width}"
                " parameter elements; give each row that many, in get_flat_params' order"
            )
    if isinstance(weights, Tensor):
        matrix = weights.detach()
    elif rows and all(isinstance(row, Tensor) for row in rows):
        matrix = torch.stack(rows).detach()
    elif rows or hasattr(weights, "__array__"):
        import numpy

        matrix = torch.from_numpy(numpy.require(weights, requirements=["C", "W"]))
    else:
        raise TypeError(
            f"population is {checks.describe(weights)}; pass optimizer.ask(), or a matrix with a"
            " row of weights for each candidate"
        )
    if matrix.shape[1:] != (width,) or not width:
        raise ValueError(
            f"weights has shape {list(matrix.shape)}, but the policy has {width} parameter"
            f" elements; pass a matrix of shape [candidates, {width}], in get_flat_params' order"
        )
    for param in params:
        if not torch.can_cast(matrix.dtype, param.dtype):
            raise TypeError(
                f"weights is {matrix.dtype}, which a {param.dtype} parameter cannot hold"
            )
    return [x.reshape(len(x), *param.shape) for x, param in zip(matrix.split(sizes, 1), params)]


def like_weights(returns: Tensor, weights: Any) -> Any:
    """Returns a tensor on the weights' device if they are torch's, and else a NumPy array."""
    first = weights[0] if isinstance(weights, (list, tuple)) else weights
    return returns.to(first.device) if isinstance(first, Tensor) else returns.numpy(force=True)


def varied(population: Population | None) -> list[Tensor]:
    """Returns the parameters whose values differ between the members."""
    if population is None:
        return []
    return [p for p in population.params if p.requires_grad or isinstance(population, Candidates)]


def weights_of(
    population: Population | None, first: int, params: Sequence[Tensor], members: range
) -> list[Tensor]:
    """Returns each parameter's stack for some members after `first`, or itself if all share it."""
    if population is None:
        return list(params)
    drawn = population.stack(first + members.start, first + members.stop)
    stacks, differing = dict(zip(population.params, drawn)), set(varied(population))
    return [stacks[param] if param in differing else param for param in params]
