"""What state dicts and pickles hold beyond torch's entries, and how they are checked on loading.

Only the newest format is written. Readers take every number up to their own, and refuse the fields
that they do not know.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._utils import checks, shards
from zogx.directions import Options
from zogx.kernels import compute_dtype, zeros_for
from zogx.optim.inputs import ParamGroups, Settings

# Format 2 adds a group's bounds. In format 3, a dropped entry is detected: a state has all of its
# moments, and a group's "shapes" ends with _BOUNDED if the group has bounds.
_FORMAT = 3
_BOUNDED = "bounded"

# The fields of a state dict's "zogx" entry, and of the "options" in it.
_HEADER = "format", "optimizer", "seed", "step", "options", "shapes"
_OPTIONS = (
    *("num_samples", "method", "distribution", "maximize"),
    *("nonfinite", "top", "shaping", "low_rank"),
)

# ZeroOrder's state is that of the torch optimizer inside it, which this entry of the header names.
INNER = "inner"
INNER_STATES = "inner_states"  # how many parameters have state there, to detect dropped ones

# What zogx adds to torch's own entries of a pickled optimizer: now, and in release 0.1.
PICKLED = {"zogx", "memory", "parallel"}
PICKLED |= {"_options", "_seed", "_step", "_parallel", "_ranks", "_journal", "_logs"}
PICKLED |= {"_resolution", "_agreed", "_keeper", "_scratch"}


class Header(NamedTuple):
    """Identifies a run and its step. The names are those that state dicts and logs store."""

    optimizer: str
    seed: int
    step: int
    options: Options


class Loaded(NamedTuple):
    """A state dict that has been checked."""

    saved: Mapping[str, Any]
    header: Header
    groups: list[dict[str, Any]]  # as saved, without the header
    state: dict[Tensor, dict[str, Any]]
    inner: str | None = None


class UnknownError(ValueError):
    """A file holds a format or a field that this release does not know."""


def check_format(what: object, number: Any, newest: int) -> None:
    if type(number) is not int or number < 1:
        raise ValueError(f"{what} is damaged: its format is {number!r}; restore it from a copy")
    if number > newest:
        raise UnknownError(
            f"{what} has format {number}, and this zogx reads up to {newest}; a newer release wrote"
            " it, so upgrade zogx"
        )


def check_fields(what: object, fields: Mapping[Any, Any], known: Collection[Any]) -> None:
    if unknown := [name for name in fields if name not in known]:
        raise UnknownError(
            f"{what} has the entry {unknown[0]!r}, which this zogx does not know and would lose. If"
            " a newer release wrote it, upgrade zogx; if it is your own, keep it elsewhere."
        )


def write_header(header: Header, groups: ParamGroups) -> dict[str, Any]:
    marks = [[] if group.get("bounds") is None else [_BOUNDED] for group in groups]
    return {
        "format": _FORMAT,
        **header._asdict(),
        "options": {name: getattr(header.options, name) for name in _OPTIONS},
        "shapes": [[*shapes, *mark] for shapes, mark in zip(_shapes(groups), marks)],
    }


def _read_header(fields: Mapping[str, Any]) -> Header:
    check_format("this state dict", fields["format"], _FORMAT)
    inner = [INNER, INNER_STATES] if fields["optimizer"] == "ZeroOrder" else []
    check_fields("this state dict's 'zogx' entry", fields, [*_HEADER, *inner])
    check_fields("this state dict's 'options' entry", fields["options"], _OPTIONS)
    seed = checks.integer("seed", fields["seed"], 0, 64)
    step = checks.integer("step", fields["step"])
    return Header(fields["optimizer"], seed, step, Options(**fields["options"]))


def read_pickled(fields: dict[str, Any], optimizer: str) -> tuple[Header, str, str]:
    """Returns the header, `memory` and `parallel` from a pickle of any release."""
    if "zogx" in fields:
        return _read_header(fields["zogx"]), fields["memory"], fields["parallel"]
    header = {"format": 1, "optimizer": optimizer, "options": vars(fields["_options"])}
    header |= {"seed": fields["_seed"], "step": fields["_step"]}
    memory = "inference" if fields["_keeper"] is None else "copy"
    return _read_header(header), memory, fields["_parallel"]


def completed(state: Mapping[str, Any], param: Tensor, names: Sequence[str]) -> dict[str, Any]:
    """Returns a parameter's state, with zeros for each of `names` that it lacks."""
    zeros = {name: zeros_for(param) for name in names if name not in state}
    return {"step": 0, **state, **zeros}


def read(
    saved: Mapping[str, Any],
    optimizer: str,
    groups: ParamGroups,
    state_names: Callable[[Settings], Sequence[str]],
    optional_state: Collection[str],
) -> Loaded:
    """Checks all of a state dict, and copies its moments to their parameters' devices."""
    try:
        fields = _find_header(saved)
        header = _read_header(fields)
        if header.optimizer != optimizer:
            raise ValueError(
                f"this is the state of a zogx.optim.{header.optimizer}, not of {optimizer}; load it"
                " into one of those"
            )
        saved_groups = _read_groups(saved, fields["shapes"], groups)
        if INNER in fields:
            _check_inner_state(saved, fields)
            return Loaded(saved, header, saved_groups, {}, fields[INNER])

        # JSON turns the keys into strings, and torch.distributed.checkpoint does so for the steps.
        entries: dict[str, dict[str, Any]] = {}
        for key in sorted(saved["state"], key=lambda key: isinstance(key, str)):
            entries.setdefault(str(key), {}).update(saved["state"][key])
        state = {}
        for saved_group, group in zip(saved_groups, groups):
            names = state_names(saved_group)
            for key, param in zip(saved_group["params"], group["params"], strict=True):
                entry = entries.pop(str(key), {})
                if entry and fields["format"] < 3 and "momentum_buffer" in names:
                    entry = completed(entry, param, names)  # momentum had just been switched on
                if entry and (entry := _parameter_state(key, entry, param, names, optional_state)):
                    state[param] = entry
        check_fields("this state dict's 'state' entry", entries, ())
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"this state dict is damaged ({error!r}); load another one") from error
    if header.step and not state and any(map(state_names, saved_groups)):
        warnings.warn(  # no error, since a run that had just cleared its state saves the same
            f"this state dict is of step {header.step} and has no moments, so they start from"
            " zero. For torch.distributed.checkpoint, import it before you make the state dict.",
            RuntimeWarning,
            stacklevel=2,
        )
    return Loaded(saved, header, saved_groups, state)


def _find_header(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    for place in (saved, *saved.get("param_groups", ())[:1]):
        if isinstance(place.get("zogx"), Mapping):
            return place["zogx"]
    raise ValueError(
        "this is not the state dict of a zogx optimizer: it has no 'zogx' entry. Pass what"
        " optimizer.state_dict() returned, or get_optimizer_state_dict() without flattening."
    )


def _shapes(groups: ParamGroups) -> list[list[list[int]]]:
    return [[list(param.shape) for param in group["params"]] for group in groups]


def _read_groups(saved: Mapping[str, Any], shapes: Any, groups: ParamGroups) -> list[Any]:
    """Returns the saved groups, if they fit the optimizer's. One without bounds gets those."""
    saved_shapes = [[list(shape) for shape in group if shape != _BOUNDED] for group in shapes]
    current_shapes = _shapes(groups)
    remedy = "it belongs to another model, or to other parameter groups"
    if (counts := list(map(len, saved_shapes))) != list(map(len, current_shapes)):
        raise ValueError(
            f"the state dict's groups have {counts} parameters, and this optimizer's have"
            f" {list(map(len, current_shapes))}; {remedy}"
        )
    pairs = (pair for both in zip(saved_shapes, current_shapes) for pair in zip(*both))
    for leaf, (there, here) in enumerate(pairs):
        if there != here:
            raise ValueError(
                f"parameter {leaf} has shape {there} in the state dict and {here} here; {remedy}"
            )
    kept = [{k: v for k, v in group.items() if k != "zogx"} for group in saved["param_groups"]]
    for saved_group, group, marks in zip(kept, groups, shapes, strict=True):
        if saved_group.get("bounds") is None and _BOUNDED in marks:
            raise _lost("a group's bounds")
        if saved_group.get("bounds") is None and group.get("bounds") is not None:
            saved_group["bounds"] = group["bounds"]
    return kept


def _check_inner_state(saved: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    missing = fields[INNER_STATES] - sum(bool(saved["state"].get(key)) for key in keys)
    if missing > 0:
        raise ValueError(
            f"this state dict has lost the {fields[INNER]}'s state for {missing} parameter(s). With"
            " torch.distributed.checkpoint, save and load what get_optimizer_state_dict() returns."
        )


def _parameter_state(
    key: object,
    saved: Mapping[str, Any],
    param: Tensor,
    names: Sequence[str],
    optional: Collection[str],
) -> dict[str, Any]:
    """Checks and copies one parameter's state. Zeros from before its first step count as none."""
    what = f"the state of parameter {key}"
    moments = dict.fromkeys((*names, *optional))
    check_fields(what, saved, ("step", *moments))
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
            if "sigma" in names and saved[name].dtype == torch.float64:
                state[name] = state[name].double()  # as is a strategy's, if any parameter is
            shards.local(state[name]).copy_(shards.part_of(saved[name].detach(), param))
    sigma = state["sigma"].to(compute_dtype(param)) if "sigma" in state else None
    if sigma is not None and not ((sigma > 0) & sigma.isfinite()).all():
        raise ValueError(f"{what} has a sigma that is not finite and positive in this dtype")
    return state


def _lost(what: str) -> ValueError:
    return ValueError(
        f"this state dict has lost {what}; load one that is whole. torch.distributed.checkpoint"
        " loads only what the new optimizer has too, so make that as the saved one was made."
    )
