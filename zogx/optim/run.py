"""Implements ask(), tell() and step().

Wrappers such as Fabric's call an optimizer's methods with their own object as `self`, so an
assigned attribute would not reach the optimizer. Its changing values therefore live in a `Run`,
which both share.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from zogx import directions as bounds
from zogx._utils import checks, signals
from zogx.directions import Options
from zogx.kernels import check_writable, step_seeds
from zogx.optim import losses, parameters
from zogx.optim.algorithm import Algorithm, Step
from zogx.optim.diagnostics import Diagnostics, Stats, summarise
from zogx.optim.distributed import OneRank, OtherRankError, Ranks
from zogx.optim.evaluators import evaluator_for
from zogx.optim.state_dict import Header
from zogx.optim.step_log import StepLog
from zogx.population import Population
from zogx.population.evaluator import Draw

KEYWORDS = {*Options.__annotations__, "seed", "memory", "parallel", "process_group", "log"}


class Run:
    """All that changes from one step to the next, but for the optimizer's `state`."""

    _population: Population | None
    _is_checked: bool

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        algorithm: Algorithm,
        header: Header,
        memory: str,
        parallel: str,
        process_group: Any = None,
        log: Any = None,
    ) -> None:
        self.optimizer: Any = weakref.ref(optimizer)  # the one inside any wrapper
        self.algorithm, self._options, self._steps = algorithm, header.options, header.step
        self._given = {"memory": memory, "parallel": parallel}
        self._given |= {"process_group": process_group, "log": log}
        params = parameters.all_of(optimizer.param_groups)
        checks.choice("parallel", parallel, ("members", "data"))

        self.ranks = OneRank() if process_group is None else Ranks(process_group, parallel, params)
        self.evaluator = evaluator_for(memory, params, self.ranks)
        self._seed, has_log = self.ranks.broadcast(header.seed, log is not None)
        self.log = StepLog(log, self.ranks, self.evaluator) if has_log else None
        self.diagnostics: Diagnostics | None = Diagnostics(self.evaluator)
        self.stats: Stats | None = None
        self.reset()

    def ask(self) -> Population:
        with self.evaluator.lock:
            if self._population is None:
                with self.ranks.propagate_errors:
                    draw = self.evaluator.draw = self._draw()
                self._population = Population(draw, self._options, self.evaluator, self._failed)
            return self._population

    def tell(self, told: Any) -> Tensor:
        self.evaluator.acquire("tell()")
        try:
            return self._tell(lambda draw: losses.all_losses(told, draw.local))
        finally:
            self.evaluator.release()

    def step(self, closure: Callable[[], Any] | None) -> Tensor:
        return self.asking(lambda: self._tell(lambda draw: self._evaluate(draw, closure)))

    def asking(self, take_step: Callable[[], Tensor]) -> Tensor:
        """Calls a function that takes a whole step, with the model reserved and a draw at hand."""
        with self.evaluator.lock:
            self.evaluator.check("step()")
            was_asked = self._population is not None
            self.ask()
            self.evaluator.acquire("step()")
        try:
            return take_step()
        finally:
            if not was_asked:  # so that a repeat sees any settings that have changed since
                self._discard_population()
            self.evaluator.release()

    def _tell(self, losses_of: Callable[[Draw], Tensor]) -> Tensor:
        """Gathers the losses, weighs them, records the step, and applies it."""
        options, log, draw = self._options, self.log, self.evaluator.draw
        with self.ranks.propagate_errors:
            draw = checked(draw)
            own = losses_of(draw)
            step = self.describe(draw)
            update = self.algorithm.update(step)
            if log:
                log.prepare(self.header, draw, step, self.optimizer().param_groups, self._limits)
            signals.allow_interrupts()

        every = self.ranks.gather(own, draw.members, self.header, step)
        if log or not self.algorithm.is_fused:  # which need the numbers on the host
            every = every.cpu()
        weighed = update.compute(every, options)
        summary = self.summarise(every, weighed.kept, weighed.mean)
        if options.nonfinite == "raise":
            summary = summary.cpu()  # a fused step's one wait for a GPU
            if not summary[0]:
                losses.refuse(every)
        stats = Stats(every, weighed.kept, options.maximize)
        if self.diagnostics:
            self.diagnostics.check_losses(summary, options.maximize)
        if log:
            log.record(step, weighed)

        update.apply()
        self.finish(stats)
        if log:
            log.applied()
        return weighed.mean if own.is_cpu else weighed.mean.to(own.device, non_blocking=True)

    def summarise(self, every: Tensor, kept: Tensor, mean: Tensor) -> Tensor:
        in_full = self.diagnostics is not None and self.diagnostics.needs_full_summary
        return summarise(every, kept, mean, in_full)

    def finish(self, stats: Stats) -> None:
        """Counts a step whose update has been applied."""
        self.evaluator.commit()
        self._steps, self.stats = self._steps + 1, stats
        self._discard_population()

    def _draw(self) -> Draw:
        """Checks the groups, and returns this step's parameters, directions and seeds."""
        algorithm, options = self.algorithm, self._options
        param_groups, state = self.optimizer().param_groups, self.optimizer().state
        for group in param_groups:
            for name in KEYWORDS.intersection(group).difference(algorithm.group_keywords):
                self.refuse_change(name, group[name])
        algorithm.initialize(param_groups, state)
        limits = self._limits = parameters.bounds_of(param_groups)
        self.ranks.check_same_start(self.header, param_groups, state, limits)
        groups = parameters.trained_groups(param_groups, algorithm.sigma)
        if not (algorithm.is_fused and self._is_checked):  # a fused update checks them again
            check_writable([param for group in groups for param in group.params])
            self._is_checked = True
        if self.diagnostics:
            self.diagnostics.check_sigma(param_groups, on_gpu=False)
        seed, torch_seed = step_seeds(self._seed, self._steps, self.ranks.stream)
        clips = bounds.by_leaf(limits, groups) if any(limits) else {}
        directions = algorithm.distribution(param_groups, groups, state, options, seed, clips)
        params, members = parameters.all_of(param_groups), options.members
        return Draw(params, groups, directions, members, self.ranks.local(members), torch_seed)

    def _evaluate(self, draw: Draw, closure: Callable[[], Any] | None) -> Tensor:
        """Calls the closure for each member. The last one may stay in the parameters."""
        if not callable(closure):
            raise TypeError(
                f"step() needs a function that returns the loss, not {checks.describe(closure)};"
                " for losses that you have already, use ask() and tell()"
            )
        if self.diagnostics:
            closure, gradients = self.diagnostics.watched(closure), self.diagnostics.gradients(draw)
        self.evaluator.prepare(draw)
        found = []
        with torch.no_grad():
            for member in draw.local:
                with self.evaluator.showing(draw, member):
                    found.append(losses.one_loss(signals.allow_interrupts(closure)))
        if self.diagnostics:
            self.diagnostics.check_backward(gradients)
        _check_unconverted(draw.params, self.evaluator.originals)
        if self.log or not self.algorithm.is_fused:  # a fused update writes over that member
            self.evaluator.restore()
        return losses.joined(found)

    def describe(self, draw: Draw) -> Step:
        """Collects the update's inputs: the current settings, but the sigma that ask() used."""
        pairs = zip(self.optimizer().param_groups, draw.groups)
        settings = [self.algorithm.settings(own) | {"sigma": drawn.sigma} for own, drawn in pairs]
        state, originals = self.optimizer().state, self.evaluator.originals
        return Step(draw.directions, draw.groups, settings, state, originals)

    def _failed(self, error: Exception) -> None:
        """Tells the other ranks of an error in a member's block, if the step cannot go on."""
        # With "skip" or "worst", the caller may catch it and tell a NaN for that member. With
        # shards, the other ranks would wait for this one to gather.
        is_final = self._options.nonfinite == "raise" or self.ranks.has_shards
        if is_final and not isinstance(error, OtherRankError):
            self.ranks.fail()

    def _discard_population(self) -> None:
        self._population = None
        self.evaluator.draw = None

    @property
    def header(self) -> Header:
        return Header(self.algorithm.name, self._seed, self._steps, self._options)

    @property
    def keywords(self) -> dict[str, Any]:
        return {**vars(self._options), "seed": self._seed, **self._given}

    def refuse_change(self, name: str, value: Any) -> None:
        """Raises if a constructor's keyword is given a new value, which would have no effect."""
        if value is not (own := self.keywords[name]) and value != own:
            raise ValueError(
                f"{name} holds for all groups, and was fixed at {own!r} when the optimizer was"
                f" made; pass {name}={value!r} to a new optimizer"
            )

    def resume(self, header: Header) -> None:
        """Takes the seed, step count and options of a state dict that has been loaded."""
        _, self._seed, self._steps, self._options = header
        if self.log:
            self.log.resume()
        self.reset()

    def reset(self) -> None:
        """Drops all that was checked or cached, since the parameters or the settings are new."""
        param_groups = self.optimizer().param_groups
        self._discard_population()
        self._is_checked = False
        self.ranks.reset(self._options.members, self._given["memory"])
        self.evaluator.reset(parameters.all_of(param_groups))
        self.algorithm.reset()
        self.algorithm.initialize(param_groups, self.optimizer().state)
        if self.diagnostics:  # now, so that no step waits for a GPU
            self.diagnostics.check_sigma(param_groups, on_gpu=True)


def _check_unconverted(params: list[Tensor], originals: Mapping[int, Tensor]) -> None:
    for leaf, old in originals.items():
        new = params[leaf]
        if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            raise RuntimeError(
                f"the closure turned parameter {leaf} into {checks.describe(new)} on {new.device};"
                " convert or move the model between steps"
            )


def checked(draw: Draw | None) -> Draw:
    """Returns the draw. It raises without an ask(), or while a CUDA graph is captured."""
    if draw is None:
        raise RuntimeError("tell() needs an ask() first, and each ask() takes one tell()")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "tell() and step() cannot be captured in a CUDA graph, since each replay would repeat"
            " one step's noise; capture only the evaluation of the members"
        )
    return draw
