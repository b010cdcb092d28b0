"""members(): many members in one ordinary batch, in which each has rows of its own."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zogx._utils import random_state, signals, torch_private
from zogx.directions import Directions, Group
from zogx.population import buffers, mixing, operators, stacks, stand_ins
from zogx.population.addresses import Source
from zogx.population.by_rows import Rows, RowsWeight, UnsuitedError
from zogx.population.evaluator import Draw, Evaluator
from zogx.population.factors import Factored
from zogx.population.interception import Interceptor
from zogx.population.stacks import Empty
from zogx.population.stand_ins import Args, Keywords, StandIn, Weight

KEPT_BYTES = {"cpu": 1 << 30, "cuda": 4 << 30}  # of noise that is drawn once for the whole block


class _Noise:
    """A block's noise. That of the smallest parameters is kept, and the rest drawn at each read."""

    def __init__(
        self, directions: Directions, groups: list[Group], members: Sequence[int], empty: Empty
    ) -> None:
        self._directions, self._members = directions, members
        bases = [base for group in groups for base in group.params]
        sizes = [len(members) * stacks.member_bytes(directions, base) for base in bases]
        budget = KEPT_BYTES[bases[0].device.type]
        if sum(sizes) > budget:
            order = sorted(range(len(bases)), key=sizes.__getitem__)
            totals = itertools.accumulate(sizes[i] for i in order)
            kept = {bases[i] for i, total in zip(order, totals) if total <= budget}
            groups = stacks.select(groups, kept.__contains__)
        full = stacks.select(groups, lambda param: not directions.has_factors(param))
        thin = stacks.select(groups, directions.has_factors)
        self.kept_values = stacks.values(directions, full, members, empty)
        self.kept_factors = stacks.factors(directions, thin, members, empty)

    def values(self, source: Source, part: slice) -> Tensor:
        return self._draw(stacks.values, source, self._members[part])

    def factors(self, source: Source) -> tuple[Tensor, Tensor]:
        return self._draw(stacks.factors, source, self._members)

    def _draw(self, draw: Callable[..., Any], source: Source, members: Sequence[int]) -> Any:
        group = Group([source.base], [source.leaf], source.sigma)
        return draw(self._directions, [group], members)[source.leaf]


class _Drawn(RowsWeight):
    """A weight whose members' values are too large to keep, and are drawn a few at a time."""

    def __init__(self, reader: Rows, base: Tensor, draw: Callable[[slice], Tensor]) -> None:
        self.reader, self.base, self._draw = reader, base, draw

    def stacked(self) -> Tensor:
        return self._draw(slice(None))

    def by_parts(self, compute: Callable[[slice, Tensor], Tensor]) -> Tensor:
        size = max(stacks.CHUNK_BYTES[self.base.device.type] // max(self.base.nbytes, 1), 1)
        return stacks.in_chunks(lambda i: compute(i, self._draw(i)), self.reader.members, size)

    def transposed(self) -> Weight:
        return _Drawn(self.reader, self.base.t(), lambda part: self._draw(part).mT)


class _LowRank(_Drawn):
    """A member's matrix is ``base + left.T @ right``. Only elementwise uses build it."""

    def __init__(
        self,
        reader: Rows,
        base: Tensor,
        draw: Callable[[slice], Tensor],
        get_factors: Callable[[], tuple[Tensor, Tensor]],
    ) -> None:
        self.reader, self.base, self._draw, self._factors = reader, base, draw, get_factors

    def linear(self, x: Tensor, bias: Tensor | Weight | None) -> Tensor:
        x, shape = self.reader.vectors(x)
        shared_bias = None if isinstance(bias, Weight) else bias
        out = Factored(self.base, *self._factors()).linear(x, shared_bias)
        if isinstance(bias, RowsWeight):
            out.add_(bias.aligned(2))
        return out.view(*shape, out.shape[2])

    def lookup(self, indices: Tensor) -> Tensor:
        indices, shape = self.reader.indices(indices)
        out = Factored(self.base, *self._factors()).lookup(indices)
        return out.view(*shape, out.shape[2])

    def transposed(self) -> Weight:
        return _LowRank(
            self.reader, self.base.t(), lambda i: self._draw(i).mT, lambda: self._factors()[::-1]
        )

    def cast(self, dtype: torch.dtype) -> Weight:
        def cast_factors() -> tuple[Tensor, Tensor]:
            left, right = self._factors()
            return left.to(dtype), right.to(dtype)

        base = self.base.to(dtype)
        return _LowRank(self.reader, base, lambda i: self._draw(i).to(dtype), cast_factors)


class _Alias(RowsWeight):
    """A tensor that shares a parameter's memory, and was made before the block."""

    def stacked(self) -> NoReturn:
        raise UnsuitedError("it reads a parameter through a view that was made beforehand")


class _RowsReader(Rows):
    def __init__(self, interceptor: Interceptor, members: int, rows: int) -> None:
        super().__init__(members, rows)
        self.interceptor: Interceptor | None = interceptor
        self.was_read = False
        self.refusal: RuntimeError | None = None  # the last one that was raised into C++

    def weights(
        self, directions: Directions, groups: list[Group], members: Sequence[int], empty: Empty
    ) -> list[Weight]:
        """Returns, for each of the groups' parameters, its weight for these members."""
        noise = _Noise(directions, groups, members, empty)
        sources = (Source(*pair, g.sigma) for g in groups for pair in zip(g.params, g.leaves))
        return [self._weight(source, directions, noise) for source in sources]

    def _weight(self, source: Source, directions: Directions, noise: _Noise) -> Weight:
        base, leaf = source.base, source.leaf
        if leaf in noise.kept_values:
            return self.weight_of(noise.kept_values[leaf], base)
        draw = functools.partial(noise.values, source)
        if not directions.has_factors(base):
            return _Drawn(self, base, draw)
        if not base.is_inference():
            base.requires_grad_()  # so that autocast casts it once, as it does the parameter
        kept = noise.kept_factors.get(leaf)
        return _LowRank(self, base, draw, lambda: kept or noise.factors(source))

    def function(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        if self.interceptor is None:
            raise RuntimeError(
                f"{stand_ins.name_of(func)} got a tensor that was derived from a parameter inside"
                " members(), and is valid only there; derive it again in each block"
            )
        self.was_read = True
        if func is F.linear and not kwargs and not self.interceptor.checks_every_operator:
            result = self._usual_linear(*args)
            if result is not None:
                return result
        return self.interceptor.answer(self, self.read, func, args, kwargs)

    def _usual_linear(self, x: Any, matrix: Any, bias: Any = None) -> Tensor | None:
        """Computes a layer whose parameters are all trained, or returns None for any other case.

        For a small policy, the general way takes longer than the product.
        """
        weight, shift = getattr(matrix, "zogx_weight", None), getattr(bias, "zogx_weight", None)
        if type(x) is not Tensor or not (
            weight and weight.reader is self and weight.base.ndim == 2
        ):
            return None
        if bias is not None and not (shift and shift.reader is self and shift.base.ndim == 1):
            return None
        try:
            return weight.linear(x, shift)
        except UnsuitedError as error:
            raise _refusal(F.linear, str(error)) from None

    def read(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        try:
            result = operators.thin(func, args, kwargs)
            if result is None and (rule := operators.HANDLERS.get(func)) and rule.by_rows:
                result = None if "out" in kwargs else rule.by_rows(self, func, *args, **kwargs)
        except UnsuitedError as error:
            raise _refusal(func, str(error)) from None
        if result is None:
            raise _refusal(func, "it uses a parameter in a way that has no form by rows")
        return result

    def operator(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        if stand_ins.reads_no_element(func):
            return stand_ins.on_bases(func, args, kwargs)
        self.refusal = _refusal(
            func, "it reads a parameter through a kept view, TorchScript or C++"
        )
        raise self.refusal


class RefusalError(RuntimeError):
    """A function cannot run inside members()."""


def _refusal(func: Any, reason: str) -> RuntimeError:
    return RefusalError(
        f"{stand_ins.name_of(func)} cannot run inside members(): {reason}. population.member()"
        " evaluates any model, one member at a time."
    )


class _BatchNormByMember(TorchFunctionMode):
    """Keeps the members' batch statistics apart, also in a layer with no trained parameter."""

    def __init__(self, reader: _RowsReader) -> None:
        super().__init__()
        self._reader = reader

    @signals.defers_interrupts
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_stand_in = any(issubclass(kind, StandIn) for kind in types)  # which gets there anyway
        if func is F.batch_norm and kwargs["training"] and not has_stand_in:
            return self._reader.read(func, args, kwargs)
        return func(*args, **kwargs)


class _Block:
    """One use of members(). It checks each model that is called for the first time."""

    def __init__(self, draw: Draw, members: range, rows: int, evaluator: Evaluator) -> None:
        self._draw, self._buffers = draw, evaluator.buffers
        self.interceptor = Interceptor(draw.params, draw.groups)
        self.reader = _RowsReader(self.interceptor, len(members), rows)
        self.modes = contextlib.ExitStack()
        self._has_batch_norm = False
        self._called: set[nn.Module] = set()

    def keep_statistics_apart(self) -> None:
        if self._buffers.has_batch_norm and not self._has_batch_norm:
            self._has_batch_norm = True
            self.modes.enter_context(_BatchNormByMember(self.reader))

    @signals.defers_interrupts
    def check(self, verified: set[int], model: nn.Module, args: Args, kwargs: Keywords) -> None:
        """Raises if a model that has a parameter outside of `verified` mixes up the members."""
        if model in self._called:
            return
        self._called.update(model.modules())
        self._buffers.add(model)
        self.keep_statistics_apart()
        trained = {id(param) for group in self._draw.groups for param in group.params}
        own = trained.intersection(map(id, model.parameters()))
        if own - verified and self.reader.members > 1:
            try:
                mixing.check(model, args, kwargs, self._draw, self.reader, self.interceptor)
            except BaseException:
                self._called.clear()  # so that a second try is checked too
                raise
            verified |= own


@contextlib.contextmanager
def in_one_batch(
    draw: Draw, members: range, rows: int, evaluator: Evaluator, verified: set[int]
) -> Iterator[None]:
    """The block of members(). It must be entered and left with Ctrl-C deferred."""
    block = _Block(draw, members, rows, evaluator)
    interceptor, reader = block.interceptor, block.reader
    # Blocks that start at different members must not repeat each other's draws.
    seed = (draw.torch_seed + members.start) % (1 << 64)
    with evaluator.scratch.lease() as lease, torch.no_grad():
        try:
            interceptor.assign(
                reader.weights(draw.directions, interceptor.groups, members, lease.empty)
            )
            with (
                evaluator.restoring_buffers(draw),
                random_state.forked(random_state.generators_for(draw.params), seed),
                interceptor.eagerly(reader, functools.partial(_Alias, reader), evaluator.warn_once),
                block.modes as modes,
            ):
                block.keep_statistics_apart()
                if not buffers.has_all(verified, draw.groups):
                    check = functools.partial(block.check, verified)
                    modes.enter_context(torch_private.before_module_calls(check))
                yield
                if not reader.was_read and members.stop > draw.directions.method.baseline:
                    raise RuntimeError(
                        "members() ended, and no torch operator read a trained parameter, so its"
                        " results are not the members'. Run the model that the optimizer was made"
                        " for, not a copy."
                    )
        except RuntimeError as error:
            if reader.refusal and str(reader.refusal) not in str(error):  # TorchScript drops it
                raise RuntimeError(str(reader.refusal)) from error
            raise
        finally:
            reader.interceptor = reader.refusal = None
            interceptor.close()
