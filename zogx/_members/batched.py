"""members(): many members in one ordinary batch, in which each has rows of its own."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from zogx._base import random_state
from zogx._members import operators, stacks, stand_ins
from zogx._members.addresses import Source
from zogx._members.by_rows import Rows, RowsWeight, UnsuitedError
from zogx._members.evaluator import Draw
from zogx._members.scratch import Lease, Scratch
from zogx._members.stand_ins import Args, Keywords, Weight
from zogx._members.watch import Watch, eager
from zogx._search.directions import Directions, Group

KEPT_BYTES = {"cpu": 1 << 30, "cuda": 4 << 30}  # of noise that is drawn once for the whole block


class _Noise:
    """The smallest parameters' noise is kept while it fits. The rest is drawn at each read."""

    def __init__(self, directions: Directions, watch: Watch, members: range, lease: Lease) -> None:
        self._directions, self._members = directions, members
        bases = [source.base for source in watch.sources]
        sizes = [len(members) * stacks.member_bytes(directions, base) for base in bases]
        groups, budget = watch.groups, KEPT_BYTES[bases[0].device.type]
        if sum(sizes) > budget:
            order = sorted(range(len(bases)), key=sizes.__getitem__)
            totals = itertools.accumulate(sizes[i] for i in order)
            kept = {bases[i] for i, total in zip(order, totals) if total <= budget}
            groups = stacks.select(groups, kept.__contains__)
        full = stacks.select(groups, lambda param: not directions.has_factors(param))
        thin = stacks.select(groups, directions.has_factors)
        self.kept_values = stacks.values(directions, full, members, lease)
        self.kept_factors = stacks.factors(directions, thin, members, lease)

    def values(self, source: Source, part: slice) -> Tensor:
        return self._draw(stacks.values, source, self._members[part])

    def factors(self, source: Source) -> tuple[Tensor, Tensor]:
        return self._draw(stacks.factors, source, self._members)

    def _draw(self, draw: Callable[..., Any], source: Source, members: range) -> Any:
        group = Group([source.base], [source.leaf], source.sigma)
        return draw(self._directions, [group], members, Lease([]))[source.leaf]


class _Drawn(RowsWeight):
    """Its members' values are too many to keep, so it goes through them a few at a time."""

    def __init__(self, reader: Rows, base: Tensor, draw: Callable[[slice], Tensor]) -> None:
        self.reader, self.base, self._draw = reader, base, draw

    def stacked(self) -> Tensor:
        return self._draw(slice(None))

    def parts(self) -> Iterator[tuple[slice, Tensor]]:
        step = max(stacks.CHUNK_BYTES[self.base.device.type] // max(self.base.nbytes, 1), 1)
        for start in range(0, self.reader.members, step):
            yield slice(start, start + step), self._draw(slice(start, start + step))

    def transposed(self) -> Weight:
        return _Drawn(self.reader, self.base.t(), lambda part: self._draw(part).mT)


class _Factored(_Drawn):
    """A member's matrix is ``base + left.T @ right``. Only elementwise uses build it."""

    def __init__(
        self,
        reader: Rows,
        base: Tensor,
        draw: Callable[[slice], Tensor],
        factors: Callable[[], tuple[Tensor, Tensor]],
    ) -> None:
        self.reader, self.base, self._draw, self._factors = reader, base, draw, factors

    def linear(self, x: Tensor, bias: Tensor | Weight | None) -> Tensor:
        x, shape = self.reader.vectors(x)
        left, right = self._factors()
        out = F.linear(x, self.base, None if isinstance(bias, Weight) else bias)
        _correct(out, torch.bmm(x, right.mT), left)
        if isinstance(bias, RowsWeight):
            out.add_(bias.aligned(2))
        return out.view(*shape, out.shape[2])

    def lookup(self, indices: Tensor) -> Tensor:
        indices, shape = self.reader.indices(indices)
        left, right = self._factors()
        out = F.embedding(indices, self.base)
        shares = left.gather(2, indices.long().unsqueeze(1).expand(-1, left.shape[1], -1))
        _correct(out, shares.mT, right)
        return out.view(*shape, out.shape[2])

    def transposed(self) -> Weight:
        return _Factored(
            self.reader, self.base.t(), lambda i: self._draw(i).mT, lambda: self._factors()[::-1]
        )

    def cast(self, dtype: torch.dtype) -> Weight:
        def factors() -> tuple[Tensor, Tensor]:
            left, right = self._factors()
            return left.to(dtype), right.to(dtype)

        return _Factored(
            self.reader, self.base.to(dtype), lambda i: self._draw(i).to(dtype), factors
        )


def _correct(out: Tensor, shares: Tensor, factor: Tensor) -> None:
    """out += shares @ factor"""
    if factor.dtype != out.dtype:  # under autocast
        factor = factor.to(out.dtype)
    (out.addcmul_ if factor.shape[1] == 1 else out.baddbmm_)(shares, factor)


class _Alias(RowsWeight):
    """A tensor that shares a parameter's memory, and was made before the block."""

    def stacked(self) -> NoReturn:
        raise UnsuitedError("it reads a parameter through a view that was made beforehand")


class _RowsReader(Rows):
    def __init__(self, watch: Watch, members: int, rows: int) -> None:
        super().__init__(members, rows)
        self.watch: Watch | None = watch
        self.was_read = False
        self.refusal: RuntimeError | None = None  # the last one that was raised into C++

    def weight(self, source: Source, directions: Directions, noise: _Noise) -> Weight:
        base, leaf = source.base, source.leaf
        if leaf in noise.kept_values:
            return self.weight_of(noise.kept_values[leaf], base)
        draw = functools.partial(noise.values, source)
        if not directions.has_factors(base):
            return _Drawn(self, base, draw)
        if not base.is_inference():
            base.requires_grad_()  # so that autocast casts it once, as it does the parameter
        kept = noise.kept_factors.get(leaf)
        return _Factored(self, base, draw, lambda: kept or noise.factors(source))

    def function(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        if self.watch is None:
            raise RuntimeError(
                f"{stand_ins.name_of(func)} got a tensor that was derived from a parameter inside"
                " members(), and is valid only there; derive it again in each block"
            )
        self.was_read = True
        return self.watch.answer(self, self._read, func, args, kwargs)

    def _read(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        try:
            result = operators.thin(func, args, kwargs)
            if result is None and (rule := operators.RULES.get(func)) and rule.by_rows:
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


@contextlib.contextmanager
def in_one_batch(draw: Draw, members: range, rows: int, scratch: Scratch) -> Iterator[None]:
    """It is entered and left under shelter from Ctrl-C."""
    watch = Watch(draw.params, draw.groups)
    reader = _RowsReader(watch, len(members), rows)
    # Blocks that start at different members must not repeat each other's draws.
    seed = (draw.torch_seed + members.start) % (1 << 64)
    with scratch.lease() as lease, torch.no_grad():
        try:
            noise = _Noise(draw.directions, watch, members, lease)
            watch.assign([reader.weight(s, draw.directions, noise) for s in watch.sources])
            with (
                random_state.forked(random_state.generators_for(draw.params), seed),
                eager,
                watch.watching(reader, functools.partial(_Alias, reader)),
            ):
                yield
        except RuntimeError as error:
            if reader.refusal and str(reader.refusal) not in str(error):  # TorchScript drops it
                raise RuntimeError(str(reader.refusal)) from error
            raise
        finally:
            reader.watch = reader.refusal = None
            watch.close()
    if not reader.was_read:
        warnings.warn(
            "members() ended, and no torch operator read a trained parameter, so all members gave"
            " the same result. Run the model that the optimizer was made for, not a copy.",
            RuntimeWarning,
            stacklevel=2,
        )
