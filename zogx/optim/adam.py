"""Zero-order Adam."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

from zogx._utils import checks
from zogx.directions import Options
from zogx.kernels import Kernel, RuleId, library
from zogx.optim.inputs import Settings
from zogx.optim.sgd import FusedOptimizer


class Adam(FusedOptimizer):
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

    _name = "Adam"
    _largest_gradient, _largest_fp64_gradient = 1e19, 1e153  # since it squares them

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        *,
        sigma: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        num_samples: int = 1,
        method: str = "antithetic",
        distribution: str = "normal",
        seed: int | None = None,
        maximize: bool = False,
        nonfinite: str = "raise",
        top: int | None = None,
        shaping: str | None = None,
        memory: str = "copy",
        low_rank: int | None = None,
        process_group: Any = None,
        parallel: str = "members",
        log: str | os.PathLike[str] | None = None,
        bounds: tuple[Any, Any] | None = None,
    ) -> None:
        defaults = {"lr": lr, "sigma": sigma, "betas": betas, "eps": eps}
        defaults["weight_decay"] = weight_decay
        options = Options(
            num_samples, method, distribution, maximize, nonfinite, top, shaping, low_rank
        )
        super().__init__(
            params, defaults, options, seed, memory, process_group, parallel, bounds, log
        )

    @staticmethod
    def _settings(group: Settings) -> dict[str, Any]:
        betas = group["betas"]
        if not isinstance(betas, (tuple, Sequence)) or len(betas) != 2:
            raise TypeError(f"betas must be a pair of numbers, but is {checks.describe(betas)}")
        return {
            "lr": checks.setting("lr", group["lr"]),
            "weight_decay": checks.setting("weight_decay", group["weight_decay"]),
            "betas": (_beta("betas[0]", betas[0]), _beta("betas[1]", betas[1])),
            "eps": checks.setting("eps", group["eps"], or_zero=False),
            "sigma": checks.setting("sigma", group["sigma"], or_zero=False),
        }

    @staticmethod
    def _state_names(group: Settings) -> Sequence[str]:
        return "exp_avg", "exp_avg_sq"

    @staticmethod
    def _kernel(settings: Settings, step: int) -> Kernel:
        beta1, beta2 = settings["betas"]
        rate = settings["lr"] / (1 - library.power(beta1, step))
        correction = math.sqrt(1 - library.power(beta2, step))
        shrink = 1 - settings["lr"] * settings["weight_decay"]
        return Kernel(RuleId.ADAM, [rate, shrink, beta1, beta2, 1 / correction, settings["eps"]])


def _beta(name: str, value: Any) -> float:
    if (number := checks.setting(name, value)) >= 1:
        raise ValueError(f"{name} is {number}; it must be below 1")
    return number
