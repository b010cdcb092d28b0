"""What `log=` adds to a run: a record of each step, from which `replay` rebuilds the weights."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from zogx.optim.algorithm import Step
from zogx.optim.distributed import OneRank
from zogx.optim.edits import Edits
from zogx.optim.log import Layout
from zogx.optim.log_writer import LogWriter, Position
from zogx.optim.parameters import ParamGroups
from zogx.optim.shaping import Weighed
from zogx.optim.state_dict import Header
from zogx.population.evaluator import Draw, Evaluator


class StepLog:
    """Records each step for replay. Rank 0 writes, and the others gather their shards for it."""

    def __init__(self, path: Any, ranks: OneRank, evaluator: Evaluator) -> None:
        self._ranks, self._edits = ranks, Edits()
        self._writer = LogWriter(path, ranks.full_tensor) if ranks.rank == 0 else None
        evaluator.forbids_buffer_updates = True  # which replay could not repeat

    def prepare(
        self, header: Header, draw: Draw, step: Step, param_groups: ParamGroups, limits: list[Any]
    ) -> None:
        """Checks that the step can be recorded, while the parameters hold their own values."""
        if self._ranks.has_shards:
            was_edited = self._edits.found(draw.params, self._ranks.any)
        else:
            was_edited = bool(self._writer) and self._edits.found(draw.params)
        with self._ranks.gather_full_tensors(draw.params):
            if self._writer:
                position = Position(header.optimizer, header.seed, header.step)
                layout = _layout(draw, param_groups, limits)
                self._writer.prepare(position, draw.params, layout, step.state, was_edited)

    def record(self, step: Step, weighed: Weighed) -> None:
        """Writes the step. If that fails, it fails on all ranks."""
        with self._ranks.all_or_none():
            if self._writer:
                self._writer.record(step.settings, weighed)

    def applied(self) -> None:
        """Notes the updated weights, so that any further change shows as an edit from outside."""
        self._edits.note()

    def mark(self, params: list[Tensor]) -> None:
        """Records a checkpoint, from which a later run can continue the log."""
        with self._ranks.gather_full_tensors(params):
            if self._writer:
                self._writer.mark(params)

    def resume(self) -> None:
        """Makes the log continue from the checkpoint whose state dict has just been loaded."""
        self._edits = Edits()
        if self._writer:
            self._writer.resume()


def _layout(draw: Draw, param_groups: ParamGroups, limits: list[Any]) -> Layout:
    trained = {leaf for group in draw.groups for leaf in group.leaves}
    frozen = [leaf for leaf in range(len(draw.params)) if leaf not in trained]
    sizes = [len(group["params"]) for group in param_groups]
    source = draw.directions.distribution, draw.directions.low_rank or None
    plain = [pair and [x.tolist() if isinstance(x, Tensor) else x for x in pair] for pair in limits]
    return Layout(sizes, frozen, *source, plain if any(plain) else None)
