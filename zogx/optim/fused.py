"""Algorithms whose whole update is one kernel pass, from the losses to the new weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx import kernels
from zogx.directions import Group, Options
from zogx.optim import shaping
from zogx.optim.algorithm import Algorithm, Settings, Step, Update


class _Call(NamedTuple):
    group: Group
    originals: list[Tensor]
    moments: list[Tensor]
    kernel: kernels.Kernel
    device: torch.device


def _moment(state: Mapping[str, Any], name: str, param: Tensor) -> Tensor:
    dtype, device, moment = kernels.compute_dtype(param), param.device, state.get(name)
    if moment is not None and moment.shape != param.shape:
        raise ValueError(
            f"{name} has shape {list(moment.shape)}, and its parameter {list(param.shape)}; make a"
            " new optimizer after resizing a parameter"
        )
    if moment is not None and (moment.dtype, moment.device) == (dtype, device):
        return moment.contiguous()
    with torch.inference_mode(False):
        fresh = kernels.zeros_for(param)
        return fresh if moment is None else fresh.copy_(moment)  # the model has moved since


class FusedAlgorithm(Algorithm):
    """An algorithm whose update is one kernel of csrc/core/rules.h. Its state starts at zero."""

    is_fused = True
    largest_gradient, largest_fp64_gradient = 1e38, 1e307  # that the rule can work with

    def kernel(self, settings: Settings, step: int) -> kernels.Kernel:
        """Returns the rule and its numbers for a parameter's `step`-th update, counted from 1."""
        raise NotImplementedError

    def update(self, step: Step) -> FusedUpdate:
        return FusedUpdate(self, step)


class FusedUpdate(Update):
    def __init__(self, algorithm: FusedAlgorithm, step: Step) -> None:
        self._directions, self._groups, self._state = step.directions, step.groups, step.state
        self._algorithm = algorithm
        self._after: dict[Tensor, dict[str, Any]] = {}
        self._calls: list[_Call] = []
        self._written: list[Tensor] = []
        for group, settings in zip(step.groups, step.settings):
            self._plan(group, settings, step.originals)
        if self._written:
            kernels.check_writable(self._written)

    def _plan(self, group: Group, settings: Settings, originals: Mapping[int, Tensor]) -> None:
        """Plans a group's update as one kernel call for each device and step count."""
        names = self._algorithm.state_names(settings)
        calls: dict[tuple[int, torch.device], _Call] = {}
        for param, leaf in zip(group.params, group.leaves):
            before = self._state.get(param, {})
            key = step, device = before.get("step", 0) + 1, param.device  # a frozen one lags behind
            if (call := calls.get(key)) is None:
                kernel = self._algorithm.kernel(settings, step)
                call = calls[key] = _Call(Group([], [], group.sigma), [], [], kernel, device)
            call.group.params.append(param)
            call.group.leaves.append(leaf)
            if originals:
                call.originals.append(originals[leaf])
            after = self._after[param] = {**before, "step": step}
            self._written.append(param)
            for name in names:
                after[name] = moment = _moment(before, name, param)
                call.moments.append(moment)
                self._written.append(moment)
        self._calls += calls.values()

    def compute(self, losses: Tensor, options: Options) -> shaping.Weighed:
        wide, rule = all(param.dtype == torch.float64 for param in self._after), self._algorithm
        largest = rule.largest_fp64_gradient if wide else rule.largest_gradient
        limit = shaping.slope_limit(largest, self._directions, self._groups, options)
        self.use(weighed := shaping.weigh(losses, options, limit))
        return weighed

    def use(self, weighed: shaping.Weighed) -> None:
        """Copies the slopes to each device. Replay calls it with the slopes of a log."""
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
        kernels.mark_written(self._written)
        self._state.update(self._after)
        torch.clear_autocast_cache()
