"""PGPE, SNES and separable CMA-ES. The optimizers' docstrings have their formulas."""

from __future__ import annotations

import functools
import math

from zogx._base import checks
from zogx._update.adaptive import Coefficients, Part, Strategy, by_ranking, squared_norm
from zogx._update.updater import Settings

_LARGEST_EXPONENT = 40.0  # of one step's factor, which float32 then still holds


def default_members(size: int) -> int:
    return 4 + int(3 * math.log(max(size, 1)))


def _size(parts: list[Part]) -> int:
    return max(sum(part.first.numel() for part in parts), 1)


@functools.lru_cache(16)
def _log_weights(count: int, middle: float) -> list[float]:
    """Falling as ln(middle) - ln(i) to zero, with a sum of 1."""
    weights = [max(math.log(middle) - math.log(i), 0.0) for i in range(1, count + 1)]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


class Pgpe(Strategy):
    name, method, vectors = "PGPE", "antithetic", ("velocity",)

    def check(self, group: Settings) -> None:
        super().check(group)
        for name in ("lr", "sigma_lr", "momentum"):
            checks.setting(name, group[name])
        if group["max_speed"] is not None:
            checks.setting("max_speed", group["max_speed"], or_zero=False)

    def coefficients(self, losses: list[float]) -> Coefficients:
        count = len(losses)
        # Twice each centred rank's numerator, so that ties are shared exactly.
        ranks = by_ranking(losses, range(count - 1, -count, -2))
        pairs, divisor = list(zip(ranks[::2], ranks[1::2])), 2 * (count - 1) * count
        return [(a - b) / divisor for a, b in pairs], [(a + b) / divisor for a, b in pairs]

    def advance(self, parts: list[Part], coefficients: Coefficients, step: int) -> None:
        gradients = [part["sigma"] * part.first for part in parts]
        length = math.sqrt(squared_norm(*gradients)) or math.inf
        velocities, squared_share = [], 0.0
        for part, gradient in zip(parts, gradients):
            lr, momentum = float(part.settings["lr"]), float(part.settings["momentum"])
            limit = float(part.settings["max_speed"] or 2 * lr)
            velocity = part["velocity"] * momentum + gradient / length * lr
            velocities.append(velocity if limit else velocity * 0)
            squared_share += squared_norm(velocity) / limit / limit if limit else 0
        for part, velocity in zip(parts, velocities):
            part.after["velocity"] = velocity / max(math.sqrt(squared_share), 1)
            part.move(part.after["velocity"])
            # The centred ranks add up to zero, so the -1 of z**2 - 1 drops out.
            change = part.second * float(part.settings["sigma_lr"])
            part.scale_sigma(change.clamp_(-0.2, 0.2) + 1)


class Snes(Strategy):
    name, method = "SNES", "naive"

    def coefficients(self, losses: list[float]) -> Coefficients:
        count = len(losses)
        weights = by_ranking(losses, _log_weights(count, count / 2 + 1))
        mean = weights[0] if min(losses) == max(losses) else 1 / count
        utilities = [weight - mean for weight in weights]
        return utilities, utilities

    def advance(self, parts: list[Part], coefficients: Coefficients, step: int) -> None:
        size = _size(parts)
        rate = (3 + math.log(size)) / (5 * math.sqrt(size))
        for part in parts:
            part.move(part["sigma"] * part.first)
            part.scale_sigma((part.second * (rate / 2)).exp_())  # the utilities add up to zero


class SepCma(Strategy):
    """It needs no s or C of its own, since it holds sigma = s * sqrt(C), and p_c / sqrt(C)."""

    name, method, vectors = "SepCMA", "naive", ("sigma_path", "covariance_path")

    def coefficients(self, losses: list[float]) -> Coefficients:
        weights = by_ranking(losses, _log_weights(len(losses), (len(losses) + 1) / 2))
        return weights, weights

    def advance(self, parts: list[Part], coefficients: Coefficients, step: int) -> None:
        n, weights = _size(parts), coefficients[0]
        mu = 1 / math.fsum(w * w for w in _log_weights(len(weights), (len(weights) + 1) / 2))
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
        growth = math.exp(min(c_s / d_s * (length / chi - 1), _LARGEST_EXPONENT))
        h = length / math.sqrt(1 - (1 - c_s) ** (2 * step)) < (1.4 + 2 / (n + 1)) * chi

        kept = max(1 - c_1 - c_mu + c_1 * (1 - h) * c_c * (2 - c_c), 1e-30)
        for part in parts:
            path = part["covariance_path"] * (1 - c_c)
            path += part.first * (h * math.sqrt(c_c * (2 - c_c) * actual))
            factor = (path * path * c_1 + part.second * c_mu + kept).sqrt_()
            part.after["covariance_path"] = path / factor
            part.scale_sigma(factor * growth)
