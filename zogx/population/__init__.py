"""The members of one step, and the ways to evaluate them.

`Population` is what users see. Its `member` goes to the optimizer's `Evaluator`, `members` and
`verify` to batched.py, and `stack` and `call` to stacks.py.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zogx import guards
from zogx._utils import checks, shards, torch_private
from zogx._utils.shards import values_of
from zogx.directions import Options
from zogx.guards import in_eval_mode
from zogx.population import batched, stacks
from zogx.population.evaluator import Draw, Evaluator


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

    @contextlib.contextmanager
    def member(self, i: int) -> Iterator[None]:
        """Makes the model compute with member ``i``'s weights, inside a ``with`` block.

        The weights and buffers come back to the bit, whatever happens inside. Torch's generators
        are seeded alike for all members of a step, and are restored too.

        Example:
            >>> x = torch.nn.Parameter(torch.zeros(1))
            >>> optimizer = zogx.optim.SGD([x], lr=0.1, sigma=0.5, distribution="rademacher")
            >>> with optimizer.ask().member(0):
            ...     x.abs().item()
            0.5
        """
        with guards.signals_deferred(), self._acquired("member()"):
            if not 0 <= (i := checks.integer("i", i, -(1 << 63))) < len(self):
                raise IndexError(f"there is no member {i}; they are numbered 0 to {len(self) - 1}")
            self._evaluator.prepare(self._draw)
            with self._evaluator.showing(self._draw, i), guards.signals_allowed():
                yield

    @contextlib.contextmanager
    def members(self, start: int = 0, stop: int | None = None, *, rows: int = 1) -> Iterator[None]:
        """Runs the members from ``start`` to ``stop`` as one batch, inside a ``with`` block.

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
        self._refuse_shards("members()")
        with guards.signals_deferred(), self._acquired("members()"):
            if not (members := self._range(start, stop)):
                raise ValueError(f"start and stop are both {start}; members() needs a member")
            rows = checks.integer("rows", rows, 1)
            block = batched.in_one_batch(self._draw, members, rows, self._evaluator)
            with block, guards.signals_allowed():
                yield

    def verify(self, model: nn.Module, args: Any, kwargs: dict[str, Any] | None = None) -> None:
        """Raises a RuntimeError unless the model suits :meth:`members`.

        It makes the check of a model's first batch on these inputs, in ``eval()`` mode. The error
        names the first module in whose output one member's weights change another member's rows.
        Nothing changes.

        Args:
            args, kwargs: The model's inputs, best with rows that differ. If the rows are a multiple
                of the members, they are shared out. Otherwise two members each get all of them.

        Example:
            >>> layer = torch.nn.Linear(3, 2)
            >>> population = zogx.optim.SGD(layer.parameters(), 0.1, sigma=0.1, num_samples=4).ask()
            >>> population.verify(layer, torch.randn(8, 3))
        """
        self._refuse_shards("verify()")
        # An error goes to no other rank, since the step can go on with member().
        with guards.signals_deferred(), self._acquired("verify()", reports_errors=False):
            self._check_model(model)
            inputs = args if isinstance(args, tuple) else (args,), dict(kwargs or {})
            (args, kwargs), count, rows = batched.shared_out(inputs, len(self))
            self._evaluator.verified -= set(map(id, model.parameters()))  # to check it again
            block = batched.in_one_batch(self._draw, range(count), rows, self._evaluator)
            with in_eval_mode(model, only_flags=True), block, guards.signals_allowed():
                model(*args, **kwargs)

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
        call, and each member's matrices are built in full. So for a rollout of many steps, or with
        ``low_rank``, use :meth:`members` instead.

        Args:
            args, kwargs: As for ``torch.func.functional_call``. Each tensor has one entry on axis
                0 for each member from ``start`` to ``stop``.
            shared: All members get the same inputs, which have no such axis.
            chunk_size: This many members at a time. By default, as many as keep their weights and
                their widest layer's output under about 32 MB on the CPU, or 1 GB on a GPU. On the
                CPU a CNN takes fewer, which stay in the cache.

        Example:
            >>> layer = torch.nn.Linear(3, 2)
            >>> population = zogx.optim.SGD(layer.parameters(), 0.1, sigma=0.1, num_samples=4).ask()
            >>> population.call(layer, torch.ones(5, 3), shared=True).shape
            torch.Size([8, 5, 2])
        """
        self._refuse_shards("call()")
        draw, evaluator = self._draw, self._evaluator
        with evaluator.lock, guards.signals_deferred(), torch.no_grad():
            evaluator.check("call()", draw)
            self._check_model(model)
            if not (members := self._range(start, stop)):
                raise ValueError(f"start and stop are both {start}; call() needs a member")
            shared = checks.flag("shared", shared)
            chunk_size = checks.optional_count("chunk_size", chunk_size)
            if not isinstance(args, tuple):
                args = () if args is None else (args,)
            inputs = args, dict(kwargs or {})
            return stacks.call(model, inputs, shared, members, chunk_size, draw, evaluator)

    @contextlib.contextmanager
    def _acquired(self, action: str, reports_errors: bool = True) -> Iterator[None]:
        """Reserves the model for this thread in the block, and passes an error to `on_error`."""
        self._evaluator.acquire(action, self._draw)
        try:
            yield
        except Exception as error:
            if reports_errors:
                self._on_error(error)
            raise
        finally:
            self._evaluator.release()

    def _check_model(self, model: Any) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, but is {checks.describe(model)}")
        if self._draw.trained_ids().isdisjoint(map(id, model.parameters())):
            raise ValueError(
                f"this {type(model).__name__} has none of the parameters that the optimizer trains;"
                " pass the model that it was made for, not a copy"
            )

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


def losses_of(population: Population, loss: Callable[[], Tensor]) -> Tensor:
    """Returns the members' losses in fp64, so that a sum of batches keeps their differences."""
    losses = []
    for i in population.local:
        with population.member(i):
            losses.append(loss().to(torch.float64, copy=True).reshape(()))
    return torch.stack(losses)
