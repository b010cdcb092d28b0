"""The fields that all state dicts and logs share. Each algorithm declares its own state.

Only the newest format is written. Readers take every number up to their own, and refuse the fields
that they do not know.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

# Format 2 of both adds a group's bounds. In a state dict of format 3, a dropped entry is detected:
# it has all of its moments, and a group's "shapes" ends with BOUNDED if the group has bounds.
STATE_DICT_FORMAT = 3
LOG_FORMAT = 2
BOUNDED = "bounded"

# A state dict's "zogx" entry, and the "options" in it.
HEADER = ("format", "optimizer", "seed", "step", "options", "shapes")
OPTIONS = (
    *("num_samples", "method", "distribution", "maximize"),
    *("nonfinite", "top", "shaping", "low_rank"),
)

# ZeroOrder's state is that of the torch optimizer inside it, which this entry of the header names.
INNER = "inner"
INNER_STATES = "inner_states"  # how many parameters have state there, to detect dropped ones

# By optimizer: a group's settings in the order of a log's step, each with its count of numbers.
SETTINGS = {
    "SGD": {"lr": 1, "sigma": 1, "weight_decay": 1, "momentum": 1},
    "Adam": {"lr": 1, "sigma": 1, "weight_decay": 1, "betas": 2, "eps": 1},
}
DISTRIBUTIONS = ("normal", "rademacher", "uniform")

# The fields of a log's JSON records, by kind. The first record is a layout, with those of START.
NOTES = {
    "layout": (
        "kind",
        "groups",
        "frozen",
        "distribution",
        "low_rank",
        "bounds",
        "added",
        "fingerprint",
    ),
    "mark": ("kind", "fingerprint"),
    "rewind": ("kind", "to"),
}
START = ("optimizer", "seed", "step")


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
