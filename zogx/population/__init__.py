"""Ways to evaluate the members of a population."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zogx._utils import checks, shards, signals, torch_private
from zogx._utils.tensors import values_of
from zogx.directions import Options
from zogx.population import batched, stacks, verify, vmapped
from zogx.population.evaluator import Draw, Evaluator

# The members of one step.


class Population:
    """The members of one step, which ``ask`` returns. It computes each from a seed when needed.

    ``len(population)`` is their number. It is valid until its ``tell``.

    Attributes:
        seed: The step's seed. Direction k is ``sample=k`` of it.
        local: This rank's ``range`` of members, whose losses ``tell`` takes.
        params: The optimizer's parameters, in the order of :meth:`stack`.
        maximize, nonfinite: The optimizer's settings, which say what ``tell`` does with losses.

    Example:
        >>> x = torch.nn.Parameter(torch.zeros(3))
        >>> population = zogx.optim.SGD([x], lr=0.1, sigma=0.5, num_samples=2).ask()
        >>> last = zogx.perturb(x, population.seed, -0.5, sample=1)
        >>> len(population), torch.equal(population.stack()[0][3], last)
        (4, True)
    """

    def __init__(
        self,
        draw: Draw,
        options: Options,
        evaluator: Evaluator,
        on_error: Callable[[Exception], None],
    ) -> None:
        self.seed = draw.directions.seed
        self.local = draw.local
        self.params = draw.params
        self.maximize, self.nonfinite = options.maximize, options.nonfinite
        self._draw, self._evaluator, self._on_error = draw, evaluator, on_error

    def __len__(self) -> int:
        return self._draw.members

    def member(self, i: int) -> contextlib.AbstractContextManager[None]:
        """A block in which the model computes with member ``i``'s weights.

        The weights and buffers come back to the bit, whatever happens inside. Torch's generators
        are seeded alike for all members of a step, and are restored too.

        Example:
            >>> x = torch.nn.Parameter(torch.zeros(1))
            >>> optimizer = zogx.optim.SGD([x], lr=0.1, sigma=0.5, distribution="rademacher")
            >>> with optimizer.ask().member(0):
            ...     x.abs().item()
            0.5
        """
        return signals.Block(self._member(i))

    @contextlib.contextmanager
    def _member(self, i: int) -> Iterator[None]:
        with self._acquired("member()"):
            if not 0 <= (i := checks.integer("i", i, -(1 << 63))) < len(self):
                raise IndexError(f"there is no member {i}; they are numbered 0 to {len(self) - 1}")
            self._evaluator.prepare(self._draw)
            with self._evaluator.showing(self._draw, i):
                yield

    def members(
        self, start: int = 0, stop: int | None = None, *, rows: int = 1
    ) -> contextlib.AbstractContextManager[None]:
        """A block in which the model runs the members from ``start`` to ``stop`` as one batch.

        The batch has ``rows`` rows for the first member, then as many for the next, and so on. The
        model is the ordinary one, without gradients, so caches, masks, sampling and recurrent state
        all work. The weights are never written. Torch's generators are seeded from the step, and
        are restored afterwards.

        Each trained layer has to get the rows on axis 0. The first time that a model is called, it
        runs three more times to check that, and a RuntimeError says if it mixes up the members.

        Example:
            >>> layer = torch.nn.Linear(3, 2)
            >>> population = zogx.optim.SGD(layer.parameters(), 0.1, sigma=0.1, num_samples=4).ask()
            >>> with population.members(rows=5):
            ...     layer(torch.ones(8 * 5, 3)).shape
            torch.Size([40, 2])
        """
        return signals.Block(self._members(start, stop, rows, self._evaluator.verified))

    @contextlib.contextmanager
    def _members(
        self, start: int, stop: int | None, rows: int, verified: set[int]
    ) -> Iterator[None]:
        self._refuse_shards("members()")
        with self._acquired("members()"):
            if not (members := self._range(start, stop)):
                raise ValueError(f"start and stop are both {start}; members() needs a member")
            rows = checks.integer("rows", rows, 1)
            with batched.in_one_batch(self._draw, members, rows, self._evaluator, verified):
                yield

    @contextlib.contextmanager
    def _acquired(self, action: str) -> Iterator[None]:
        self._evaluator.acquire(action, self._draw)
        try:
            yield
        except Exception as error:
            self._on_error(error)
            raise
        finally:
            self._evaluator.release()

    def verify(self, model: nn.Module, args: Any, kwargs: dict[str, Any] | None = None) -> None:
        """Raises a RuntimeError unless the model suits :meth:`members`.

        It compares the first and the last member with :meth:`member`, in ``eval()`` mode, and names
        the first module that differs. It then makes the check of a model's first batch. Nothing
        changes.

        Args:
            args, kwargs: The model's inputs, best with rows that differ. If the rows are a multiple
                of the members, they are shared out. Otherwise each member gets all of them.

        Example:
            >>> layer = torch.nn.Linear(3, 2)
            >>> population = zogx.optim.SGD(layer.parameters(), 0.1, sigma=0.1, num_samples=4).ask()
            >>> population.verify(layer, torch.randn(8, 3))
        """

        def members(
            start: int, stop: int, rows: int, verified: set[int]
        ) -> contextlib.AbstractContextManager[None]:
            return signals.Block(self._members(start, stop, rows, verified))

        self._refuse_shards("verify()")
        self._evaluator.check("verify()", self._draw)
        arguments = model, args, kwargs, self._draw, self._evaluator, self.member, members
        signals.defer_interrupts(verify.verify, *arguments)

    def stack(self, start: int = 0, stop: int | None = None) -> list[Tensor]:
        """Returns the members from ``start`` to ``stop``: for each parameter, along a new axis 0.

        Frozen parameters come as expanded views.

        Example:
            >>> layer = torch.nn.Linear(3, 2)
            >>> population = zogx.optim.SGD(layer.parameters(), 0.1, sigma=0.1, num_samples=4).ask()
            >>> [list(tensor.shape) for tensor in population.stack(2, 7)]
            [[5, 2, 3], [5, 2]]
        """
        self._refuse_shards("stack()")
        draw = self._draw
        with self._evaluator.lock:
            self._evaluator.check("stack()", draw)
            members = self._range(start, stop)
            out = stacks.values(draw.directions, draw.groups, members)
        return [
            out[leaf] if leaf in out else values_of(param).expand(len(members), *param.shape)
            for leaf, param in enumerate(draw.params)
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
        call, so for a rollout of many steps, use :meth:`members` instead.

        Args:
            args, kwargs: As for ``torch.func.functional_call``. Each tensor has one entry on axis
                0 for each member from ``start`` to ``stop``.
            shared: All members get the same inputs, which have no such axis.
            chunk_size: So many members at a time. By default, as many as keep their noise and
                their widest layer's output under about 64 MB on the CPU, or 1 GB on a GPU. On the
                CPU a CNN takes fewer, which stay in the cache.

        Example:
            >>> layer = torch.nn.Linear(3, 2)
            >>> population = zogx.optim.SGD(layer.parameters(), 0.1, sigma=0.1, num_samples=4).ask()
            >>> population.call(layer, torch.ones(5, 3), shared=True).shape
            torch.Size([8, 5, 2])
        """

        self._refuse_shards("call()")

        def run() -> Any:
            with self._evaluator.lock, torch.no_grad():
                self._evaluator.check("call()", self._draw)
                members = self._range(start, stop)
                size = checks.optional_count("chunk_size", chunk_size)
                inputs = vmapped.Inputs(args, kwargs, len(members), checks.flag("shared", shared))
                return vmapped.call(model, inputs, self._draw, members, size, self._evaluator)

        return signals.defer_interrupts(run)

    def _refuse_shards(self, action: str) -> None:
        shards.refuse(self._draw.params, action, "use member(i), or the optimizer's step()")

    def _range(self, start: int, stop: int | None) -> range:
        start = checks.integer("start", start)
        stop = len(self) if stop is None else checks.integer("stop", stop)
        if not start <= stop <= len(self):
            raise ValueError(
                f"start is {start} and stop is {stop}; they must be in order, and at most"
                f" {len(self)}, the number of members"
            )
        return range(start, stop)


# How the integrations run a model: as for inference, and one micro-batch at a time.


def losses_of(population: Population, loss: Callable[[], Tensor]) -> Tensor:
    """Returns the members' losses in fp64, so that a sum of batches keeps their differences."""
    found = []
    for i in population.local:
        with population.member(i):
            found.append(loss().to(torch.float64, copy=True).reshape(()))
    return torch.stack(found)
