"""One step's update. The optimizers and replay both come through here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._base import checks
from zogx._kernels import native
from zogx._kernels.noise import DISTRIBUTIONS, compute_dtype, signed
from zogx._search.directions import Directions
from zogx._update.rules import Kernel, Rule


class Group(NamedTuple):
    """The parameters of a group that are not frozen."""

    params: list[Tensor]
    leaves: list[int]
    sigma: float


def check_writable(params: list[Tensor]) -> None:
    """Runs all of the kernels' checks, over all groups together, and writes nothing."""
    try:
        native.check_writable(params)
    except Exception as error:
        checks.kernel_operands("the parameters", params)
        native.raise_refusal(error)
        raise


def _moment(state: Mapping[str, Any], name: str, param: Tensor) -> Tensor:
    if name in state:  # the model may have moved since
        return state[name].to(param.device, compute_dtype(param)).contiguous()
    with torch.inference_mode(False):
        return torch.zeros(param.shape, dtype=compute_dtype(param), device=param.device)


class Update:
    """Making one allocates the moments, and changes nothing."""

    def __init__(
        self,
        rule: Rule,
        groups: Sequence[Group],
        settings: Sequence[Sequence[float]],
        state: MutableMapping[Tensor, dict[str, Any]],
    ) -> None:
        self._state = state
        self._after: dict[Tensor, dict[str, Any]] = {}
        self._parts: list[tuple[Kernel, Group]] = []
        for group, values in zip(groups, settings):
            by_step = defaultdict(list)  # a parameter that was frozen for a while lags behind
            for param, leaf in zip(group.params, group.leaves):
                by_step[state.get(param, {}).get("step", 0) + 1].append((param, leaf))
            for step, pairs in by_step.items():
                kernel = rule.kernel(values, step)
                params, leaves = map(list, zip(*pairs))
                self._parts.append((kernel, Group(params, leaves, group.sigma)))
                for param in params:
                    before = state.get(param, {})
                    moments = {name: _moment(before, name, param) for name in kernel.moments}
                    self._after[param] = {**before, "step": step, **moments}

    def apply(
        self,
        directions: Directions,
        slopes: Tensor,
        enabled: Tensor,
        originals: Mapping[int, Tensor] | None = None,
    ) -> None:
        """`originals` holds the weights, by leaf, where the parameters still hold a member."""
        seed, distribution = signed(directions.seed), DISTRIBUTIONS[directions.distribution]
        for kernel, group in self._parts:
            moments = [self._after[p][name] for p in group.params for name in kernel.moments]
            sources = [originals[leaf] for leaf in group.leaves] if originals else []
            native.update(
                group.params, sources, moments, seed, slopes, 1 / group.sigma, enabled,
                kernel.rule, kernel.coefficients, distribution, directions.rank or 0, group.leaves,
            )  # fmt: skip
            native.mark_written(group.params + moments)
        self._state.update(self._after)
        torch.clear_autocast_cache()
