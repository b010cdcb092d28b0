"""The course of a step, and all that changes from one step to the next.

Wrappers such as Fabric's call an optimizer's methods on an object of their own, where an assigned
attribute would fork. So the optimizer never assigns one: it keeps a `Run`, which they share.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zogx._base import checks, interrupts, shards
from zogx._formats.edits import Edits
from zogx._formats.log import Layout
from zogx._formats.log_writer import LogWriter, NoLog, Position
from zogx._formats.state_dict import Header
from zogx._kernels.operators import step_seeds
from zogx._members.copied import CopyingEvaluator
from zogx._members.evaluator import Draw, Evaluator
from zogx._members.on_read import OnReadEvaluator
from zogx._members.population import Population
from zogx._members.sharded import InGathersEvaluator, InShardsEvaluator, Units
from zogx._optim import losses, mistakes
from zogx._optim.parameters import ParamGroups, all_of, bounds_of, trained_groups
from zogx._optim.stats import Health, Stats
from zogx._optim.workers import GroupOfWorkers, OneWorker, OtherWorkerError
from zogx._search import bounds, shaping
from zogx._search.low_rank import directions_for
from zogx._search.options import Options
from zogx._search.resolution import ResolutionCheck
from zogx._update.updater import State, Step, Update, Updater

EVALUATORS = {"copy": CopyingEvaluator, "inference": OnReadEvaluator}
SHARDED_EVALUATORS = {"copy": InShardsEvaluator, "inference": InGathersEvaluator}
KEYWORDS = {*Options.__annotations__, "seed", "memory", "parallel", "process_group", "log"}


class Run:
    def __init__(
        self,
        updater: Updater,
        header: Header,
        param_groups: ParamGroups,
        state: State,
        memory: str,
        parallel: str,
        process_group: Any = None,
        log: Any = None,
    ) -> None:
        self.updater, self._options, self._steps = updater, header.options, header.step
        self._given = {"memory": memory, "parallel": parallel}
        self._given |= {"process_group": process_group, "log": log}
        checks.choice("memory", memory, EVALUATORS)
        checks.choice("parallel", parallel, ("members", "data"))
        self.is_sharded = shards.any_in(all_of(param_groups))
        self._workers = OneWorker()
        if process_group is not None:
            self._workers = GroupOfWorkers(process_group, parallel, all_of(param_groups))
        writer = NoLog() if log is None else LogWriter(log, self._workers.whole)
        self.evaluator: Evaluator
        if self.is_sharded:
            self.evaluator = SHARDED_EVALUATORS[memory](self._workers.meet)
        else:
            Units(all_of(param_groups))  # which refuses FSDP2's gathered copies
            self.evaluator = EVALUATORS[memory]()
        self._seed, self._logs = self._workers.from_first(header.seed, log is not None)
        self.log = writer if self._workers.rank == 0 else NoLog()
        self._edits = Edits()

        self._population: Population | None = None
        self._told: list[Any] = []  # tell's losses, on their way through step
        self._resolution = ResolutionCheck()
        self._check_backward = mistakes.BackwardCheck()
        self._check_offload = mistakes.OffloadCheck()
        self.stats: Stats | None = None
        self.health = Health()
        self.start_over(param_groups, state)

    @property
    def header(self) -> Header:
        return Header(self.updater.name, self._seed, self._steps, self._options)

    @property
    def keywords(self) -> dict[str, Any]:
        return {**vars(self._options), "seed": self._seed, **self._given}

    def resume(self, header: Header, param_groups: ParamGroups, state: State) -> None:
        _, self._seed, self._steps, self._options = header
        self.log.resume()
        self._edits = Edits()
        self.start_over(param_groups, state)

    def start_over(self, param_groups: ParamGroups, state: State) -> None:
        """The parameters or the settings are new, so what was checked of them no longer holds."""
        self._discard_population()
        self._workers.reset()
        if self.is_sharded:
            mistakes.check_sharded(self._options.members, **self._given)
        self.evaluator.start_over(all_of(param_groups))
        self.updater.start_over()
        self.updater.sigmas(param_groups, state)  # so that they can be read before the first step
        self._check_resolution(param_groups, on_gpu=True)  # now, so that no step waits for a GPU

    def ask(self, param_groups: ParamGroups, state: State) -> Population:
        with self.evaluator.lock:
            if self._population is None or self.evaluator.draw is None:
                with self._failing_together():
                    draw = self.evaluator.draw or self._draw(param_groups, state)
                self.evaluator.draw = draw
                self._population = Population(
                    draw, self._options, self.evaluator, self._member_failed
                )
            return self._population

    @property
    def is_told(self) -> bool:
        return bool(self._told)

    def tell(self, told: Any, step: Callable[[None], Tensor]) -> Tensor:
        """It goes through the optimizer's own step, which hooks and schedulers watch."""
        with self.evaluator.lock:
            try:
                self._told = [told]
                return step(None)
            finally:
                self._told = []

    def step(self, param_groups: ParamGroups, state: State, closure: Any) -> Tensor:
        """Runs under shelter from Ctrl-C, which only the closure and `exposed` let in."""
        evaluator, options = self.evaluator, self._options
        with evaluator.lock:
            told, self._told, asked = self._told, [], evaluator.draw
            evaluator.occupy("tell()" if told else "step()")
        try:
            with self._failing_together():
                _check_call(closure, bool(told), bool(asked))
                draw = evaluator.draw = asked or self._draw(param_groups, state)
                position = Position(self.updater.name, self._seed, self._steps)
                layout = partial(_layout, param_groups, draw, self._bounds)
                edited = self._was_edited(draw.params)
                with self._lending(draw.params):
                    self.log.prepare(position, draw.params, layout, state, edited)

                if told:
                    own = losses.all_losses(told[0], draw.local)
                else:
                    own = self._evaluate(draw, closure)
                if not self.updater.is_fused:
                    evaluator.restore()
                update = self.updater.prepare(
                    Step(draw.directions, draw.groups, param_groups, state, evaluator.originals)
                )
                interrupts.exposed()

            leaves = [group.leaves for group in draw.groups]
            every = self._workers.losses(
                own, draw.members, lambda: (position, update.settings(), leaves)
            )
            every, weighed = self._weigh(every, update)
            mean = weighed.mean if own.is_cpu else weighed.mean.to(own.device, non_blocking=True)
            stats = Stats(every, weighed.kept, options.maximize)
            self.health.see(every, weighed.mean, weighed.kept, options.maximize)

            with self._workers.all_or_none() if self._logs else contextlib.nullcontext():
                update.take(weighed)
                self.log.record(update.settings, weighed)

            update.apply()
            evaluator.forget()
            self._steps, self.stats, asked = self._steps + 1, stats, None
            self._edits.note()
            return mean
        finally:
            if not asked:
                self._discard_population()
            evaluator.leave()

    def mark(self, params: list[Tensor]) -> None:
        """A state dict is being saved."""
        with self._lending(params):
            self.log.mark(params)

    def _was_edited(self, params: list[Tensor]) -> bool:
        """Only a log needs to know. Rank 0 writes it, but cannot see the others' shards."""
        if self._logs and self.is_sharded:
            return self._edits.found(params, self._workers.anyone)
        return self._logs and self._workers.rank == 0 and self._edits.found(params)

    def _lending(self, params: list[Tensor]) -> contextlib.AbstractContextManager[None]:
        """A log's fingerprints are of whole tensors, and only rank 0 knows when it needs one."""
        lends = self.is_sharded and self._logs
        return self._workers.lending(params) if lends else contextlib.nullcontext()

    def _draw(self, param_groups: ParamGroups, state: State) -> Draw:
        params, options, members = all_of(param_groups), self._options, self._options.members
        for group in param_groups:
            for name in KEYWORDS.intersection(group).difference(self.updater.group_keywords):
                mistakes.refuse_ignored(name, group[name], self.keywords)
        sigmas, self._bounds = self.updater.sigmas(param_groups, state), bounds_of(param_groups)
        sides = [torch.as_tensor(side) for pair in self._bounds if pair for side in pair]
        shared = [*params, *sigmas.values(), *sides]
        self._workers.agree((self.header, self._given["parallel"]), shared, members)
        groups = trained_groups(param_groups, self.updater.sigma)
        self._check_offload(groups)
        self._check_resolution(param_groups, on_gpu=False)
        seed, torch_seed = step_seeds(self._seed, self._steps, self._workers.stream)
        limits = bounds.by_leaf(self._bounds, groups) if sides else {}
        source = options.estimator, seed, options.distribution, options.low_rank
        directions = directions_for(*source, sigmas, limits)
        return Draw(params, groups, directions, members, self._workers.local(members), torch_seed)

    def _evaluate(self, draw: Draw, closure: Callable[[], Any]) -> Tensor:
        """The last member may stay in the parameters, since the update writes over it."""
        self.evaluator.prepare(draw)
        found = []
        with torch.no_grad(), self._check_backward.around(draw.groups):
            for member in draw.local:
                with self.evaluator.showing(draw, member):
                    found.append(losses.one_loss(interrupts.exposed(closure)))
        return losses.joined(found)

    def _weigh(self, every: Tensor, update: Update) -> tuple[Tensor, shaping.Weighed]:
        raises = self._options.nonfinite == "raise"
        if not every.is_cpu and (raises or self._logs or not self.updater.is_fused):
            every = every.cpu()  # a fused step's one wait for a GPU
        weighed = update.weigh(every, self._options)
        if raises and not weighed.kept:
            losses.refuse(every)
        return every, weighed

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        try:
            yield
        except OtherWorkerError:
            raise
        except BaseException:
            self._workers.fail()
            raise

    def _member_failed(self, error: Exception) -> None:
        if isinstance(error, OtherWorkerError):
            return
        # With "skip" or "worst", the caller may catch the error and tell a NaN for that member.
        # With shards, the others would wait for this process to gather.
        if self._options.nonfinite == "raise" or self.is_sharded:
            self._workers.fail()

    def _discard_population(self) -> None:
        self.evaluator.draw = self._population = None

    def _check_resolution(self, param_groups: ParamGroups, on_gpu: bool) -> None:
        scalar = [g for g in param_groups if not getattr(g["sigma"], "ndim", 0)]
        if scalar and self._resolution.is_due(min(float(group["sigma"]) for group in scalar)):
            pairs = [(p, float(group["sigma"])) for group in scalar for p in group["params"]]
            pairs = [pair for pair in pairs if pair[0].requires_grad]
            if any(param.is_cuda for param, _ in pairs) == on_gpu:
                self._resolution(pairs, self.evaluator.dtypes)


def _check_call(closure: Any, told: bool, asked: bool) -> None:
    if told and not asked:
        raise RuntimeError("tell() needs an ask() first, and each ask() takes one tell()")
    if not told and not callable(closure):
        raise TypeError(
            f"step() needs a function that returns the loss, not {checks.describe(closure)}; for"
            " losses that you have already, use ask() and tell()"
        )


def _layout(param_groups: ParamGroups, draw: Draw, limits: list[Any]) -> Layout:
    trained = {leaf for group in draw.groups for leaf in group.leaves}
    frozen = [leaf for leaf in range(len(draw.params)) if leaf not in trained]
    sizes = [len(group["params"]) for group in param_groups]
    source = draw.directions.distribution, draw.directions.low_rank or None
    plain = [pair and [x.tolist() if isinstance(x, Tensor) else x for x in pair] for pair in limits]
    return Layout(sizes, frozen, *source, plain if any(plain) else None)
