"""What a state dict holds beyond torch's own entries, and how it is checked when it is loaded."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._base import checks, shards
from zogx._formats import schema
from zogx._kernels.operators import zeros_for
from zogx._search.options import Options

Groups = Sequence[Mapping[str, Any]]


class Header(NamedTuple):
    optimizer: str
    seed: int
    step: int
    options: Options


class Loaded(NamedTuple):
    header: Header
    state: dict[Tensor, dict[str, Any]]
    groups: list[dict[str, Any]]  # as saved, without the header
    inner: str | None = None


def _shapes(groups: Groups) -> list[list[list[int]]]:
    return [[list(param.shape) for param in group["params"]] for group in groups]


def write_header(header: Header, groups: Groups) -> dict[str, Any]:
    is_plain = all(group.get("bounds") is None for group in groups)
    return {
        "format": 1 if is_plain and header.optimizer in schema.FIRST_OPTIMIZERS else 2,
        "optimizer": header.optimizer,
        "seed": header.seed,
        "step": header.step,
        "options": {name: getattr(header.options, name) for name in schema.OPTIONS},
        "shapes": _shapes(groups),
    }


def read_header(fields: Mapping[str, Any]) -> Header:
    schema.check_format("this state dict", fields["format"], schema.STATE_DICT_FORMAT)
    inner = [schema.INNER, schema.INNER_STATES] if fields["optimizer"] == "ZeroOrder" else []
    known = *schema.HEADER, *inner
    schema.check_fields("this state dict's 'zogx' entry", fields, known)
    schema.check_fields("this state dict's 'options' entry", fields["options"], schema.OPTIONS)
    seed = checks.integer("seed", fields["seed"], 0, 64)
    step = checks.integer("step", fields["step"])
    return Header(fields["optimizer"], seed, step, Options(**fields["options"]))


def blank_state(param: Tensor, moments: Sequence[str]) -> dict[str, Any]:
    """Of a parameter that has taken no step. Loading drops it again."""
    return {"step": 0, **{name: zeros_for(param) for name in moments}}


def read(saved: Mapping[str, Any], optimizer: str, groups: Groups) -> Loaded:
    """Checks all of a state dict, and copies its moments to their parameters' devices."""
    try:
        return _read(saved, optimizer, groups)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"this state dict is damaged ({error!r}); load another one") from error


def _find_header(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    for place in (saved, *saved.get("param_groups", ())[:1]):
        if isinstance(place.get("zogx"), Mapping):
            return place["zogx"]
    raise ValueError(
        "this is not the state dict of a zogx optimizer: it has no 'zogx' entry. Pass what"
        " optimizer.state_dict() returned, or get_optimizer_state_dict() without flattening."
    )


def _read(saved: Mapping[str, Any], optimizer: str, groups: Groups) -> Loaded:
    fields = _find_header(saved)
    header = read_header(fields)
    if header.optimizer != optimizer:
        raise ValueError(
            f"this is the state of a zogx.optim.{header.optimizer}, not of {optimizer}; load it"
            " into one of those"
        )
    _compare(fields["shapes"], _shapes(groups))
    kept = [{k: v for k, v in group.items() if k != "zogx"} for group in saved["param_groups"]]
    for saved_group, group in zip(kept, groups, strict=True):
        if saved_group.get("bounds") is None and group.get("bounds") is not None:
            saved_group["bounds"] = group["bounds"]
    if optimizer not in schema.MOMENTS:
        count = sum(bool(saved["state"].get(key)) for group in kept for key in group["params"])
        if count < fields[schema.INNER_STATES]:
            raise ValueError(
                f"this state dict has lost the {fields[schema.INNER]}'s state for"
                f" {fields[schema.INNER_STATES] - count} parameter(s). With"
                " torch.distributed.checkpoint, save and load what get_optimizer_state_dict()"
                " returns."
            )
        return Loaded(header, {}, kept, fields[schema.INNER])

    # JSON turns the numbers into strings, and torch.distributed.checkpoint does so for the steps.
    entries: dict[str, dict[str, Any]] = {}
    for key in sorted(saved["state"], key=lambda key: isinstance(key, str)):
        entries.setdefault(str(key), {}).update(saved["state"][key])
    state = {}
    for saved_group, group in zip(saved["param_groups"], groups, strict=True):
        for key, param in zip(saved_group["params"], group["params"], strict=True):
            if entry := _parameter_state(key, entries.pop(str(key), {}), param, optimizer):
                state[param] = entry
        if optimizer == "SGD" and saved_group.get("momentum"):
            stepped = [state[param] for param in group["params"] if param in state]
            if stepped and not any("momentum_buffer" in entry for entry in stepped):
                _warn_of_missing("momentum_buffer", header.step)
    schema.check_fields("this state dict's 'state' entry", entries, ())
    if header.step and not state and schema.REQUIRED_MOMENTS[optimizer]:
        _warn_of_missing("moments", header.step)
    return Loaded(header, state, kept)


def _warn_of_missing(name: str, step: int) -> None:
    """No error, since a run that had just reset or switched on its moments saves the same."""
    warnings.warn(
        f"this state dict is of step {step} and has no {name}, so they start from zero. For"
        " torch.distributed.checkpoint, import it first and make the optimizer as it was saved.",
        RuntimeWarning,
        stacklevel=2,
    )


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


def _parameter_state(
    key: object, saved: Mapping[str, Any], param: Tensor, optimizer: str
) -> dict[str, Any]:
    if not saved:
        return {}
    what, moments = f"the state of parameter {key}", schema.MOMENTS[optimizer]
    schema.check_fields(what, saved, ("step", *moments))
    if missing := [n for n in ("step", *schema.REQUIRED_MOMENTS[optimizer]) if n not in saved]:
        raise ValueError(f"{what} has no {missing[0]!r}; load a state dict that is whole")
    state: dict[str, Any] = {"step": checks.integer("a parameter's step", saved["step"])}
    present = [name for name in moments if name in saved]
    if not state["step"] and not any(shards.local(saved[name]).any() for name in present):
        return {}
    for name in present:
        if saved[name].shape != param.shape:
            raise TypeError(f"{name} of shape {list(saved[name].shape)} for {list(param.shape)}")
        with torch.inference_mode(False):
            state[name] = zeros_for(param)
            shards.local(state[name]).copy_(shards.part_of(saved[name].detach(), param))
    if "sigma" in state and not ((state["sigma"] > 0) & state["sigma"].isfinite()).all():
        raise ValueError(f"{what} has a sigma that is not finite and positive in this dtype")
    return state
