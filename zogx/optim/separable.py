"""The evolution strategies that adapt only a sigma for each element: PGPE, SNES and SepCMA."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._utils import checks
from zogx.optim.inputs import Settings
from zogx.optim.strategy import (
    LARGEST_EXPONENT,
    Adapted,
    Generation,
    Strategy,
    by_ranking,
    log_weights,
    squared_norm,
)


class PGPE(Strategy):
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

    _name = "PGPE"
    _method = "antithetic"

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
        distribution: str = "normal",
        seed: int | None = None,
        maximize: bool = False,
        nonfinite: str = "raise",
        memory: str = "copy",
        process_group: Any = None,
        parallel: str = "members",
        bounds: tuple[Any, Any] | None = None,
        **refused: None,
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "sigma": sigma, "sigma_lr": sigma_lr}
        defaults |= {"momentum": momentum, "max_speed": max_speed}
        sampling = num_samples, distribution, maximize, nonfinite
        self._set_up(
            params, defaults, sampling, refused, seed, memory, process_group, parallel, bounds
        )

    def _settings(self, group: Settings) -> dict[str, Any]:
        rates = {name: checks.setting(name, group[name]) for name in ("lr", "sigma_lr", "momentum")}
        if group["max_speed"] is None:
            return rates | {"max_speed": 2 * rates["lr"]}
        return rates | {"max_speed": checks.setting("max_speed", group["max_speed"], or_zero=False)}

    @staticmethod
    def _state_names(group: Settings) -> Sequence[str]:
        return "sigma", "velocity"

    @staticmethod
    def _flat_tell(generation: Generation, losses: list[float], settings: Settings) -> Adapted:
        count, state, max_speed = len(losses), generation.state, settings["max_speed"]
        values = torch.tensor(losses, dtype=torch.float64, device="cpu")
        _, places, ties = values.unique(return_inverse=True, return_counts=True)
        # Twice each centred rank's numerator, so that ties are shared exactly.
        plus, minus = (count + ties - 2 * ties.cumsum(0)).double()[places].view(-1, 2).unbind(1)
        divisor = 2 * (count - 1) * count
        first, second = generation.sums(
            ((plus - minus) / divisor).tolist(), ((plus + minus) / divisor).tolist()
        )

        gradient = first.mul_(state["sigma"])
        length = math.sqrt(squared_norm(gradient)) or math.inf
        velocity = state["velocity"] * settings["momentum"] + gradient.div_(length) * settings["lr"]
        if isinstance(max_speed, float) and max_speed:
            excess = math.sqrt(squared_norm(velocity)) / max_speed
        else:  # a group whose limit is 0 stands still, and slows no other one
            velocity *= max_speed > 0
            excess = math.sqrt(squared_norm((velocity.double() / max_speed).nan_to_num_()))
        velocity /= max(excess, 1)
        # The centred ranks add up to zero, so the -1 of z**2 - 1 drops out.
        factor = second.mul_(settings["sigma_lr"]).clamp_(-0.2, 0.2).add_(1)
        return velocity, {"sigma": factor.mul_(state["sigma"]), "velocity": velocity}


class SNES(Strategy):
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

    _name = "SNES"

    @staticmethod
    def _state_names(group: Settings) -> Sequence[str]:
        return ("sigma",)

    @staticmethod
    def _flat_tell(generation: Generation, losses: list[float], settings: Settings) -> Adapted:
        count, n, sigma = len(losses), max(generation.flat.size, 1), generation.state["sigma"]
        weights = by_ranking(losses, log_weights(count, count / 2 + 1))
        mean = weights[0] if min(losses) == max(losses) else 1 / count
        utilities = [weight - mean for weight in weights]  # these add up to zero, as in PGPE
        first, second = generation.sums(utilities, utilities)
        rate = (3 + math.log(n)) / (5 * math.sqrt(n))
        return sigma * first, {"sigma": sigma * (second * (rate / 2)).exp_()}


class SepCMA(Strategy):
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

    _name = "SepCMA"

    @staticmethod
    def _state_names(group: Settings) -> Sequence[str]:
        return "sigma", "sigma_path", "covariance_path"  # s sqrt(C), p_s and p_c / sqrt(C)

    @staticmethod
    def _flat_tell(generation: Generation, losses: list[float], settings: Settings) -> Adapted:
        n, state = max(generation.flat.size, 1), generation.state
        by_rank = log_weights(len(losses), (len(losses) + 1) / 2)
        weights = by_ranking(losses, by_rank)
        mu = 1 / math.fsum(w * w for w in by_rank)
        # It differs from mu only where members tie, and keeps sigma from shrinking on a plateau.
        actual = 1 / math.fsum(w * w for w in weights)
        c_s = (mu + 2) / (n + mu + 5)
        d_s = 1 + c_s + 2 * max(0, math.sqrt((mu - 1) / (n + 1)) - 1)
        c_1 = 1 / (n + 2 * math.sqrt(n) + mu / n)
        c_mu = min(1 - c_1, (0.25 + mu + 1 / mu - 2) / (n + 4 * math.sqrt(n) + mu / 2))
        c_c = (1 + 1 / n + mu / n) / (math.sqrt(n) + 1 / n + 2 * mu / n)
        chi = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n * n))

        z, squares = generation.sums(weights, weights)
        shift = state["sigma"] * z
        by_chance = 0  # what the blocked elements would add to the path's squared length
        if (blocked := generation.blocked(shift)) is not None:
            # Clipped members did not move, and their noise would make sigma grow without end.
            z, squares, by_chance = z * ~blocked, squares * ~blocked, int(blocked.sum())
        p_s = state["sigma_path"] * (1 - c_s) + z * math.sqrt(c_s * (2 - c_s) * actual)
        length = math.sqrt(by_chance + squared_norm(p_s))
        growth = math.exp(min(c_s / d_s * (length / chi - 1), LARGEST_EXPONENT))
        step = state["step"] + 1
        h = length / math.sqrt(1 - (1 - c_s) ** (2 * step)) < (1.4 + 2 / (n + 1)) * chi

        kept = max(1 - c_1 - c_mu + c_1 * (1 - h) * c_c * (2 - c_c), 1e-30)
        p_c = state["covariance_path"] * (1 - c_c) + z * (h * math.sqrt(c_c * (2 - c_c) * actual))
        factor = (p_c * p_c * c_1 + squares * c_mu + kept).sqrt_()
        sigma = state["sigma"] * (factor * growth)
        return shift, {"sigma": sigma, "sigma_path": p_s, "covariance_path": p_c / factor}
