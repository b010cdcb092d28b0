"""The update rules: their settings, and the coefficients that csrc/core/rules.h takes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from zogx._base import checks


class Kernel(NamedTuple):
    rule: int  # a RuleId
    coefficients: list[float]
    moments: tuple[str, ...]


class Rule:
    """A group's settings are numbers in the order of `names`, which is the log's order too."""

    name: str
    names: tuple[str, ...] = ("lr", "sigma", "weight_decay")
    moments: tuple[str, ...]
    power = 1  # the highest that it takes of a gradient

    def settings(self, group: Mapping[str, Any]) -> list[float]:
        return self.checked([group[name] for name in self.names])

    def checked(self, values: Sequence[Any]) -> list[float]:
        numbers = [
            checks.positive(name, value, or_zero=name not in ("sigma", "eps"))
            for name, value in zip(self.names, values)
        ]
        for name, number in zip(self.names, numbers):
            if name.startswith("betas") and number >= 1:
                raise ValueError(f"{name} is {number}; it must be below 1")
            if number > 1e38 or (name in ("sigma", "eps") and number < 1e-37):
                raise ValueError(f"{name} is {number}; it must lie in the range of float32")
        return numbers

    def kernel(self, settings: Sequence[float], step: int) -> Kernel:
        """For a parameter's `step`-th update, counted from 1."""
        raise NotImplementedError


class Sgd(Rule):
    name = "SGD"
    names = (*Rule.names, "momentum")
    moments = ("momentum_buffer",)

    def kernel(self, settings: Sequence[float], step: int) -> Kernel:
        lr, _, decay, momentum = settings
        if momentum == 0:
            return Kernel(2, [lr, decay], ())
        return Kernel(3, [lr, decay, momentum], self.moments)


class Adam(Rule):
    name = "Adam"
    names = (*Rule.names, "betas[0]", "betas[1]", "eps")
    moments = ("exp_avg", "exp_avg_sq")
    power = 2

    def settings(self, group: Mapping[str, Any]) -> list[float]:
        betas = group["betas"]
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise TypeError(f"betas must be a pair of numbers, but is {checks.describe(betas)}")
        return super().settings({**group, "betas[0]": betas[0], "betas[1]": betas[1]})

    def kernel(self, settings: Sequence[float], step: int) -> Kernel:
        lr, _, decay, beta1, beta2, eps = settings
        rate, correction = lr / (1 - _power(beta1, step)), 1 / math.sqrt(1 - _power(beta2, step))
        return Kernel(4, [rate, 1 - lr * decay, beta1, beta2, correction, eps], self.moments)


def _power(base: float, exponent: int) -> float:
    """By squaring, since pow's last bit depends on the C library."""
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base, exponent = base * base, exponent >> 1
    return result


RULES: dict[str, Rule] = {rule.name: rule for rule in (Sgd(), Adam())}
