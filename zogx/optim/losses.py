"""Losses as users give them, into tensors, and the error for those that give no step."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from zogx._utils import checks


def one_loss(loss: Any, name: str = "the closure's loss") -> Tensor | float:
    """Checks a member's loss and copies it, since the next member may reuse its memory."""
    if not isinstance(loss, Tensor):
        return checks.real(name, loss.item() if getattr(loss, "size", None) == 1 else loss)
    if loss.numel() != 1 or loss.is_complex():
        raise ValueError(f"{name} is {checks.describe(loss)}; reduce it to one real number")
    return (
        float(loss.item()) if loss.is_cpu else loss.detach().to(torch.float64, copy=True).view(())
    )


def joined(losses: list[Tensor | float]) -> Tensor:
    device = next((loss.device for loss in losses if isinstance(loss, Tensor)), None)
    if device is None:
        return torch.tensor(losses, dtype=torch.float64, device="cpu")
    return torch.stack(
        [
            loss.to(device)
            if isinstance(loss, Tensor)
            else torch.full((), loss, dtype=torch.float64, device=device)
            for loss in losses
        ]
    )


def told_loss(loss: Any, name: str) -> Tensor | float:
    return torch.nan if loss is None else one_loss(loss, name)


def all_losses(losses: Any, local: range) -> Tensor:
    if isinstance(losses, (list, tuple)):
        losses = joined([v if type(v) is float else told_loss(v, "each loss") for v in losses])
    elif not isinstance(losses, Tensor):
        if not hasattr(losses, "tolist"):
            raise TypeError(
                f"losses must be a tensor, an array or a list, but is {checks.describe(losses)}"
            )
        numbers = losses.tolist()
        if isinstance(numbers, list) and None in numbers:
            return all_losses(numbers, local)
        losses = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    if losses.shape != (len(local),) or losses.is_complex():
        raise ValueError(
            f"tell() needs {len(local)} real losses, one for each member of population.local, but"
            f" got shape {list(losses.shape)} of {losses.dtype}"
        )
    return losses.detach() if losses.requires_grad else losses


def refuse(losses: Tensor) -> NoReturn:
    if bad := (~losses.isfinite()).nonzero().flatten().tolist():
        raise ValueError(
            f"{len(bad)} of {len(losses)} losses are not finite: member {bad[0]}'s is"
            f" {losses[bad[0]].item()}. Nothing has changed. Mend the objective, or pass"
            " nonfinite='skip' or nonfinite='worst'."
        )
    raise ValueError(
        f"losses up to {losses.abs().max().item():g} give an estimate that would overflow. Nothing"
        " has changed. Scale the losses down, or pass shaping='rank'."
    )
