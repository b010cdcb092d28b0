"""Parameter groups: checked as they are added, and read at each step."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._base import checks
from zogx._search.options import Options
from zogx._update.fused import Group, check_writable
from zogx._update.rules import Rule

_NOT_PER_GROUP = {field.name for field in dataclasses.fields(Options)}
_NOT_PER_GROUP |= {"seed", "memory", "process_group", "parallel", "log"}


def _unnamed(entry: Any) -> Any:
    return entry[1] if isinstance(entry, tuple) else entry


def _is_frozen(param: Tensor) -> bool:
    return not param.requires_grad


def _distinct(params: Tensor | Iterable[Any]) -> list[Any]:
    """Tied parameters once. An entry may be a (name, parameter) pair."""
    if isinstance(params, (set, frozenset)):
        raise TypeError("parameters are numbered in order, and a set has none; pass a list")
    entries: dict[int, Any] = {}
    for entry in [params] if isinstance(params, Tensor) else params:
        entries.setdefault(id(_unnamed(entry)), entry)
    return list(entries.values())


def tensors_of(params: Tensor | Iterable[Any]) -> list[Tensor]:
    """The leaves of anything that an optimizer takes as its first argument."""
    if not isinstance(params, Iterable):
        raise TypeError(f"params is {checks.describe(params)}; pass model.parameters()")
    entries = []
    for entry in _distinct(params):
        entries += _distinct(entry["params"]) if isinstance(entry, dict) else [entry]
    tensors = [_unnamed(entry) for entry in entries]
    checks.kernel_operands("params", tensors, skip=lambda _: True)
    return tensors


def checked_group(group: Any, defaults: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    if not isinstance(group, dict) or "params" not in group:
        raise TypeError(f"a group must be a dict with 'params', but is {checks.describe(group)}")
    if shared := sorted(_NOT_PER_GROUP & set(group)):
        raise ValueError(f"{shared[0]} holds for all groups; pass it to the optimizer itself")
    rule.settings({**defaults, **group})
    entries = _distinct(group["params"])
    params = [_unnamed(entry) for entry in entries]
    checks.kernel_operands("the parameters", params, skip=_is_frozen)
    return {**group, "params": entries}


def all_of(param_groups: Sequence[Mapping[str, Any]]) -> list[Tensor]:
    return [param for group in param_groups for param in group["params"]]


def live_groups(param_groups: Sequence[Mapping[str, Any]], rule: Rule) -> list[Group]:
    groups, first = [], 0
    for group in param_groups:
        params = group["params"]
        leaves = [leaf for leaf, param in enumerate(params, first) if param.requires_grad]
        sigma = rule.settings(group)[1]
        groups.append(Group([params[leaf - first] for leaf in leaves], leaves, sigma))
        first += len(params)
    live = [param for group in groups for param in group.params]
    if not live:
        raise ValueError(
            "all parameters are frozen; call requires_grad_() on those that should be trained (no"
            " gradient is ever stored for them)"
        )
    check_writable(live)
    return groups


def weight_limit(rule: Rule, groups: Sequence[Group], options: Options) -> float:
    """Slopes below this give an estimate whose every element the rule can work with."""
    wide = all(param.dtype == torch.float64 for group in groups for param in group.params)
    largest_gradient = {1: (1e38, 1e307), 2: (1e19, 1e153)}[rule.power][wide]
    largest_draw = 49 * options.low_rank if options.low_rank else 7
    sigma = min(group.sigma for group in groups if group.params)
    return largest_gradient / (largest_draw * options.num_samples) * sigma
