"""What a state dict holds beyond torch's own entries, and how it is checked when it is loaded."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from zogx._utils import checks, shards
from zogx.directions import Options
from zogx.kernels import zeros_for
from zogx.optim import schema

Groups = Sequence[Mapping[str, Any]]


class Fields(Protocol):
    """The names of the tensors that an algorithm keeps in a parameter's state."""

    name: str
    optional_state: Collection[str]

    def state_names(self, group: Mapping[str, Any]) -> Sequence[str]: ...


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
    marks = [[] if group.get("bounds") is None else [schema.BOUNDED] for group in groups]
    return {
        "format": schema.STATE_DICT_FORMAT,
        "optimizer": header.optimizer,
        "seed": header.seed,
        "step": header.step,
        "options": {name: getattr(header.options, name) for name in schema.OPTIONS},
        "shapes": [[*shapes, *mark] for shapes, mark in zip(_shapes(groups), marks)],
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


def completed(own: Mapping[str, Any], param: Tensor, names: Sequence[str]) -> dict[str, Any]:
    """Returns a parameter's state, with zeros for each of `names` that it lacks."""
    return {"step": 0, **own, **{name: zeros_for(param) for name in names if name not in own}}


def read(saved: Mapping[str, Any], algorithm: Fields, groups: Groups) -> Loaded:
    """Checks all of a state dict, and copies its moments to their parameters' devices."""
    try:
        return _read(saved, algorithm, groups)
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


def _read(saved: Mapping[str, Any], algorithm: Fields, groups: Groups) -> Loaded:
    fields = _find_header(saved)
    header = read_header(fields)
    if header.optimizer != algorithm.name:
        raise ValueError(
            f"this is the state of a zogx.optim.{header.optimizer}, not of {algorithm.name};"
            " load it into one of those"
        )
    _compare([[x for x in own if x != schema.BOUNDED] for own in fields["shapes"]], _shapes(groups))
    kept = [{k: v for k, v in group.items() if k != "zogx"} for group in saved["param_groups"]]
    for saved_group, group, shapes in zip(kept, groups, fields["shapes"], strict=True):
        if saved_group.get("bounds") is None and schema.BOUNDED in shapes:
            raise _lost("a group's bounds")
        if saved_group.get("bounds") is None and group.get("bounds") is not None:
            saved_group["bounds"] = group["bounds"]
    if schema.INNER in fields:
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
        names = algorithm.state_names(saved_group)
        for key, param in zip(saved_group["params"], group["params"], strict=True):
            entry = entries.pop(str(key), {})
            if entry and fields["format"] < 3 and "momentum_buffer" in names:
                entry = completed(entry, param, names)  # momentum had just been switched on
            if entry := _parameter_state(key, entry, param, names, algorithm.optional_state):
                state[param] = entry
    schema.check_fields("this state dict's 'state' entry", entries, ())
    if header.step and not state and any(map(algorithm.state_names, kept)):
        warnings.warn(  # no error, since a run that had just cleared its state saves the same
            f"this state dict is of step {header.step} and has no moments, so they start from"
            " zero. For torch.distributed.checkpoint, import it before you make the state dict.",
            RuntimeWarning,
            stacklevel=2,
        )
    return Loaded(header, state, kept)


def _lost(what: str) -> ValueError:
    return ValueError(
        f"this state dict has lost {what}; load one that is whole. torch.distributed.checkpoint"
        " loads only what the new optimizer has too, so make that as the saved one was made."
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
    key: object,
    saved: Mapping[str, Any],
    param: Tensor,
    names: Sequence[str],
    optional: Collection[str],
) -> dict[str, Any]:
    if not saved:
        return {}
    what, moments = f"the state of parameter {key}", dict.fromkeys((*names, *optional))
    schema.check_fields(what, saved, ("step", *moments))
    if missing := [name for name in ("step", *names) if name not in saved]:
        raise _lost(f"an entry: {what} has no {missing[0]!r}")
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
