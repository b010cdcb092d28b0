"""Pickled optimizers, and the names under which releases pickled their classes and functions.

A pickle names each class by its module. So when a class or a public function moves, its old name
goes into the table here.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from zogx._formats import state_dict

# Maps each old module to the one that has its names now. With None, they load as SimpleNamespace.
_MOVED = {
    "zogx._backward_graph": "zogx",
    "zogx._flat": "zogx",
    "zogx._hooks": "zogx._utilities.hooks",
    "zogx._noise": "zogx",
    "zogx._resolution": "zogx._search.resolution",
    "zogx._optim.adam": "zogx.optim",
    "zogx._optim.adaptive": "zogx.optim",
    "zogx._optim.algorithms": "zogx.optim",
    "zogx._optim.calibrate": "zogx",
    "zogx._optim.minimize": "zogx._minimize.loop",
    "zogx._optim.replay": "zogx",
    "zogx._optim.stats": "zogx._optim.diagnostics",
    "zogx._optim.sgd": "zogx.optim",
    "zogx._optim.zero_order": "zogx.optim",
    "zogx._optim.keeper": None,
    "zogx._optim.options": None,
    "zogx._optim.ranks": None,
    "zogx._optim.scratch": None,
}


# What zogx adds to torch's own entries of a pickled optimizer: now, and in release 0.1.
FIELDS = {"zogx", "memory", "parallel"}
FIELDS |= {"_options", "_seed", "_step", "_parallel", "_ranks", "_journal", "_logs"}
FIELDS |= {"_resolution", "_agreed", "_keeper", "_scratch"}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        home = _MOVED[self.__name__]
        return getattr(importlib.import_module(home), name) if home else SimpleNamespace


sys.modules.update({name: _Moved(name) for name in _MOVED})


def write(header: state_dict.Header, memory: str, parallel: str) -> dict[str, Any]:
    """Returns zogx's part of a pickled optimizer as plain data, to go beside torch's entries."""
    return {"zogx": state_dict.write_header(header, []), "memory": memory, "parallel": parallel}


def read(fields: dict[str, Any], optimizer: str) -> tuple[state_dict.Header, str, str]:
    """Returns the header, `memory` and `parallel` from a pickle of any release."""
    if "zogx" in fields:
        return state_dict.read_header(fields["zogx"]), fields["memory"], fields["parallel"]
    header = {"format": 1, "optimizer": optimizer, "options": vars(fields["_options"])}
    header |= {"seed": fields["_seed"], "step": fields["_step"]}
    memory = "inference" if fields["_keeper"] is None else "copy"
    return state_dict.read_header(header), memory, fields["_parallel"]
