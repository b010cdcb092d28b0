"""Parameter groups: checked as they are added, and read at each step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from zogx import directions
from zogx._utils import checks, shards, tensors
from zogx.directions import Group

ParamGroups = Sequence[Mapping[str, Any]]


def _unnamed(entry: Any) -> Any:
    return entry[1] if isinstance(entry, tuple) else entry


def _is_frozen(param: Tensor) -> bool:
    return not param.requires_grad


def _distinct(params: Tensor | Iterable[Any]) -> list[Any]:
    """Drops the repeats of tied parameters. An entry may be a (name, parameter) pair."""
    if isinstance(params, (set, frozenset)):
        raise TypeError("parameters are numbered in order, and a set has none; pass a list")
    entries: dict[int, Any] = {}
    for entry in [params] if isinstance(params, Tensor) else params:
        entries.setdefault(id(_unnamed(entry)), entry)
    return list(entries.values())


def materialised(params: Any) -> Any:
    """Turns the iterators in an optimizer's first argument into lists."""
    if not isinstance(params, (Iterator, list, tuple)):
        return params
    return [checked_group(entry) if isinstance(entry, dict) else entry for entry in params]


def tensors_of(params: Tensor | Iterable[Any]) -> list[Tensor]:
    """Returns the tensors in anything that an optimizer takes as its first argument."""
    if not isinstance(params, Iterable):
        raise TypeError(f"params is {checks.describe(params)}; pass model.parameters()")
    entries = []
    for entry in _distinct(params):
        entries += _distinct(entry["params"]) if isinstance(entry, dict) else [entry]
    leaves = [_unnamed(entry) for entry in entries]
    checks.kernel_operands("params", shards.all_local(leaves), skip=lambda _: True)
    return leaves


def checked_group(group: Any) -> dict[str, Any]:
    if not isinstance(group, dict) or "params" not in group:
        raise TypeError(f"a group must be a dict with 'params', but is {checks.describe(group)}")
    entries = _distinct(group["params"])
    params = [_unnamed(entry) for entry in entries]
    checks.kernel_operands("the parameters", _parts(params), skip=_is_frozen)
    _refuse_wrappers(params)
    return {**group, "params": entries}


def _parts(params: list[Tensor]) -> list[Tensor]:
    """Returns each parameter, or a DTensor's local shard, which is frozen if the DTensor is."""
    for param in params:
        if shards.is_sharded(param) and param.requires_grad:
            shards.first_row(param)
    return [
        shards.local(p).detach().requires_grad_(p.requires_grad) if shards.is_sharded(p) else p
        for p in params
    ]


def _refuse_wrappers(params: list[Tensor]) -> None:
    for index, param in tensors.subclassed(params):
        if param.requires_grad and (tensors.is_wrapper(param) or tensors.is_quantised(param)):
            raise TypeError(
                f"tensor {index} of the parameters is a {type(param).__name__}, which zogx cannot"
                " write to. Freeze quantised weights with requires_grad_(False), and train LoRA"
                " adapters beside them."
            )


def bounds_of(param_groups: ParamGroups) -> list[Any]:
    """Returns each group's checked bounds, or None. Checking tensors on a GPU waits for it."""
    return [
        None
        if group.get("bounds") is None
        else directions.checked(group["bounds"], [p for p in group["params"] if p.requires_grad])
        for group in param_groups
    ]


def all_of(param_groups: ParamGroups) -> list[Tensor]:
    return [param for group in param_groups for param in group["params"]]


def trained_groups(param_groups: ParamGroups, sigma_of: Callable[[Any], float]) -> list[Group]:
    """Returns the groups without frozen parameters. The rest keep their numbers in the stream."""
    groups, first = [], 0
    for group in param_groups:
        params = group["params"]
        leaves = [leaf for leaf, param in enumerate(params, first) if param.requires_grad]
        groups.append(Group([params[leaf - first] for leaf in leaves], leaves, sigma_of(group)))
        first += len(params)
    trained = [param for group in groups for param in group.params]
    if not trained:
        raise ValueError(
            "all parameters are frozen; call requires_grad_() on those that should be trained (no"
            " gradient is ever stored for them)"
        )
    _refuse_wrappers(trained)
    return groups
