"""Zero-order gradient descent, and the fused update that Adam shares with it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx import kernels
from zogx._utils import checks
from zogx.directions import Directions, Group, Options
from zogx.kernels import Kernel, RuleId
from zogx.optim import inputs
from zogx.optim.inputs import Settings, State
from zogx.optim.optimizer import Optimizer, Update
from zogx.population.evaluator import Draw


class FusedOptimizer(Optimizer):
    """An optimizer whose update is one kernel of csrc/core/rules.h. Its state starts at zero.

    Its settings, state and kernel are static methods, since `replay` has no optimizer.
    """

    _is_fused = True
    _largest_gradient, _largest_fp64_gradient = 1e38, 1e307  # that the rule can work with

    @staticmethod
    def _kernel(settings: Settings, step: int) -> Kernel:
        """Returns the rule and its numbers for a parameter's `step`-th update, counted from 1."""
        raise NotImplementedError

    def _plan(self, draw: Draw, settings: list[Settings]) -> FusedUpdate:
        originals = self._run.evaluator.originals
        return FusedUpdate(type(self), draw.groups, settings, self.state, originals)

    def _compute_update(self, draw: Draw, plan: FusedUpdate, losses: Tensor) -> Update:
        options = self._run.header.options
        is_fp64 = all(param.dtype == torch.float64 for param in plan.new_state)
        largest = self._largest_fp64_gradient if is_fp64 else self._largest_gradient
        weighed = inputs.weigh(losses, options, inputs.slope_limit(largest, draw, options))
        plan.send(weighed.slopes, weighed.summary)
        return weighed, lambda: plan.apply(draw.directions, self.state)


class SGD(FusedOptimizer):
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
        top: Keep only this many directions, judged by their best member.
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

    _name = "SGD"
    _optional_state = ("momentum_buffer",)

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
        bounds: tuple[Any, Any] | None = None,
    ) -> None:
        defaults = {"lr": lr, "sigma": sigma, "momentum": momentum, "weight_decay": weight_decay}
        options = Options(
            num_samples, method, distribution, maximize, nonfinite, top, shaping, low_rank
        )
        super().__init__(
            params, defaults, options, seed, memory, process_group, parallel, bounds, log
        )

    @staticmethod
    def _settings(group: Settings) -> dict[str, Any]:
        names = "lr", "weight_decay", "momentum"
        settings = {name: checks.setting(name, group[name]) for name in names}
        return settings | {"sigma": checks.setting("sigma", group["sigma"], or_zero=False)}

    @staticmethod
    def _state_names(group: Settings) -> Sequence[str]:
        return ("momentum_buffer",) if group["momentum"] else ()

    @staticmethod
    def _kernel(settings: Settings, step: int) -> Kernel:
        numbers = [settings["lr"], settings["weight_decay"]]
        if settings["momentum"]:
            return Kernel(RuleId.MOMENTUM, [*numbers, settings["momentum"]])
        return Kernel(RuleId.SGD, numbers)


class _Call(NamedTuple):
    """The arguments of one call of the update kernel."""

    group: Group
    originals: list[Tensor]
    moments: list[Tensor]
    kernel: Kernel
    device: torch.device


class FusedUpdate:
    """Plans a step as one kernel call for each group, device and step count, and applies it.

    `originals` has the parameters' values by leaf, if the parameters still hold a member.
    """

    def __init__(
        self,
        rule: type[FusedOptimizer],
        groups: Sequence[Group],
        settings: Sequence[Settings],
        state: State,
        originals: Mapping[int, Tensor],
    ) -> None:
        self.new_state: dict[Tensor, dict[str, Any]] = {}
        self._calls: list[_Call] = []
        self._written: list[Tensor] = []
        for group, numbers in zip(groups, settings):
            names = rule._state_names(numbers)
            calls: dict[tuple[int, torch.device], _Call] = {}
            for param, leaf in zip(group.params, group.leaves):
                after = self.new_state[param] = dict(state.get(param, ()))
                step = after["step"] = after.get("step", 0) + 1  # one that was frozen lags behind
                key = step, param.device
                if (call := calls.get(key)) is None:
                    kernel = rule._kernel(numbers, step)
                    call = calls[key] = _Call(Group([], [], group.sigma), [], [], kernel, key[1])
                call.group.params.append(param)
                call.group.leaves.append(leaf)
                if originals:
                    call.originals.append(originals[leaf])
            for call in calls.values():
                call.moments.extend(self._checked_moments(call.group.params, names))
                self._written += call.group.params + call.moments
                self._calls.append(call)
        if len(self._calls) > 1:  # their tensors must not overlap each other either
            kernels.check_writable(self._written)

    def _checked_moments(self, params: list[Tensor], names: Sequence[str]) -> list[Tensor]:
        """Returns the parameters' moments, once the kernel has said that it takes all of them."""
        states = [self.new_state[param] for param in params]
        try:
            kernels.check_writable(params, moments := [x[name] for x in states for name in names])
        except (KeyError, ValueError, RuntimeError):  # they are new, or the model has moved
            for param, state in zip(params, states):
                state.update({name: _moment(state, name, param) for name in names})
            kernels.check_writable(params, moments := [x[name] for x in states for name in names])
        return moments

    def send(self, slopes: Tensor, enabled: Tensor) -> None:
        """Copies the slopes to each device. If `enabled` begins with 0, the step is skipped."""
        self._numbers = {}
        for device in {call.device for call in self._calls}:
            if device == slopes.device:
                self._numbers[device] = slopes, enabled
            else:  # a number on the host travels with the launch
                flag = enabled if enabled.is_cpu else enabled.to(device)
                self._numbers[device] = slopes.to(device, non_blocking=device.type != "cpu"), flag

    def apply(self, directions: Directions, state: dict[Tensor, Any]) -> None:
        for group, originals, moments, kernel, device in self._calls:
            directions.update(group, originals, moments, kernel, *self._numbers[device])
            directions.clip(group.params, group)
        kernels.mark_written(self._written)
        state.update(self.new_state)
        torch.clear_autocast_cache()


def _moment(state: Mapping[str, Any], name: str, param: Tensor) -> Tensor:
    """Returns a moment as the kernel needs it: zero at first, and on its parameter's device."""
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
