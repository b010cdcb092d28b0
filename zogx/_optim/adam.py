"""Zero-order Adam."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from zogx._optim.optimizer import Optimizer, with_shared_keywords
from zogx._update.fused import FusedUpdater
from zogx._update.rules import AdamRule


class Adam(Optimizer):
    """Adam on a zero-order estimate. It decays weights as ``torch.optim.AdamW`` does.

    With the estimate g of :class:`SGD`, and ``betas`` = (b1, b2), a parameter's step t is::

        m = b1 m + (1 - b1) g
        v = b2 v + (1 - b2) g**2
        x = (1 - lr weight_decay) x - lr (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t)) + eps)

    ``betas`` and ``eps`` are torch's, and all other arguments are those of :class:`SGD`. The
    moments of bf16 and fp16 parameters are fp32.

    Example:
        >>> x = torch.nn.Parameter(torch.zeros(3))
        >>> optimizer = zogx.optim.Adam([x], lr=0.1, sigma=0.3, num_samples=32, seed=0)
        >>> for _ in range(100):
        ...     loss = optimizer.step(lambda: (x.round() - 2).abs().sum())
        >>> x.detach().round()
        tensor([2., 2., 2.])
    """

    def _updater(self) -> FusedUpdater:
        return FusedUpdater(AdamRule)

    @with_shared_keywords()
    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        *,
        sigma: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **keywords: Any,
    ) -> None:
        defaults = {"lr": lr, "sigma": sigma, "betas": betas, "eps": eps}
        super().__init__(params, {**defaults, "weight_decay": weight_decay}, **keywords)
