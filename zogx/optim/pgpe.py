"""Parameter-exploring policy gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from zogx._utils import checks
from zogx.optim.algorithm import Settings
from zogx.optim.optimizer import with_shared_keywords
from zogx.optim.strategy import (
    REFUSED,
    Coefficients,
    Part,
    Strategy,
    StrategyOptimizer,
    squared_norm,
)


class _Pgpe(Strategy):
    name, method, vectors = "PGPE", "antithetic", ("velocity",)

    def settings(self, group: Settings) -> dict[str, Any]:
        own = {name: checks.setting(name, group[name]) for name in ("lr", "sigma_lr", "momentum")}
        if group["max_speed"] is None:
            return own | {"max_speed": 2 * own["lr"]}
        return own | {"max_speed": checks.setting("max_speed", group["max_speed"], or_zero=False)}

    def coefficients(self, losses: Tensor) -> Coefficients:
        count = len(losses)
        _, places, ties = losses.unique(return_inverse=True, return_counts=True)
        # Twice each centred rank's numerator, so that ties are shared exactly.
        a, b = (count + ties - 2 * ties.cumsum(0)).double()[places].view(-1, 2).unbind(1)
        divisor = 2 * (count - 1) * count
        return ((a - b) / divisor).tolist(), ((a + b) / divisor).tolist()

    def advance(self, parts: list[Part], coefficients: Coefficients, step: int) -> None:
        gradients = [part["sigma"] * part.first for part in parts]
        length = math.sqrt(squared_norm(*gradients)) or math.inf
        velocities, squared_share = [], 0.0
        for part, gradient in zip(parts, gradients):
            lr, momentum, limit = (part.settings[name] for name in ("lr", "momentum", "max_speed"))
            velocity = part["velocity"] * momentum + gradient / length * lr
            velocities.append(velocity if limit else velocity * 0)
            squared_share += squared_norm(velocity) / limit / limit if limit else 0
        for part, velocity in zip(parts, velocities):
            part.after["velocity"] = velocity / max(math.sqrt(squared_share), 1)
            part.move(part.after["velocity"])
            # The centred ranks add up to zero, so the -1 of z**2 - 1 drops out.
            change = part.second * part.settings["sigma_lr"]
            part.scale_sigma(change.clamp_(-0.2, 0.2) + 1)


class PGPE(StrategyOptimizer):
    """Parameter-exploring policy gradients, with the ClipUp rule. It suits noisy returns.

    It is from Sehnke et al. 2010, and ClipUp from Toklu et al. 2020.

    The members are x + sigma z_k and x - sigma z_k. With their centred ranks u+ and u-, which run
    from 1/2 for the best to -1/2, a step is::

        g = mean((u+ - u-) / 2 * sigma z_k)
        v = momentum v + lr g / |g|, shortened to max_speed
        x = x + v
        sigma = sigma (1 + clip(sigma_lr mean((u+ + u-) / 2 * (z_k**2 - 1)), -0.2, 0.2))

    Args:
        lr: The length of a step, before momentum.
        sigma: The first size of a perturbation: a number, or a tensor that broadcasts to the
            group's parameters. The present one is ``optimizer.state[p]["sigma"]``.
        max_speed: The greatest length of a step. By default, twice ``lr``.
        num_samples: The number of pairs.

    It shares the keywords of :class:`SGD` from ``distribution`` on, except ``top``, ``shaping``,
    ``low_rank`` and ``log``.

    Example:
        >>> x = torch.nn.Parameter(torch.ones(3))
        >>> optimizer = zogx.optim.PGPE([x], lr=0.02, sigma=0.1, num_samples=16, seed=0)
        >>> for _ in range(200):
        ...     loss = optimizer.step(lambda: x.square().sum())
        >>> bool(x.abs().max() < 0.1)
        True
    """

    _algorithm = _Pgpe

    @with_shared_keywords(but=REFUSED)
    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        *,
        sigma: float | Tensor,
        sigma_lr: float = 0.1,
        momentum: float = 0.9,
        max_speed: float | None = None,
        num_samples: int,
        **keywords: Any,
    ) -> None:
        defaults = {"lr": lr, "sigma": sigma, "sigma_lr": sigma_lr, "momentum": momentum}
        self._set_up(params, {**defaults, "max_speed": max_speed}, num_samples, keywords)
