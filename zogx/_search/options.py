"""The settings that hold for a whole optimizer, and that its state dict restores."""

from __future__ import annotations

from dataclasses import dataclass

from zogx._base import checks
from zogx._kernels.operators import DISTRIBUTIONS, NONFINITE, SHAPINGS
from zogx._search.methods import METHODS, Method, method_named


@dataclass
class Options:
    num_samples: int
    method: str
    distribution: str
    maximize: bool
    nonfinite: str
    top: int | None
    shaping: str | None
    low_rank: int | None

    def __post_init__(self) -> None:
        self.num_samples = checks.integer("num_samples", self.num_samples, 1, bits=24)
        method = method_named(self.method)
        checks.choice("distribution", self.distribution, DISTRIBUTIONS)
        checks.flag("maximize", self.maximize)
        checks.choice("nonfinite", self.nonfinite, NONFINITE)
        checks.choice("shaping", self.shaping, SHAPINGS)
        self.top = checks.optional_count("top", self.top)
        self.low_rank = checks.optional_count("low_rank", self.low_rank, bits=16)
        if self.top is not None and self.top > self.num_samples:
            raise ValueError(f"top is {self.top}; it cannot pass num_samples={self.num_samples}")
        if self.shaping and method.members(self.top or self.num_samples) == 1:
            raise ValueError(
                f"shaping={self.shaping!r} compares members, and these settings keep only one;"
                " raise num_samples or top, or choose another method"
            )

    @property
    def estimator(self) -> Method:
        return METHODS[self.method]

    @property
    def members(self) -> int:
        return self.estimator.members(self.num_samples)
