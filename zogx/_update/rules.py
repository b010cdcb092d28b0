"""The fused rules. Each holds one group's settings, and gives csrc/core/rules.h its numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from zogx._base import checks
from zogx._kernels.operators import Kernel, RuleId


@dataclass
class Rule:
    """Its fields have the names that they have in a parameter group."""

    name: ClassVar[str]
    largest_gradient: ClassVar[float] = 1e38  # that it can work with in fp32
    largest_fp64_gradient: ClassVar[float] = 1e307
    lr: float
    weight_decay: float

    def __init__(self, group: Mapping[str, Any]) -> None:
        self.lr = checks.setting("lr", group["lr"])
        self.weight_decay = checks.setting("weight_decay", group["weight_decay"])

    @property
    def moments(self) -> tuple[str, ...]:
        raise NotImplementedError

    def kernel(self, step: int) -> Kernel:
        """For a parameter's `step`-th update, counted from 1."""
        raise NotImplementedError


@dataclass(init=False)
class SgdRule(Rule):
    name = "SGD"
    momentum: float

    def __init__(self, group: Mapping[str, Any]) -> None:
        super().__init__(group)
        self.momentum = checks.setting("momentum", group["momentum"])

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def kernel(self, step: int) -> Kernel:
        if self.momentum:
            return Kernel(RuleId.MOMENTUM, [self.lr, self.weight_decay, self.momentum])
        return Kernel(RuleId.SGD, [self.lr, self.weight_decay])


@dataclass(init=False)
class AdamRule(Rule):
    name = "Adam"
    largest_gradient, largest_fp64_gradient = 1e19, 1e153  # since it squares them
    betas: tuple[float, float]
    eps: float

    def __init__(self, group: Mapping[str, Any]) -> None:
        super().__init__(group)
        betas = group["betas"]
        if not isinstance(betas, (tuple, Sequence)) or len(betas) != 2:
            raise TypeError(f"betas must be a pair of numbers, but is {checks.describe(betas)}")
        self.betas = _beta("betas[0]", betas[0]), _beta("betas[1]", betas[1])
        self.eps = checks.setting("eps", group["eps"], or_zero=False)

    @property
    def moments(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def kernel(self, step: int) -> Kernel:
        first, second = self.betas
        rate, correction = self.lr / (1 - _power(first, step)), math.sqrt(1 - _power(second, step))
        shrink = 1 - self.lr * self.weight_decay
        return Kernel(RuleId.ADAM, [rate, shrink, first, second, 1 / correction, self.eps])


def _beta(name: str, value: Any) -> float:
    if (number := checks.setting(name, value)) >= 1:
        raise ValueError(f"{name} is {number}; it must be below 1")
    return number


def _power(base: float, exponent: int) -> float:
    """By squaring, since pow's last bit depends on the C library."""
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base, exponent = base * base, exponent >> 1
    return result


RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (SgdRule, AdamRule)}
