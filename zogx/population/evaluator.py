"""What an optimizer needs to show its members in the model, whichever kind of memory it has."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from zogx._utils import random_state
from zogx.directions import Directions, Group
from zogx.population.buffers import Buffers
from zogx.population.scratch import Scratch


class Draw(NamedTuple):
    """All that is needed to compute any member of one step."""

    params: list[Tensor]  # by leaf, the frozen ones too
    groups: list[Group]  # without the frozen ones
    directions: Directions
    members: int
    local: range
    torch_seed: int

    def seeded(self) -> AbstractContextManager[None]:
        """Gives torch's generators the step's seed, and their own state back afterwards."""
        return random_state.forked(random_state.generators_for(self.params), self.torch_seed)


class Evaluator:
    """Makes the model compute with a member's weights, for one thread at a time.

    A subclass says how a member gets into the model. Its methods must be called with Ctrl-C
    deferred.
    """

    def __init__(self) -> None:
        self.draw: Draw | None = None
        self.lock = threading.RLock()
        self.scratch = Scratch()
        self.dtypes: dict[Tensor, torch.dtype] = {}  # what parameters are cast to for a pass
        self.buffers = Buffers()
        self.forbids_buffer_updates = False  # a member that writes to a buffer is then an error
        self.verified: set[int] = set()  # the ids of the parameters whose model suits members()
        self._warned: set[str] = set()
        self._user: int | None = None  # the thread that is in a member or a step

    def check(self, action: str, draw: Draw | None = None) -> None:
        """Refuses an action that needs the model's own weights, or whose draw is out of date."""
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
        """A block in which the model is one member. It comes between `prepare` and `release`."""
        are_absent = self.buffers.are_absent(draw.torch_seed)
        buffers = contextlib.nullcontext() if are_absent else self.restoring_buffers(draw)
        try:
            with buffers, self._member(draw, member), draw.seeded():
                torch.clear_autocast_cache()
                yield
        finally:
            torch.clear_autocast_cache()

    def restoring_buffers(self, draw: Draw) -> AbstractContextManager[None]:
        """A block whose writes to buffers are undone, and are only applied by `commit`."""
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
        raise NotImplementedError

    @property
    def originals(self) -> Mapping[int, Tensor]:
        """The parameters' own values by leaf, for as long as they may hold a member."""
        return {}

    def restore(self) -> None:
        """Gives the parameters their own values back."""

    def commit(self) -> None:
        """Ends a successful step: the parameters keep their new values, and the buffers move."""
        self.buffers.commit(self.draw.torch_seed if self.draw else None)
