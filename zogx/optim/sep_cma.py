"""CMA-ES with a diagonal covariance."""

from __future__ import annotations

import math

from torch import Tensor

from zogx.optim.strategy import (
    LARGEST_EXPONENT,
    Coefficients,
    Part,
    Strategy,
    StrategyOptimizer,
    by_ranking,
    log_weights,
    size_of,
    squared_norm,
)


class _SepCma(Strategy):
    """Separable CMA-ES. It stores sigma = s * sqrt(C), p_s and p_c / sqrt(C), not s and C."""

    name, method, vectors = "SepCMA", "naive", ("sigma_path", "covariance_path")

    def coefficients(self, losses: Tensor) -> Coefficients:
        weights = by_ranking(losses.tolist(), log_weights(len(losses), (len(losses) + 1) / 2))
        return weights, weights

    def advance(self, parts: list[Part], coefficients: Coefficients, step: int) -> None:
        n, weights = size_of(parts), coefficients[0]
        mu = 1 / math.fsum(w * w for w in log_weights(len(weights), (len(weights) + 1) / 2))
        # It differs from mu only where members tie, and keeps sigma from shrinking on a plateau.
        actual = 1 / math.fsum(w * w for w in weights)
        c_s = (mu + 2) / (n + mu + 5)
        d_s = 1 + c_s + 2 * max(0, math.sqrt((mu - 1) / (n + 1)) - 1)
        c_1 = 1 / (n + 2 * math.sqrt(n) + mu / n)
        c_mu = min(1 - c_1, (0.25 + mu + 1 / mu - 2) / (n + 4 * math.sqrt(n) + mu / 2))
        c_c = (1 + 1 / n + mu / n) / (math.sqrt(n) + 1 / n + 2 * mu / n)
        chi = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n * n))

        squared = 0.0
        for part in parts:
            part.move(part["sigma"] * part.first)
            if part.blocked is not None:
                # Clipped members did not move, and their noise would make sigma grow without end.
                part.first, part.second = part.first * ~part.blocked, part.second * ~part.blocked
                squared += int(part.blocked.sum())  # what those elements would add by chance
            path = part["sigma_path"] * (1 - c_s) + part.first * math.sqrt(c_s * (2 - c_s) * actual)
            part.after["sigma_path"] = path
            squared += squared_norm(path)
        length = math.sqrt(squared)
        growth = math.exp(min(c_s / d_s * (length / chi - 1), LARGEST_EXPONENT))
        h = length / math.sqrt(1 - (1 - c_s) ** (2 * step)) < (1.4 + 2 / (n + 1)) * chi

        kept = max(1 - c_1 - c_mu + c_1 * (1 - h) * c_c * (2 - c_c), 1e-30)
        for part in parts:
            path = part["covariance_path"] * (1 - c_c)
            path += part.first * (h * math.sqrt(c_c * (2 - c_c) * actual))
            factor = (path * path * c_1 + part.second * c_mu + kept).sqrt_()
            part.after["covariance_path"] = path / factor
            part.scale_sigma(factor * growth)


class SepCMA(StrategyOptimizer):
    """CMA-ES with a diagonal covariance (Ros and Hansen 2008), with no rate to choose.

    The members are x + sigma z_i, with sigma = s sqrt(C). The better half has weights w_i that fall
    with the logarithm of their place, and mu is 1 / sum(w**2). A step is::

        z = sum(w_i z_i),  x = x + sigma z
        p_s = (1 - c_s) p_s + sqrt(c_s (2 - c_s) mu) z
        p_c = (1 - c_c) p_c + sqrt(c_c (2 - c_c) mu) sqrt(C) z, unless p_s is very long
        C = (1 - c_1 - c_mu) C + c_1 p_c**2 + c_mu C sum(w_i z_i**2)
        s = s exp(c_s / d_s (|p_s| / E|z_i| - 1))

    c_1, c_mu and c_c are those that pycma uses for a diagonal. c_s is (mu + 2) / (n + mu + 5) for n
    elements, and d_s about 1 + c_s, at any size. The arguments are those of :class:`SNES`.

    Example:
        >>> x = torch.nn.Parameter(torch.ones(3))
        >>> optimizer = zogx.optim.SepCMA([x], sigma=1.0, seed=0)
        >>> for _ in range(200):
        ...     loss = optimizer.step(lambda: x.square() @ torch.tensor([1.0, 1e3, 1e6]))
        >>> bool(x.abs().max() < 1e-4)
        True
    """

    _algorithm = _SepCma
