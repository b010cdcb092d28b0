"""memory="copy": keeps the weights while the parameters hold members."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from zogx._update.fused import Group


def _fits(copy: Tensor | None, param: Tensor) -> bool:
    if copy is None:
        return False
    return (copy.shape, copy.dtype, copy.device) == (param.shape, param.dtype, param.device)


class Keeper:
    """Its memory stays from step to step, since fresh pages cost more than the copy does."""

    def __init__(self) -> None:
        self._copies: dict[int, Tensor] = {}
        self._borrowed: list[Tensor] = []

    @property
    def originals(self) -> dict[int, Tensor]:
        """By leaf. Empty unless the parameters may hold something else."""
        return self._copies if self._borrowed else {}

    @contextlib.contextmanager
    def borrowing(self, groups: Sequence[Group]) -> Iterator[None]:
        params = {leaf: p for group in groups for leaf, p in zip(group.leaves, group.params)}
        with torch.inference_mode(False), torch.no_grad():
            kept = self._copies
            self._copies = {
                leaf: kept[leaf] if _fits(kept.get(leaf), param) else torch.empty_like(param)
                for leaf, param in params.items()
            }
            del kept
            torch._foreach_copy_(list(self._copies.values()), list(params.values()))
        try:
            try:
                self._borrowed = list(params.values())
                yield
            finally:
                self._restore()
        finally:
            self._restore()  # in case Ctrl-C came just as the first one began

    def release(self) -> None:
        """The parameters hold the next weights, and there is nothing to restore."""
        self._borrowed = []

    def _restore(self) -> None:
        if self._borrowed:
            with torch.inference_mode():  # which may write to any tensor
                torch._foreach_copy_(self._borrowed, list(self._copies.values()))
            torch.clear_autocast_cache()
            self.release()
