"""What zogx adds to a pickled optimizer."""

from __future__ import annotations

from typing import Any

from zogx.optim import state_dict

# What zogx adds to torch's own entries of a pickled optimizer: now, and in release 0.1.
FIELDS = {"zogx", "memory", "parallel"}
FIELDS |= {"_options", "_seed", "_step", "_parallel", "_ranks", "_journal", "_logs"}
FIELDS |= {"_resolution", "_agreed", "_keeper", "_scratch"}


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
