"""Low-rank members under vmap: one shared product, plus a thin correction for each member."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zogx._base import torch_private
from zogx._base.torch_private import functorch, pytree
from zogx._members.scratch import Lease
from zogx._search.directions import Directions, Group
from zogx._search.low_rank import LowRankDirections


def member_factors(
    directions: Directions, groups: Sequence[Group], members: range, lease: Lease
) -> list[Tensor]:
    """For each matrix, a left and a right factor whose product is its change, by member."""
    factors: list[Tensor] = []
    for params, leaves, sigma in groups:
        assert isinstance(directions, LowRankDirections)
        for matrix, leaf in zip(params, leaves):
            shapes = [(len(members), directions.low_rank, length) for length in matrix.shape]
            left, right = (lease.empty(shape, torch.float32, matrix.device) for shape in shapes)
            directions.write_member_factors(left, right, leaf, sigma, members.start)
            factors += left.to(matrix.dtype), right.to(matrix.dtype)
    return factors


class Matrix(Tensor):
    """Stands for ``base + left.T @ right``. Only functions that have no thin form build it."""

    base: Tensor
    left: Tensor
    right: Tensor
    on_build: Callable[[int], None]  # is told the bytes that each member is about to take

    @staticmethod
    def __new__(
        cls: type[Matrix],
        base: Tensor,
        left: Tensor,
        right: Tensor,
        on_build: Callable[[int], None],
    ) -> Matrix:
        self = torch_private.make_wrapper(
            cls, base.shape, base.stride(), dtype=base.dtype, device=base.device
        )
        self.base, self.left, self.right, self.on_build = base, left, right, on_build
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTS:
            return func(args[0].base, *args[1:], **kwargs)
        if func in _THIN and (result := _THIN[func](*args, **kwargs)) is not None:
            return result
        if func in _CASTS and isinstance(args[0], Matrix):
            others = pytree.tree_map_only(Matrix, lambda m: m.base, args[1:])
            if func(args[0].base, *others, **kwargs) is args[0].base:
                return args[0]
        args, kwargs = pytree.tree_map_only(Matrix, _built, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"{func} got a low-rank weight by a way around Python, as in TorchScript; evaluate this"
            " model with population.member()"
        )


def _built(m: Matrix) -> Tensor:
    m.on_build(2 * m.base.nbytes)  # the product, and the sum
    return m.base + m.left.t() @ m.right


def _transposed(m: Matrix, dim0: int = 0, dim1: int = 1) -> Matrix | None:
    return Matrix(m.base.t(), m.right, m.left, m.on_build) if (dim0 - dim1) % 2 else None


def _corrected(total: Tensor, shares: Tensor, factor: Tensor) -> Tensor:
    """total + shares @ factor, in place where each member has a total of its own."""
    level = functorch.maybe_get_level(factor)
    if len(factor) > 1 or not (
        level == functorch.maybe_get_level(total) == functorch.current_level()
    ):
        return total + shares @ factor
    # At rank 1 it is one pass, for which vmap has no rule.
    out, own, row = (_members_first(tensor, level) for tensor in (total, shares, factor))
    out.addcmul_(own, row.view(len(row), *[1] * (out.ndim - 2), -1))
    return total


def _members_first(tensor: Tensor, level: int) -> Tensor:
    plain, axis = torch_private.unwrap_batched(tensor, level)
    return plain.movedim(axis, 0) if axis else plain


def _is_plain(*values: Any) -> bool:
    return not any(isinstance(value, Matrix) for value in values)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not isinstance(weight, Matrix) or not _is_plain(input, bias):
        return None
    shares = F.linear(input, weight.right)
    out = _corrected(F.linear(input, weight.base), shares, weight.left)
    return out if bias is None else out.add_(bias)


def _matmul(input: Tensor, other: Tensor, **keywords: Any) -> Tensor | None:
    if keywords or isinstance(input, Matrix) == isinstance(other, Matrix):
        return None
    if isinstance(other, Matrix):
        return _linear(input, other.t())
    product = _linear(other.mT if other.ndim > 1 else other, input)
    return product.mT if product is not None and other.ndim > 1 else product


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **keywords: Any) -> Tensor | None:
    product = _matmul(mat1, mat2, **keywords) if _is_plain(input) else None
    return None if product is None else product.add_(input)


def _embedding(input: Tensor, weight: Matrix, **keywords: Any) -> Tensor | None:
    if keywords.get("max_norm") is not None:
        return None
    shares = F.embedding(input, weight.left.t())
    return _corrected(F.embedding(input, weight.base), shares, weight.right)


_THIN: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    **dict.fromkeys((torch.addmm, Tensor.addmm), _addmm),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm), _matmul),
    **dict.fromkeys((torch.t, Tensor.t, torch.transpose, Tensor.transpose), _transposed),
    **{getattr(Tensor, name).__get__: _transposed for name in ("T", "mT")},
    Tensor.detach: lambda m: m,
}
_CASTS = {Tensor.to, Tensor.type_as, Tensor.float, Tensor.contiguous}  # which often do nothing
_FACTS = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "requires_grad")
    ),
}
