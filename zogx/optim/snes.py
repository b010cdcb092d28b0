"""The separable natural evolution strategy."""

from __future__ import annotations

import math

from torch import Tensor

from zogx.optim.strategy import (
    Coefficients,
    Part,
    Strategy,
    StrategyOptimizer,
    by_ranking,
    log_weights,
    size_of,
)


class _Snes(Strategy):
    name, method = "SNES", "naive"

    def coefficients(self, losses: Tensor) -> Coefficients:
        count = len(losses)
        weights = by_ranking(losses.tolist(), log_weights(count, count / 2 + 1))
        mean = weights[0] if losses.min() == losses.max() else 1 / count
        utilities = [weight - mean for weight in weights]
        return utilities, utilities

    def advance(self, parts: list[Part], coefficients: Coefficients, step: int) -> None:
        size = size_of(parts)
        rate = (3 + math.log(size)) / (5 * math.sqrt(size))
        for part in parts:
            part.move(part["sigma"] * part.first)
            part.scale_sigma((part.second * (rate / 2)).exp_())  # the utilities add up to zero


class SNES(StrategyOptimizer):
    """The separable natural evolution strategy (Wierstra et al. 2014), with no rate to choose.

    The M members are x + sigma z_i, numbered from the best. With n elements in all, a step is::

        w_i = max(0, ln(M / 2 + 1) - ln i),  u_i = w_i / sum(w) - 1 / M
        x = x + sigma sum(u_i z_i)
        sigma = sigma exp((3 + ln n) / (10 sqrt(n)) * sum(u_i (z_i**2 - 1)))

    Args:
        sigma: The first size of a perturbation, as for :class:`PGPE`.
        num_samples: The number of members. By default, 4 + 3 ln n, rounded down.

    It takes the same keywords of :class:`SGD` as :class:`PGPE` does.

    Example:
        >>> x = torch.nn.Parameter(torch.ones(3))
        >>> optimizer = zogx.optim.SNES([x], sigma=1.0, seed=0)
        >>> for _ in range(200):
        ...     loss = optimizer.step(lambda: x.square().sum())
        >>> bool(x.abs().max() < 1e-4), bool(optimizer.state[x]["sigma"].max() < 1e-4)
        (True, True)
    """

    _algorithm = _Snes
