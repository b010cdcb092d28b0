"""memory="copy": writes each member into the parameters, and keeps a copy of their own values."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import torch
from torch import Tensor

from zogx._utils import shards, torch_private
from zogx.directions import Group
from zogx.kernels import mark_written
from zogx.population.evaluator import Draw, Evaluator


def _fits(copy: Tensor | None, param: Tensor) -> bool:
    if copy is None:
        return False
    return (copy.shape, copy.dtype, copy.device) == (param.shape, param.dtype, param.device)


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if shards.any_in(targets):
        targets, sources = shards.all_local(targets), shards.all_local(sources)
    torch_private.copy_all(targets, sources)


class CopyingEvaluator(Evaluator):
    """Backs up the trained parameters at each step, into the same memory to avoid page faults."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, Tensor] = {}
        self._borrowed: list[Tensor] = []

    def prepare(self, draw: Draw) -> None:
        params = {leaf: draw.params[leaf] for group in draw.groups for leaf in group.leaves}
        with torch.inference_mode(False), torch.no_grad():
            kept = self._copies
            self._copies = {
                leaf: kept[leaf] if _fits(kept.get(leaf), param) else torch.empty_like(param)
                for leaf, param in params.items()
            }
            del kept
            _copy_all(list(self._copies.values()), list(params.values()))
        self._borrowed = list(params.values())

    def _member(self, draw: Draw, member: int) -> contextlib.AbstractContextManager[None]:
        self.write(draw, member)
        return contextlib.nullcontext()

    def write(self, draw: Draw, member: int) -> None:
        for params, leaves, sigma in draw.groups:
            originals = Group([self._copies[leaf] for leaf in leaves], leaves, sigma)
            draw.directions.write_one(params, originals, member)
            mark_written(params)

    @property
    def originals(self) -> Mapping[int, Tensor]:
        return self._copies if self._borrowed else {}

    def restore(self) -> None:
        if self._borrowed:
            with torch.inference_mode():  # which may write to any tensor
                _copy_all(self._borrowed, list(self._copies.values()))
            torch.clear_autocast_cache()
            self._borrowed = []

    def commit(self) -> None:
        self._borrowed = []
        super().commit()
