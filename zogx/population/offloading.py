"""Refuses a model that was offloaded after its optimizer was made."""

from __future__ import annotations

from collections.abc import Collection

from torch import nn

from zogx._utils import torch_private
from zogx.directions import Group


def refuse_offloaded(modules: Collection[nn.Module], groups: list[Group]) -> None:
    """Raises if accelerate has replaced trained parameters by meta tensors, to offload them.

    `modules` are those that the members have called.
    """
    if not any("_hf_hook" in vars(module) for module in modules):  # which does the offloading
        return
    held = [p for m in modules for p in torch_private.parameter_table(m).values() if p is not None]
    ids = set(map(id, held))
    orphans = [param for group in groups for param in group.params if id(param) not in ids]
    offloaded = {param.shape for param in held if param.is_meta} if orphans else ()
    for param in orphans:
        if param.shape in offloaded:
            raise RuntimeError(
                f"a parameter of shape {list(param.shape)} is no longer in its model, which was"
                " offloaded after this optimizer was made. Offload first, and then add LoRA"
                " adapters that stay on a device and make an optimizer for those."
            )
