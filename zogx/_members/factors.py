"""Products with the matrices `base + left.T @ right` of many members, without building them.

The factors are [member, rank, length]. Inputs have the members on axis 0, or one entry for all.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, base: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ matrix.T + bias`, where x is [member, vector, element] and all share the bias."""
    shares = torch.bmm(x, right.mT) if len(x) == len(right) else x[0] @ right.mT
    return _plus_product(F.linear(x, base, bias), shares, left)


def lookup(indices: Tensor, base: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The rows of each member's matrix, where the indices are [member, index]."""
    rows = F.embedding(indices, base)  # first, since it checks their range
    shares = left.gather(2, indices.long().unsqueeze(1).expand(*left.shape[:2], -1))
    return _plus_product(rows, shares.mT, right)


def _plus_product(total: Tensor, shares: Tensor, factor: Tensor) -> Tensor:
    """`total + shares @ factor`, in place where each member has a total of its own."""
    if factor.dtype != total.dtype:  # under autocast
        factor = factor.to(total.dtype)
    if len(total) != len(factor):
        return total + shares @ factor
    return (total.addcmul_ if factor.shape[1] == 1 else total.baddbmm_)(shares, factor)
