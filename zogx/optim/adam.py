"""Zero-order Adam."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from zogx._utils import checks
from zogx.kernels import Kernel, RuleId
from zogx.optim.algorithm import Settings
from zogx.optim.fused import FusedAlgorithm
from zogx.optim.optimizer import Optimizer, with_shared_keywords


class AdamAlgorithm(FusedAlgorithm):
    name = "Adam"
    largest_gradient, largest_fp64_gradient = 1e19, 1e153  # since it squares them

    def settings(self, group: Settings) -> dict[str, Any]:
        own: dict[str, Any] = {
            name: checks.setting(name, group[name]) for name in ("lr", "weight_decay")
        }
        betas = group["betas"]
        if not isinstance(betas, (tuple, Sequence)) or len(betas) != 2:
            raise TypeError(f"betas must be a pair of numbers, but is {checks.describe(betas)}")
        own["betas"] = _beta("betas[0]", betas[0]), _beta("betas[1]", betas[1])
        own["eps"] = checks.setting("eps", group["eps"], or_zero=False)
        return own | super().settings(group)

    def state_names(self, group: Settings) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def kernel(self, settings: Settings, step: int) -> Kernel:
        lr, (first, second) = settings["lr"], settings["betas"]
        rate, correction = lr / (1 - _power(first, step)), math.sqrt(1 - _power(second, step))
        shrink = 1 - lr * settings["weight_decay"]
        return Kernel(RuleId.ADAM, [rate, shrink, first, second, 1 / correction, settings["eps"]])


def _beta(name: str, value: Any) -> float:
    if (number := checks.setting(name, value)) >= 1:
        raise ValueError(f"{name} is {number}; it must be below 1")
    return number


def _power(base: float, exponent: int) -> float:
    """base ** exponent by squaring, since pow's last bit depends on the C library."""
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base, exponent = base * base, exponent >> 1
    return result


class Adam(Optimizer):
    """Adam on a zero-order estimate. It decays weights as ``torch.optim.AdamW`` does.

    With the estimate g of :class:`SGD`, and ``betas`` = (b1, b2), a parameter's step t is::

        m = b1 m + (1 - b1) g
        v = b2 v + (1 - b2) g**2
        x = (1 - lr weight_decay) x - lr (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t)) + eps)

    ``betas`` and ``eps`` are torch's, and the other arguments are those of :class:`SGD`, without
    ``momentum``. The moments of bf16 and fp16 parameters are fp32.

    Example:
        >>> x = torch.nn.Parameter(torch.zeros(3))
        >>> optimizer = zogx.optim.Adam([x], lr=0.1, sigma=0.3, num_samples=32, seed=0)
        >>> for _ in range(100):
        ...     loss = optimizer.step(lambda: (x.round() - 2).abs().sum())
        >>> x.detach().round()
        tensor([2., 2., 2.])
    """

    _algorithm = AdamAlgorithm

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
