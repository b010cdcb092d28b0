"""One step's update. The optimizers and replay both come through here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._base import checks
from zogx._kernels import operators
from zogx._search import shaping
from zogx._search.directions import Group
from zogx._search.options import Options
from zogx._update.rules import Rule
from zogx._update.updater import Settings, Step, Update, Updater


class _Call(NamedTuple):
    group: Group
    originals: list[Tensor]
    moments: list[Tensor]
    kernel: operators.Kernel
    device: torch.device


def _moment(state: Mapping[str, Any], name: str, param: Tensor) -> Tensor:
    dtype, device, moment = operators.compute_dtype(param), param.device, state.get(name)
    if moment is not None and moment.shape != param.shape:
        raise ValueError(
            f"{name} has shape {list(moment.shape)}, and its parameter {list(param.shape)}; make a"
            " new optimizer after resizing a parameter"
        )
    if moment is not None and (moment.dtype, moment.device) == (dtype, device):
        return moment.contiguous()
    with torch.inference_mode(False):
        fresh = operators.zeros_for(param)
        return fresh if moment is None else fresh.copy_(moment)  # the model has moved since


class FusedUpdater(Updater):
    is_fused = True

    def __init__(self, rule: type[Rule]) -> None:
        self._rule, self.name = rule, rule.name

    def check(self, group: Settings) -> None:
        self._rule(group)
        self.sigma(group)

    def moments(self, group: Settings) -> Sequence[str]:
        return self._rule(group).moments

    def prepare(self, step: Step) -> FusedUpdate:
        return FusedUpdate(step, list(map(self._rule, step.settings)))


class FusedUpdate(Update):
    def __init__(self, step: Step, rules: Sequence[Rule]) -> None:
        self._directions, self._groups, self._state = step.directions, step.groups, step.state
        self._rules = rules
        self._after: dict[Tensor, dict[str, Any]] = {}
        self._calls: list[_Call] = []
        self._written: list[Tensor] = []
        for group, rule in zip(step.groups, rules):
            self._plan(group, rule, step.originals)
        if self._written:
            operators.check_writable(self._written)

    def _plan(self, group: Group, rule: Rule, originals: Mapping[int, Tensor]) -> None:
        calls: dict[tuple[int, torch.device], _Call] = {}
        for param, leaf in zip(group.params, group.leaves):
            before = self._state.get(param, {})
            step, device = before.get("step", 0) + 1, param.device  # a frozen one lags behind
            if (step, device) not in calls:
                empty = Group([], [], group.sigma)
                calls[step, device] = _Call(empty, [], [], rule.kernel(step), device)
            call = calls[step, device]
            moments = {name: _moment(before, name, param) for name in rule.moments}
            call.group.params.append(param)
            call.group.leaves.append(leaf)
            call.moments.extend(moments.values())
            if originals:
                call.originals.append(_matching(originals[leaf], param, leaf))
            self._after[param] = {**before, "step": step, **moments}
            self._written += param, *moments.values()
        self._calls += calls.values()

    def settings(self) -> list[dict[str, Any]]:
        """As they are now, but with the sigma that the members were made with."""
        pairs = zip(self._groups, self._rules)
        return [{**vars(rule), "sigma": group.sigma} for group, rule in pairs]

    def weigh(self, losses: Tensor, options: Options) -> shaping.Weighed:
        wide, rule = all(param.dtype == torch.float64 for param in self._after), self._rules[0]
        largest = rule.largest_fp64_gradient if wide else rule.largest_gradient
        limit = shaping.slope_limit(largest, self._directions, self._groups, options)
        return shaping.weigh(losses, options, limit)

    def take(self, weighed: shaping.Weighed) -> None:
        """Brings the step's numbers to each device."""
        slopes, enabled = weighed.slopes, weighed.kept
        self._numbers = {}
        for device in {call.device for call in self._calls}:
            if device == slopes.device:
                self._numbers[device] = slopes, enabled
            else:  # a number on the host travels with the launch
                flag = enabled if enabled.is_cpu else enabled.to(device)
                self._numbers[device] = slopes.to(device, non_blocking=device.type != "cpu"), flag

    def apply(self) -> None:
        for group, originals, moments, kernel, device in self._calls:
            self._directions.update(group, originals, moments, kernel, *self._numbers[device])
            self._directions.clip(group.params, group)
        operators.mark_written(self._written)
        self._state.update(self._after)
        torch.clear_autocast_cache()


def _matching(original: Tensor, param: Tensor, leaf: int) -> Tensor:
    if (original.shape, original.dtype, original.device) != (
        param.shape,
        param.dtype,
        param.device,
    ):
        raise RuntimeError(
            f"the closure turned parameter {leaf} into {checks.describe(param)} on {param.device};"
            " convert or move the model between steps"
        )
    return original
