"""Products with the matrices `base + left.T @ right` of many members, without building them.

The factors are [member, rank, length]. Inputs have the members on axis 0, or one entry for all.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Factored(NamedTuple):
    """The members' matrices."""

    base: Tensor
    left: Tensor
    right: Tensor
    in_place: bool = True  # False rounds the correction before it is added

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ matrix.T + bias`, where x is [member, vector, element] and all share the bias."""
        columns = self.right.mT
        shares = torch.bmm(x, columns) if len(x) == len(columns) else x[0] @ columns
        return self._plus_product(F.linear(x, self.base, bias), shares, self.left)

    def lookup(self, indices: Tensor) -> Tensor:
        """The rows of each member's matrix, where the indices are [member, index]."""
        rows = F.embedding(indices, self.base)  # first, since it checks their range
        places = indices.long().unsqueeze(1).expand(*self.left.shape[:2], -1)
        return self._plus_product(rows, self.left.gather(2, places).mT, self.right)

    def _plus_product(self, total: Tensor, shares: Tensor, factor: Tensor) -> Tensor:
        """`total + shares @ factor`, in place where each member has a total of its own."""
        if factor.dtype != total.dtype:  # under autocast
            factor = factor.to(total.dtype)
        if len(total) != len(factor) or not self.in_place:
            return total + shares @ factor
        return (total.addcmul_ if factor.shape[1] == 1 else total.baddbmm_)(shares, factor)
