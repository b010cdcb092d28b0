"""A schedule for sigma."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from zogx._utils import checks


class SigmaScheduler:
    """Sets each group's sigma to its first value times ``fn(step)``, as ``LambdaLR`` sets ``lr``.

    Call ``step()`` after each of the optimizer's. The first values are kept in the groups, as
    ``"initial_sigma"``.

    Example:
        >>> optimizer = zogx.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1, sigma=0.5)
        >>> scheduler = zogx.optim.SigmaScheduler(optimizer, lambda step: 0.5**step)
        >>> scheduler.step()
        >>> scheduler.get_last_sigma()
        [0.25]
    """

    def __init__(self, optimizer: torch.optim.Optimizer, fn: Callable[[int], float]) -> None:
        groups = getattr(optimizer, "param_groups", [{}])
        if not all("sigma" in group for group in groups):
            raise TypeError(f"optimizer is {checks.describe(optimizer)}; pass one of zogx's")
        if any("sigma" in state for state in optimizer.state.values()):
            raise TypeError(
                f"{type(optimizer).__name__} adapts sigma itself; SigmaScheduler is for SGD, Adam"
                " and ZeroOrder"
            )
        if not callable(fn):
            raise TypeError(f"fn must be a function of the step, but is {checks.describe(fn)}")
        self.optimizer, self._fn = optimizer, fn
        self._go_to(0)

    def _go_to(self, step: int) -> None:
        factor, groups = checks.positive(f"fn({step})", self._fn(step)), self.optimizer.param_groups
        first = [group.get("initial_sigma", group["sigma"]) for group in groups]
        sigmas = [checks.setting("sigma", float(x) * factor, or_zero=False) for x in first]
        for group, initial, sigma in zip(groups, first, sigmas):
            group.update(initial_sigma=initial, sigma=sigma)
        self.last_epoch = step

    def step(self) -> None:
        self._go_to(self.last_epoch + 1)

    def get_last_sigma(self) -> list[float]:
        return [group["sigma"] for group in self.optimizer.param_groups]

    get_last_lr = get_last_sigma  # the name under which trainers ask a scheduler for its values

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if set(state_dict) != {"last_epoch"}:
            raise ValueError(
                f"this state dict has the entries {list(state_dict)}; pass a SigmaScheduler's"
            )
        self._go_to(checks.integer("last_epoch", state_dict["last_epoch"]))
