"""The members of one step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zogx._base import checks, random_state, torch_private
from zogx._kernels import native
from zogx._members import vmapped
from zogx._members.copied import Keeper
from zogx._members.on_read import perturbing_reads
from zogx._members.scratch import Lease, Scratch
from zogx._search.directions import Directions
from zogx._update.fused import Group


class Population:
    """What ``ask`` returns: a recipe for the members, which holds none of them.

    ``len(population)`` is their number. It is valid until its ``tell``.

    Attributes:
        seed: The step's seed. Direction k is ``sample=k`` of it.
        local: This rank's ``range`` of members, whose losses ``tell`` takes.

    Example:
        >>> x = torch.nn.Parameter(torch.zeros(3))
        >>> population = zogx.optim.SGD([x], lr=0.1, sigma=0.5, num_samples=2).ask()
        >>> last = zogx.perturb(x, population.seed, -0.5, sample=1)
        >>> len(population), torch.equal(population.stack()[0][3], last)
        (4, True)
    """

    def __init__(
        self,
        params: list[Tensor],
        groups: list[Group],
        directions: Directions,
        members: int,
        local: range,
        torch_seed: int,
        keeper: Keeper | None,
        scratch: Scratch,
    ) -> None:
        self.seed = directions.seed
        self.local = local
        self._params, self._groups, self._directions = params, groups, directions
        self._members, self._torch_seed, self._keeper = members, torch_seed, keeper
        self._scratch = scratch
        self._generators = random_state.generators_for(params)
        self._stale = self._inside = False

    def __len__(self) -> int:
        return self._members

    @contextlib.contextmanager
    def member(self, i: int) -> Iterator[None]:
        """A block in which the model computes with member ``i``'s weights.

        The weights come back to the bit, whatever happens inside. Torch's generators are seeded
        alike for all members of a step, and are restored too.

        Example:
            >>> x = torch.nn.Parameter(torch.zeros(1))
            >>> optimizer = zogx.optim.SGD([x], lr=0.1, sigma=0.5, distribution="rademacher")
            >>> with optimizer.ask().member(0):
            ...     x.abs().item()
            0.5
        """
        self._check("member()")
        if not 0 <= (i := checks.integer("i", i, -(1 << 63))) < len(self):
            raise IndexError(f"there is no member {i}; they are numbered 0 to {len(self) - 1}")
        with self._borrowing(), self._showing(i):
            yield

    def stack(self, start: int = 0, stop: int | None = None) -> list[Tensor]:
        """Returns the members from ``start`` to ``stop``: for each parameter, along a new axis 0.

        Frozen parameters come as expanded views.

        Example:
            >>> layer = torch.nn.Linear(3, 2)
            >>> population = zogx.optim.SGD(layer.parameters(), 0.1, sigma=0.1, num_samples=4).ask()
            >>> [list(tensor.shape) for tensor in population.stack(2, 7)]
            [[5, 2, 3], [5, 2]]
        """
        self._check("stack()")
        members = self._range(start, stop)
        out = vmapped.stack(self._directions, self._groups, members, Lease([]))
        return [
            out[leaf] if leaf in out else param.detach().expand(len(members), *param.shape)
            for leaf, param in enumerate(self._params)
        ]

    @torch_private.uncompiled
    def call(
        self,
        model: nn.Module,
        args: Any,
        kwargs: dict[str, Any] | None = None,
        *,
        shared: bool = False,
        start: int = 0,
        stop: int | None = None,
        chunk_size: int | None = None,
    ) -> Any:
        """Runs ``model`` for many members at once, under ``torch.vmap`` and without gradients.

        Returns the output pytree with the members on axis 0. The noise is drawn again at each
        call, so for a full-rank rollout of many steps, use :meth:`stack` once instead.

        Args:
            args, kwargs: As for ``torch.func.functional_call``. Each tensor has one entry on axis
                0 for each member from ``start`` to ``stop``.
            shared: All members get the same inputs, which have no such axis.
            chunk_size: So many members at a time. By default, as many as keep their noise under
                64 MB on the CPU, or 1 GB on a GPU.

        Example:
            >>> layer = torch.nn.Linear(3, 2)
            >>> population = zogx.optim.SGD(layer.parameters(), 0.1, sigma=0.1, num_samples=4).ask()
            >>> population.call(layer, torch.ones(5, 3), shared=True).shape
            torch.Size([8, 5, 2])
        """
        self._check("call()")
        members = self._range(start, stop)
        chunk_size = checks.optional_count("chunk_size", chunk_size)
        inputs = vmapped.Inputs(args, kwargs, len(members), checks.flag("shared", shared))
        with torch.no_grad():
            return vmapped.call(
                model,
                inputs,
                self._directions,
                self._groups,
                members,
                chunk_size,
                self._scratch,
                self._seeded,
            )

    def _check(self, action: str) -> None:
        if self._stale:
            raise RuntimeError(
                f"{action} was called on a stale population: the optimizer has moved on since. Call"
                " ask() for the current one."
            )
        if self._inside:
            raise RuntimeError(
                f"{action} cannot be called inside a member or a step's closure, where the model"
                " does not have its own weights; leave it first"
            )

    def _range(self, start: int, stop: int | None) -> range:
        start = checks.integer("start", start)
        stop = len(self) if stop is None else checks.integer("stop", stop)
        if not start <= stop <= len(self):
            raise ValueError(
                f"start is {start} and stop is {stop}; they must be in order, and at most"
                f" {len(self)}, the number of members"
            )
        return range(start, stop)

    def _seeded(self) -> contextlib.AbstractContextManager[None]:
        return random_state.forked(self._generators, self._torch_seed)

    def _borrowing(self) -> contextlib.AbstractContextManager[None]:
        """Members may be shown inside, one after another."""
        return self._keeper.borrowing(self._groups) if self._keeper else contextlib.nullcontext()

    @contextlib.contextmanager
    def _showing(self, member: int) -> Iterator[None]:
        reads: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        try:
            self._inside = True
            if self._keeper:
                for params, leaves, sigma in self._groups:
                    originals = [self._keeper.originals[leaf] for leaf in leaves]
                    self._directions.write_one(params, originals, leaves, sigma, member)
                    native.mark_written(params)
            elif member >= self._directions.method.baseline:
                reads = perturbing_reads(self._directions, self._groups, member)
            torch.clear_autocast_cache()
            with self._seeded(), reads:
                yield
        finally:
            self._inside = False
            torch.clear_autocast_cache()
