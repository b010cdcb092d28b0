"""Rewrites of products, and of the linear algebra of small matrices, in simpler operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zogx.control.draws import require


def _distances(a: Tensor, b: Tensor, p: float = 2, compute_mode: Any = None) -> Tensor:
    return torch.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], p, -1)


def _cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


def _add_product(x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    beta, alpha = (beta, alpha) if x.is_floating_point() else (int(beta), int(alpha))
    product = a @ b if alpha == 1 else a @ b * alpha
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


def _eliminate(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gauss-Jordan with partial pivoting. Returns the solution, the pivots and the swaps' sign."""
    size, outer = a.shape[-1], torch.broadcast_tensors(a[..., :0], b[..., :0])[0].shape[:-1]
    rows = list(torch.cat([x.expand(*outer, -1) for x in (a, b)], -1).unbind(-2))
    sign, pivots = torch.ones_like(rows[0][..., :1]), []
    for i in range(size):
        for j in range(i + 1, size):
            swaps = rows[j][..., :1].abs() > rows[i][..., :1].abs()
            rows[i], rows[j] = rows[j].where(swaps, rows[i]), rows[i].where(swaps, rows[j])
            sign = (-sign).where(swaps, sign)
        pivots.append(pivot := rows[i][..., :1])
        unit = rows[i][..., 1:] / pivot.where(pivot != 0, 1)
        rows = [unit if j == i else x[..., 1:] - x[..., :1] * unit for j, x in enumerate(rows)]
    return torch.stack(rows, -2), torch.cat(pivots, -1), sign[..., 0]


def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = True) -> Tensor:
    """A singular matrix fails the kernel's check even without `check_errors`."""
    if not left:
        return _solve(a.mT, b.mT).mT
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    solution, pivots, _ = _eliminate(a, b[..., None] if is_vector else b)
    require(pivots != 0, "a matrix is singular")
    return solution[..., 0] if is_vector else solution


def _inverse(a: Tensor, check_errors: bool = True) -> Tensor:
    return _solve(a, torch.eye(a.shape[-1], dtype=a.dtype, device=a.device).expand_as(a))


def _with_info(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda a, *args, **how: (function(a, *args, **how), torch.zeros_like(a[..., 0, 0]))


def _determinant(a: Tensor) -> Tensor:
    _, pivots, sign = _eliminate(a, a[..., :0])
    return pivots.prod(-1) * sign


def _sign_and_log_determinant(a: Tensor) -> tuple[Tensor, Tensor]:
    _, pivots, sign = _eliminate(a, a[..., :0])
    return pivots.sign().prod(-1) * sign, pivots.abs().log().sum(-1)


def _cholesky(a: Tensor, upper: bool = False, check_errors: bool = True) -> Tensor:
    """A matrix that is not positive definite fails the kernel's check."""
    rest, columns = a.mT if upper else a, []
    for done in range(a.shape[-1]):
        require(rest[..., 0, 0] > 0, "a matrix is not positive definite")
        root = rest[..., :1, 0].sqrt()
        below = rest[..., 1:, 0] / root
        columns.append(torch.cat([root.new_zeros(*root.shape[:-1], done), root, below], -1))
        rest = rest[..., 1:, 1:] - below[..., :, None] * below[..., None, :]
    return torch.stack(columns, -2 if upper else -1)


def _solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return _solve_triangular(a.mT, b.mT, not upper, True, unitriangular).mT
    if upper:
        return _solve_triangular(a.flip(-2, -1), b.flip(-2), False, True, unitriangular).flip(-2)
    rows = []
    for i in range(a.shape[-1]):
        rows.append(
            b[..., :1, :] / (torch.ones_like(a) if unitriangular else a)[..., i, i, None, None]
        )
        b = b[..., 1:, :] - a[..., i + 1 :, i, None] * rows[-1]
    return torch.cat(rows, -2)


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return _solve_triangular(lower.mT, _solve_triangular(lower, b, False), True)


REWRITES: dict[str, Callable[..., Any]] = {
    "cdist": _distances,
    "linalg_cross": _cross,
    "mm": lambda a, b: torch.bmm(a[None], b[None]),
    "mv": lambda a, b: torch.mm(a, b[:, None]),
    "dot": lambda a, b: (a * b).sum(),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_product),
    "linalg_solve": _solve,
    "linalg_solve_ex": _with_info(_solve),
    "linalg_inv": _inverse,
    "linalg_inv_ex": _with_info(_inverse),
    "linalg_det": _determinant,
    "linalg_slogdet": _sign_and_log_determinant,
    "linalg_cholesky": _cholesky,
    "linalg_cholesky_ex": _with_info(_cholesky),
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
}
