"""The public optimizers."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from zogx._optim.optimizer import Optimizer
from zogx._search.options import Options
from zogx._update.rules import RULES


class SGD(Optimizer):
    """Gradient descent on a zero-order estimate, with torch's momentum and weight decay.

    A step evaluates members around the weights. One kernel pass then goes from their losses to the
    new weights, so neither a gradient nor a population is ever stored.

    Args:
        params: Parameters, or groups with their own ``lr``, ``sigma``, ``momentum`` and
            ``weight_decay``. Those that do not require a gradient are frozen.
        lr: The learning rate.
        sigma: The size of a perturbation.
        num_samples: The number of directions in a step.
        method: ``"naive"``, ``"forward"`` or ``"antithetic"``, as in :func:`zogx.zero_order`.
        distribution: ``"normal"``, ``"rademacher"`` or ``"uniform"``.
        seed: By default, drawn from torch's generator. In a process group, rank 0's counts.
        maximize: Treat the losses as rewards.
        nonfinite: For a NaN or infinite loss: ``"raise"``, ``"skip"`` its direction, or replace it
            by the step's ``"worst"`` finite one.
        top: Keep only so many directions, judged by their best member.
        shaping: Replace the losses by their centred ``"rank"``, or divide them by their ``"std"``.
        memory: ``"copy"`` writes each member into the parameters, and keeps a copy to restore
            them. ``"inference"`` keeps none, and perturbs each weight as it is read.
        low_rank: Perturb each matrix by a product of two factors of this rank.
        process_group: A group of ``torch.distributed`` whose ranks share the work.
        parallel: The ranks split the ``"members"``, or each has its own ``"data"``.
        log: A file to append each step's few numbers to, for :func:`zogx.replay`.

    Example:
        >>> x = torch.nn.Parameter(torch.ones(3))
        >>> optimizer = zogx.optim.SGD([x], lr=0.1, sigma=0.1, num_samples=8, seed=0)
        >>> for _ in range(50):
        ...     loss = optimizer.step(lambda: x.square().sum())
        >>> bool(x.abs().max() < 1e-3)
        True
    """

    _rule = RULES["SGD"]

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        *,
        sigma: float,
        momentum: float = 0.0,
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
    ) -> None:
        defaults = {"lr": lr, "sigma": sigma, "momentum": momentum, "weight_decay": weight_decay}
        options = Options(
            num_samples, method, distribution, maximize, nonfinite, top, shaping, low_rank
        )
        super().__init__(params, defaults, options, seed, memory, process_group, parallel, log)


class Adam(Optimizer):
    """Adam on a zero-order estimate. It decays weights as ``torch.optim.AdamW`` does.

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

    _rule = RULES["Adam"]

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
    ) -> None:
        defaults = {"lr": lr, "sigma": sigma, "betas": betas, "eps": eps}
        defaults["weight_decay"] = weight_decay
        options = Options(
            num_samples, method, distribution, maximize, nonfinite, top, shaping, low_rank
        )
        super().__init__(params, defaults, options, seed, memory, process_group, parallel, log)
