"""Writes the estimate to `.grad`, and steps an optimizer of torch's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from zogx._base import shards
from zogx._kernels.operators import Kernel, RuleId
from zogx._search import shaping
from zogx._search.directions import Group
from zogx._search.options import Options
from zogx._update.updater import Settings, Step, Update, Updater

_LARGEST_GRADIENT = 1e19  # so that the optimizer can square it


class GradientUpdater(Updater):
    name = "ZeroOrder"

    def __init__(self, inner: torch.optim.Optimizer) -> None:
        self._inner, self.group_keywords = inner, set(inner.defaults)

    def check(self, group: Settings) -> None:
        self.sigma(group)
        if group.get("maximize"):
            raise ValueError(
                "the torch optimizer has maximize=True, and zogx must know which members are the"
                " better ones; pass maximize=True to ZeroOrder instead"
            )

    def sigma(self, group: Settings) -> float:
        if "sigma" not in group:
            raise ValueError(
                "a group has no sigma; load a state dict of the torch optimizer alone before you"
                " wrap it in ZeroOrder"
            )
        return super().sigma(group)

    def prepare(self, step: Step) -> Update:
        return _GradientUpdate(step, self._inner)


class _GradientUpdate(Update):
    def __init__(self, step: Step, inner: torch.optim.Optimizer) -> None:
        self._step, self._inner = step, inner
        self._gradients: dict[Tensor, Tensor] = {}

    def settings(self) -> list[dict[str, Any]]:
        pairs = zip(self._step.groups, self._step.settings)
        return [{"lr": float(own.get("lr") or 0), "sigma": group.sigma} for group, own in pairs]

    def weigh(self, losses: Tensor, options: Options) -> shaping.Weighed:
        directions, groups = self._step.directions, self._step.groups
        limit = shaping.slope_limit(_LARGEST_GRADIENT, directions, groups, options)
        return shaping.weigh(losses, options, limit)

    def take(self, weighed: shaping.Weighed) -> None:
        for params, leaves, sigma in self._step.groups if weighed.kept else ():
            for param in params:
                param.grad = None  # its memory serves the new one
            with torch.inference_mode(False):
                out = [torch.empty_like(param) for param in params]
            assign = Kernel(RuleId.ASSIGN, [])
            self._step.directions.update(
                Group(out, leaves, sigma), [], [], assign, weighed.slopes, None
            )
            if not all(shards.whole(x.isfinite().all()) for x in out if x.dtype == torch.float16):
                raise ValueError(
                    "the estimate overflows float16. Nothing has changed. Scale the losses down,"
                    " pass shaping='rank', or use bfloat16."
                )
            self._gradients.update(zip(params, out))

    def apply(self) -> None:
        if not self._gradients:
            return
        for settings in self._step.settings:
            for param in settings["params"]:
                param.grad = self._gradients.get(param)
        with torch.inference_mode(False):  # its state has to outlive such a block
            self._inner.step()
        for group in self._step.groups:
            self._step.directions.clip(group.params, group)
        torch.clear_autocast_cache()
