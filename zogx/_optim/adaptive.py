"""Evolution strategies that adapt one sigma for each element."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from zogx._base import checks, shards
from zogx._optim.optimizer import Optimizer, refuse_keywords, with_shared_keywords
from zogx._optim.parameters import materialised, tensors_of
from zogx._update.adaptive import Strategy
from zogx._update.strategies import Pgpe, SepCma, Snes, default_members

_REFUSED = {
    "method": "the algorithm fixes its members",
    "shaping": "it always ranks the losses",
    "top": "it has weights of its own for the better members",
    "low_rank": "a sigma for each element needs noise for each element",
    "log": "replay knows only SGD and Adam, so save state dicts",
}


class _Adaptive(Optimizer):
    _algorithm: type[Strategy]  # Fabric's wrapper has a `_strategy` of its own

    def _updater(self) -> Strategy:
        return self._algorithm()

    def __init__(
        self,
        params: Iterable[Any],
        defaults: dict[str, Any],
        num_samples: int | None,
        **keywords: Any,
    ) -> None:
        refuse_keywords(self, keywords, _REFUSED)
        if keywords.get("distribution") == "rademacher":
            raise ValueError(
                "distribution is 'rademacher', whose squares are all 1 and cannot adapt sigma;"
                " choose 'normal' or 'uniform'"
            )
        params, method = materialised(params), self._algorithm.method
        shards.refuse(tensors_of(params), type(self).__name__, "use SGD, Adam or ZeroOrder")
        if num_samples is None:
            members = default_members(sum(p.numel() for p in tensors_of(params) if p.requires_grad))
            num_samples = members if method == "naive" else members // 2
        checks.integer("num_samples", num_samples, 2 if method == "naive" else 1, bits=24)
        keywords |= {"num_samples": num_samples, "method": method, "shaping": "rank"}
        super().__init__(params, defaults, **keywords)


class PGPE(_Adaptive):
    """Parameter-exploring policy gradients, with the ClipUp rule. It suits noisy returns.

    The members are x + sigma z_k and x - sigma z_k. With their centred ranks u+ and u-, which run
    from 1/2 for the best to -1/2, a step is::

        g = mean((u+ - u-) / 2 * sigma z_k)
        v = momentum v + lr g / |g|, shortened to max_speed
        x = x + v
        sigma = sigma (1 + clip(sigma_lr mean((u+ + u-) / 2 * (z_k**2 - 1)), -0.2, 0.2))

    Args:
        lr: The length of a step, before momentum.
        sigma: Its first value: a number, or a tensor that broadcasts to the group's parameters.
            The present one is ``optimizer.state[p]["sigma"]``.
        max_speed: By default, twice ``lr``.
        num_samples: The number of pairs.

    The other keywords are those of :class:`SGD`.

    Example:
        >>> x = torch.nn.Parameter(torch.ones(3))
        >>> optimizer = zogx.optim.PGPE([x], lr=0.02, sigma=0.1, num_samples=16, seed=0)
        >>> for _ in range(200):
        ...     loss = optimizer.step(lambda: x.square().sum())
        >>> bool(x.abs().max() < 0.1)
        True
    """

    _algorithm = Pgpe

    @with_shared_keywords(but=_REFUSED)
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
        super().__init__(params, {**defaults, "max_speed": max_speed}, num_samples, **keywords)


class SNES(_Adaptive):
    """The separable natural evolution strategy. It has no learning rate to choose.

    The M members are x + sigma z_i, numbered from the best. With n elements in all, a step is::

        w_i = max(0, ln(M / 2 + 1) - ln i),  u_i = w_i / sum(w) - 1 / M
        x = x + sigma sum(u_i z_i)
        sigma = sigma exp((3 + ln n) / (10 sqrt(n)) * sum(u_i (z_i**2 - 1)))

    Args:
        sigma: Its first value, as for :class:`PGPE`.
        num_samples: The number of members. By default, 4 + 3 ln n, rounded down.

    Example:
        >>> x = torch.nn.Parameter(torch.ones(3))
        >>> optimizer = zogx.optim.SNES([x], sigma=1.0, seed=0)
        >>> for _ in range(200):
        ...     loss = optimizer.step(lambda: x.square().sum())
        >>> bool(x.abs().max() < 1e-4), bool(optimizer.state[x]["sigma"].max() < 1e-4)
        (True, True)
    """

    _algorithm = Snes

    @with_shared_keywords(but=_REFUSED)
    def __init__(
        self,
        params: Iterable[Any],
        *,
        sigma: float | Tensor,
        num_samples: int | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(params, {"sigma": sigma}, num_samples, **keywords)


class SepCMA(_Adaptive):
    """CMA-ES with a diagonal covariance. It has no learning rate to choose.

    The members are x + sigma z_i, with sigma = s sqrt(C). The better half has weights w_i that fall
    with the logarithm of their place, and mu is 1 / sum(w**2). A step is::

        z = sum(w_i z_i),  x = x + sigma z
        p_s = (1 - c_s) p_s + sqrt(c_s (2 - c_s) mu) z
        p_c = (1 - c_c) p_c + sqrt(c_c (2 - c_c) mu) sqrt(C) z, unless p_s is very long
        C = (1 - c_1 - c_mu) C + c_1 p_c**2 + c_mu C sum(w_i z_i**2)
        s = s exp(c_s / d_s (|p_s| / E|z_i| - 1))

    The rates are those that pycma uses for a diagonal. The arguments are those of :class:`SNES`.

    Example:
        >>> x = torch.nn.Parameter(torch.ones(3))
        >>> optimizer = zogx.optim.SepCMA([x], sigma=1.0, seed=0)
        >>> for _ in range(200):
        ...     loss = optimizer.step(lambda: x.square() @ torch.tensor([1.0, 1e3, 1e6]))
        >>> bool(x.abs().max() < 1e-4)
        True
    """

    _algorithm = SepCma

    @with_shared_keywords(but=_REFUSED)
    def __init__(
        self,
        params: Iterable[Any],
        *,
        sigma: float | Tensor,
        num_samples: int | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(params, {"sigma": sigma}, num_samples, **keywords)
