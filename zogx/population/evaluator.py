"""Shows one member at a time in the model: the interface, and the evaluator of memory="copy"."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from zogx import guards
from zogx._utils import shards, torch_private
from zogx.directions import Directions, Group
from zogx.kernels import mark_written
from zogx.population.buffers import Buffers


class Draw(NamedTuple):
    """All that is needed to compute any member of one step."""

    params: list[Tensor]  # by leaf, the frozen ones too
    groups: list[Group]  # without the frozen ones
    directions: Directions
    members: int
    local: range
    torch_seed: int

    def trained_ids(self) -> set[int]:
        return {id(param) for group in self.groups for param in group.params}

    def seeded(self) -> AbstractContextManager[None]:
        """Gives torch's generators the step's seed in the block, and restores them on exit."""
        return guards.forked(guards.generators_for(self.params), self.torch_seed)


class Evaluator:
    """Makes the model compute with a member's weights, for one thread at a time.

    A subclass says how a member gets into the model. Its methods must be called with Ctrl-C
    deferred.
    """

    def __init__(self) -> None:
        self.draw: Draw | None = None
        self.lock = threading.RLock()
        self.dtypes: dict[Tensor, torch.dtype] = {}  # what parameters are cast to for a pass
        self.buffers = Buffers()
        self.forbids_buffer_updates = False  # a member that writes to a buffer is then an error
        self.verified: set[int] = set()  # the ids of the parameters whose model suits members()
        self._warned: set[str] = set()
        self._user: int | None = None  # the thread that is in a member or a step

    def check(self, action: str, draw: Draw | None = None) -> None:
        """Refuses an action that needs the unperturbed weights, or whose draw is out of date."""
        if draw is not None and draw is not self.draw:
            raise RuntimeError(
                f"{action} was called on a stale population: the optimizer has moved on since. Call"
                " ask() for the current one."
            )
        if (user := self._user) == threading.get_ident():
            raise RuntimeError(
                f"{action} cannot be called inside a member or a step's closure, where the model"
                " does not have its own weights; leave it first"
            )
        if user is not None:
            raise RuntimeError(
                f"{action} cannot be called while another thread is inside a member or a step: a"
                " model holds one member at a time. Give each thread its rows of stack() instead."
            )

    def acquire(self, action: str, draw: Draw | None = None) -> None:
        """Reserves the model for this thread, until `release`."""
        with self.lock:
            self.check(action, draw)
            self._user = threading.get_ident()

    def release(self) -> None:
        """Restores the parameters, and releases the model."""
        try:
            self.restore()
        finally:
            self._user = None

    @contextlib.contextmanager
    def showing(self, draw: Draw, member: int) -> Iterator[None]:
        """Makes the model one member in the block, which comes between `prepare` and `release`."""
        are_absent = self.buffers.are_absent(draw.torch_seed)
        buffers = contextlib.nullcontext() if are_absent else self.restoring_buffers(draw)
        try:
            with buffers, self._member(draw, member), draw.seeded():
                torch.clear_autocast_cache()
                yield
        finally:
            torch.clear_autocast_cache()

    def restoring_buffers(self, draw: Draw) -> AbstractContextManager[None]:
        """Undoes the block's writes to buffers. Only `commit` applies them."""
        return self.buffers.restored(draw.groups, draw.torch_seed, self.forbids_buffer_updates)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def reset(self, params: Sequence[Tensor]) -> None:
        """Drops what is cached about the parameters, which are new or have been loaded."""

    def prepare(self, draw: Draw) -> None:
        """Does the work that all members share, before the first is shown."""

    def _member(self, draw: Draw, member: int) -> AbstractContextManager[None]:
        """Returns a block in which the model computes with this member's weights."""
        raise NotImplementedError

    @property
    def originals(self) -> Mapping[int, Tensor]:
        """The unperturbed values by leaf, for as long as the parameters may hold a member."""
        return {}

    def restore(self) -> None:
        """Gives the parameters their unperturbed values back."""

    def commit(self) -> None:
        """Ends a successful step: the parameters keep their new values, and the buffers move."""
        self.buffers.commit(self.draw.torch_seed if self.draw else None)


class CopyingEvaluator(Evaluator):
    """memory="copy": writes each member into the parameters, which it backs up at each step.

    It keeps the backup's memory from step to step, to avoid page faults.
    """

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, Tensor] = {}
        self._borrowed: list[Tensor] = []  # the parameters that may hold a member

    def prepare(self, draw: Draw) -> None:
        params = {leaf: draw.params[leaf] for group in draw.groups for leaf in group.leaves}
        with torch.inference_mode(False), torch.no_grad():
            kept = self._copies
            self._copies = {
                leaf: kept[leaf] if _fits(kept.get(leaf), param) else torch.empty_like(param)
                for leaf, param in params.items()
            }
            del kept  # frees the copies that no longer fit
            _copy_all(list(self._copies.values()), list(params.values()))
        self._borrowed = list(params.values())

    def _member(self, draw: Draw, member: int) -> AbstractContextManager[None]:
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
            with torch.inference_mode():  # this mode may write to any tensor
                _copy_all(self._borrowed, list(self._copies.values()))
            torch.clear_autocast_cache()
            self._borrowed = []

    def commit(self) -> None:
        self._borrowed = []
        super().commit()


def _fits(copy: Tensor | None, param: Tensor) -> bool:
    if copy is None:
        return False
    return (copy.shape, copy.dtype, copy.device) == (param.shape, param.dtype, param.device)


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if shards.any_in(targets):
        targets, sources = shards.all_local(targets), shards.all_local(sources)
    torch_private.copy_all(targets, sources)
