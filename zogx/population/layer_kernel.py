"""The kernel for many members' small linear layers, and where it is quicker than `torch.bmm`."""

from __future__ import annotations

import torch
from torch import Tensor

from zogx import kernels  # noqa: F401  (it loads the operator)

_MOST_ROWS, _MOST_WEIGHTS = 16, 128 * 128  # for each member

# From (x, weight, bias or None) to bmm(x, weight) + bias.
apply = torch.ops.zogx.layer.default


def suits(x: Tensor, weight: Tensor) -> bool:
    """Takes [member, row, input] and [member, input, output].

    The number of members plays no part, so a member's result does not depend on the ranks.
    """
    _, inputs, outputs = weight.shape
    is_small = x.shape[1] <= _MOST_ROWS and inputs * outputs <= _MOST_WEIGHTS
    return is_small and x.dtype == weight.dtype == torch.float32


def laid_out(stack: Tensor) -> Tensor:
    """Makes the longer axis of the members' matrices contiguous, as the kernel reads them.

    A square one gets its first axis contiguous, which in a `Linear` is the outputs'. Anything but
    a small matrix is returned as it is.
    """
    if stack.ndim != 3 or stack[0].numel() > _MOST_WEIGHTS:
        return stack
    return stack.mT.contiguous().mT if stack.shape[1] >= stack.shape[2] else stack.contiguous()
