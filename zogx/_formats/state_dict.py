"""What a state dict holds beyond torch's own entries. This is a stored format."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._base import checks
from zogx._kernels.noise import compute_dtype
from zogx._search.options import Options
from zogx._update.rules import Rule

FORMAT = 1


class Loaded(NamedTuple):
    seed: int
    step: int
    options: Options
    state: dict[Tensor, dict[str, Any]]


def _shapes(groups: Sequence[Mapping[str, Any]]) -> list[list[list[int]]]:
    return [[list(param.shape) for param in group["params"]] for group in groups]


def header(
    rule: Rule, seed: int, step: int, options: Options, groups: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "optimizer": rule.name,
        "seed": seed,
        "step": step,
        "options": dataclasses.asdict(options),
        "shapes": _shapes(groups),
    }


def read(saved: Any, rule: Rule, groups: Sequence[Mapping[str, Any]]) -> Loaded:
    """Checks all of a state dict, and copies its moments to their parameters' devices."""
    if not isinstance(saved, Mapping) or not isinstance(saved.get("zogx"), Mapping):
        raise ValueError(
            "this is not the state dict of a zogx optimizer: it has no 'zogx' entry. Pass what"
            " optimizer.state_dict() returned."
        )
    try:
        return _read(saved, saved["zogx"], rule, groups)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"this state dict is damaged ({error!r}); load another one") from error


def _read(
    saved: Mapping[str, Any],
    head: Mapping[str, Any],
    rule: Rule,
    groups: Sequence[Mapping[str, Any]],
) -> Loaded:
    if head["format"] != FORMAT:
        raise ValueError(
            f"this state dict has format {head['format']!r}, and this zogx reads up to {FORMAT};"
            " a newer release wrote it, so upgrade zogx"
        )
    if head["optimizer"] != rule.name:
        raise ValueError(
            f"this is the state of a zogx.optim.{head['optimizer']}, not of {rule.name}; load it"
            " into one of those"
        )
    _compare(head["shapes"], _shapes(groups))
    state = {}
    for saved_group, group in zip(saved["param_groups"], groups, strict=True):
        rule.settings(saved_group)
        for key, param in zip(saved_group["params"], group["params"]):
            if key in saved["state"]:
                state[param] = _parameter_state(saved["state"][key], param, rule)
    seed, step = checks.integer("seed", head["seed"], 0, 64), checks.integer("step", head["step"])
    return Loaded(seed, step, Options(**head["options"]), state)


def _compare(saved: list[list[Any]], own: list[list[Any]]) -> None:
    remedy = "it belongs to another model, or to other parameter groups"
    if (counts := list(map(len, saved))) != list(map(len, own)):
        raise ValueError(
            f"the state dict's groups have {counts} parameters, and this optimizer's have"
            f" {list(map(len, own))}; {remedy}"
        )
    pairs = (pair for groups in zip(saved, own) for pair in zip(*groups))
    for leaf, (theirs, ours) in enumerate(pairs):
        if list(theirs) != ours:
            raise ValueError(
                f"parameter {leaf} has shape {theirs} in the state dict and {ours} here; {remedy}"
            )


def _parameter_state(saved: Mapping[str, Any], param: Tensor, rule: Rule) -> dict[str, Any]:
    if not saved:
        return {}
    state: dict[str, Any] = {"step": checks.integer("a parameter's step", saved["step"])}
    for name in (name for name in rule.moments if name in saved):
        if saved[name].shape != param.shape:
            raise TypeError(f"{name} of shape {list(saved[name].shape)} for {list(param.shape)}")
        with torch.inference_mode(False):
            moment = torch.empty(param.shape, dtype=compute_dtype(param), device=param.device)
            state[name] = moment.copy_(saved[name].detach())
    return state
