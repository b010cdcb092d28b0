"""Zero-order gradient descent."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from zogx._utils import checks
from zogx.kernels import Kernel, RuleId
from zogx.optim.algorithm import Settings
from zogx.optim.fused import FusedAlgorithm
from zogx.optim.optimizer import Optimizer, with_shared_keywords


class SgdAlgorithm(FusedAlgorithm):
    name, optional_state = "SGD", ("momentum_buffer",)

    def settings(self, group: Settings) -> dict[str, Any]:
        own = {
            name: checks.setting(name, group[name]) for name in ("lr", "weight_decay", "momentum")
        }
        return own | super().settings(group)

    def state_names(self, group: Settings) -> tuple[str, ...]:
        return self.optional_state if group["momentum"] else ()

    def kernel(self, settings: Settings, step: int) -> Kernel:
        numbers = [settings["lr"], settings["weight_decay"]]
        if settings["momentum"]:
            return Kernel(RuleId.MOMENTUM, [*numbers, settings["momentum"]])
        return Kernel(RuleId.SGD, numbers)


class SGD(Optimizer):
    """Gradient descent on a zero-order estimate, with torch's momentum and weight decay.

    A step evaluates members around the weights. One kernel pass then goes from their losses to the
    new weights, so neither a gradient nor a population is ever stored. With K directions z_k, and
    the loss f, the default method estimates the gradient and applies it as::

        g = sum((f(x + sigma z_k) - f(x - sigma z_k)) z_k) / (2 sigma K)
        v = momentum v + g + weight_decay x
        x = x - lr v

    Args:
        params: Parameters, or groups with their own ``lr``, ``sigma``, ``momentum`` and
            ``weight_decay``. Those that do not require a gradient are frozen.
        lr: The learning rate.
        sigma: The size of a perturbation.
        num_samples: The number of directions in a step, below 2**24.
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
        low_rank: Perturb each matrix by a product of two factors of this rank, below 2**16.
        process_group: A group of ``torch.distributed`` whose ranks share the work.
        parallel: The ranks split the ``"members"``, or each has its own ``"data"``.
        log: A file to append each step's few numbers to, for :func:`zogx.replay`.
        bounds: ``(low, high)``, as numbers or tensors, to which members and weights are clipped. A
            group may have its own.

    Example:
        >>> x = torch.nn.Parameter(torch.ones(3))
        >>> optimizer = zogx.optim.SGD([x], lr=0.1, sigma=0.1, num_samples=8, seed=0)
        >>> for _ in range(50):
        ...     loss = optimizer.step(lambda: x.square().sum())
        >>> bool(x.abs().max() < 1e-3)
        True
    """

    _algorithm = SgdAlgorithm

    @with_shared_keywords()
    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        *,
        sigma: float,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        **keywords: Any,
    ) -> None:
        defaults = {"lr": lr, "sigma": sigma, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults, **keywords)
