"""The base class of all optimizers: ask, tell and step, and torch's interface around them.

`ask` draws a step's directions. `tell` gathers the losses from all ranks, computes the update,
records it in the log, and only then applies it. `step` is `ask`, a loop over the members, and
`tell`. A subclass gives its settings, its directions and its update.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx import directions, guards
from zogx._utils import checks, shards, torch_private
from zogx.directions import Bounds, Directions, Group, Options
from zogx.kernels import check_writable, draw_seed, step_seeds
from zogx.optim import inputs
from zogx.optim import state_dict as stored
from zogx.optim.diagnostics import Diagnostics, Stats
from zogx.optim.distributed import OtherRankError, Ranks
from zogx.optim.inputs import Settings, Weighed, all_of
from zogx.optim.log import LogWriter
from zogx.population import Population
from zogx.population.evaluator import CopyingEvaluator, Draw, Evaluator
from zogx.population.inference import OnReadEvaluator
from zogx.population.sharded import InGathersEvaluator, InShardsEvaluator, ShardedModules

Update = tuple[Weighed, Callable[[], None]]  # the weighed losses, and what writes the new weights

# The constructors' keywords that hold for all groups, and for the whole run.
_KEYWORDS = {*Options.__annotations__, "seed", "memory", "parallel", "process_group", "log"}
_NO_BLOCK = contextlib.nullcontext()


class Optimizer(torch_private.TorchOptimizer):
    """The class of all of zogx's optimizers, for annotations and ``isinstance``.

    Example:
        >>> x = torch.nn.Parameter(torch.zeros(2))
        >>> isinstance(zogx.optim.SNES([x], sigma=0.1), zogx.optim.Optimizer)
        True
    """

    _name: str  # as state dicts and logs store it
    _optional_state: Collection[str] = ()  # what a state may hold beside its `_state_names`
    _is_fused = False  # the update takes losses on a GPU, and parameters that still hold a member

    def __init__(
        self,
        params: Iterable[Any],
        defaults: dict[str, Any],
        options: Options,
        seed: int | None,
        memory: str,
        process_group: Any,
        parallel: str,
        bounds: tuple[Any, Any] | None = None,
        log: Any = None,
    ) -> None:
        self._check_group(defaults)
        if bounds is not None:  # only then, so that other state dicts stay as they were
            defaults = {**defaults, "bounds": directions.checked(bounds, ())}
        super().__init__(params, defaults)
        seed = draw_seed() if seed is None else checks.integer("seed", seed, 0, 64)
        _refuse_bounds_at_low_rank(self.param_groups, options)
        header = stored.Header(self._name, seed, 0, options)
        self._run = Run(self, header, memory, parallel, process_group, log)
        self._reset()

    # What a subclass gives.

    def _settings(self, group: Settings) -> dict[str, Any]:
        """Checks a parameter group, and returns the numbers that the update reads."""
        return {}

    def _check_group(self, group: Settings) -> None:
        """Checks a group that is added or loaded."""
        self._settings(group)

    def _noise_factor(self, group: Settings) -> float:
        """Returns the factor by which the group's noise is multiplied."""
        return checks.setting("sigma", group["sigma"], or_zero=False)

    @staticmethod
    def _state_names(group: Settings) -> Sequence[str]:
        """Names the tensors in a parameter's state after a step. Each has the parameter's shape."""
        return ()

    def _initialize(self) -> None:
        """Creates the state that has to exist before a step."""

    def _directions(self, groups: list[Group], seed: int, bounds: dict[int, Bounds]) -> Directions:
        """Returns this step's directions. `groups` has each group's trained parameters."""
        options = self._run.header.options
        return directions.directions_for(
            options.estimator, seed, options.distribution, options.low_rank, bounds
        )

    def _plan(self, draw: Draw, settings: list[Settings]) -> Any:
        """Returns the plan for `_compute_update`. An error here still reaches all ranks."""
        return settings

    def _compute_update(self, draw: Draw, plan: Any, losses: Tensor) -> Update:
        """Computes the update, and changes nothing. The function that it returns must not fail."""
        raise NotImplementedError

    # A step.

    @property
    def stats(self) -> Stats | None:
        """The last step's ``mean``, ``best`` and ``std`` of the losses, and kept ``directions``.

        It is None before the first step.
        """
        return self._run.stats

    def ask(self) -> Population:
        """Returns this step's members. Until ``tell``, it returns the same ones.

        Example:
            >>> x = torch.nn.Parameter(torch.zeros(2))
            >>> len(zogx.optim.SGD([x], lr=0.1, sigma=0.1, num_samples=8, method="forward").ask())
            9
        """
        return self._run.optimizer()._ask()

    @torch_private.uncompiled
    def tell(self, losses: Any) -> Tensor:
        """Takes the losses of ``population.local``, updates, and returns their finite mean.

        Example:
            >>> x = torch.nn.Parameter(torch.ones(1))
            >>> optimizer = zogx.optim.SGD([x], lr=0.25, sigma=0.5, distribution="rademacher")
            >>> (members,) = optimizer.ask().stack()
            >>> optimizer.tell(members.square().sum(1)).item(), x.item()
            (1.25, 0.5)
        """
        return torch_private.as_a_step(self._run.optimizer(), Optimizer._tell, losses)

    @torch_private.uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Tensor:  # type: ignore[override]
        """Evaluates each member, updates, and returns the mean of the finite losses.

        The closure runs without gradients and returns one loss. Draw the batch outside of it. If
        it raises, nothing has changed, and the step can be repeated.

        Example:
            >>> x = torch.nn.Parameter(torch.ones(1))
            >>> optimizer = zogx.optim.SGD([x], lr=0.25, sigma=0.5, distribution="rademacher")
            >>> optimizer.step(lambda: x.square().sum()).item(), x.item()
            (1.25, 0.5)
        """
        if closure is None and torch_private.is_called_by_distributed_checkpoint():
            self._allocate()
            return torch.tensor(torch.nan)
        optimizer = self._run.optimizer()
        with guards.signals_deferred(), optimizer._whole_step():
            return optimizer._take_step(lambda draw: optimizer._evaluate(draw, closure))

    def _ask(self) -> Population:
        run = self._run
        with run.evaluator.lock:
            if run.population is None:
                draw = self._current_draw()
                run.population = Population(draw, run.header.options, run.evaluator, run.failed)
            return run.population

    def _current_draw(self) -> Draw:
        """Returns this step's draw, and makes it if there is none yet."""
        run = self._run
        if run.evaluator.draw is None:
            with run.propagating_errors():
                run.evaluator.draw = self._draw()
        return run.evaluator.draw

    def _tell(self, losses: Any) -> Tensor:
        with guards.signals_deferred():
            self._run.evaluator.acquire("tell()")
            try:
                return self._take_step(lambda draw: inputs.all_losses(losses, draw.local))
            finally:
                self._run.evaluator.release()

    @contextlib.contextmanager
    def _whole_step(self) -> Iterator[None]:
        """Draws the directions and reserves the model, for a block that spans all of `step`."""
        _refuse_accelerates_accumulation()
        run = self._run
        with run.evaluator.lock:
            run.evaluator.check("step()")
            was_asked = run.evaluator.draw is not None
            self._current_draw()
            run.evaluator.acquire("step()")
        try:
            yield
        finally:
            if not was_asked:  # so that a repeat sees any settings that have changed since
                run.discard_population()
            run.evaluator.release()

    def _draw(self) -> Draw:
        """Checks the groups, and returns this step's parameters, directions and seeds."""
        run, ranks, header = self._run, self._run.ranks, self._run.header
        for group in self.param_groups:
            for name in self._keywords_in(group):
                run.refuse_change(name, group[name])
        self._initialize()
        run.bounds = inputs.bounds_of(self.param_groups)
        if ranks:
            ranks.check_same_start(header, self.param_groups, self.state, run.bounds)
        groups = inputs.trained_groups(self.param_groups, self._noise_factor)
        if not (self._is_fused and run.is_checked):  # a fused update checks them again
            check_writable([param for group in groups for param in group.params])
            run.is_checked = True
        run.diagnostics.check_sigma(self.param_groups, run.evaluator.dtypes, on_gpu=False)

        seed, torch_seed = step_seeds(header.seed, header.step, ranks.stream if ranks else 0)
        bounds = directions.by_leaf(run.bounds, groups) if any(run.bounds) else {}
        drawn = self._directions(groups, seed, bounds)
        members = header.options.members
        local = ranks.local(members) if ranks else range(members)
        return Draw(all_of(self.param_groups), groups, drawn, members, local, torch_seed)

    def _evaluate(self, draw: Draw, closure: Callable[[], Any] | None) -> Tensor:
        """Calls the closure for each member. The last one may stay in the parameters."""
        if not callable(closure):
            raise TypeError(
                f"step() needs a function that returns the loss, not {checks.describe(closure)};"
                " for losses that you have already, use ask() and tell()"
            )
        run, evaluator = self._run, self._run.evaluator
        gradients = run.diagnostics.gradients(draw.groups)
        losses = inputs.losses_of_members(closure, evaluator, draw)
        run.diagnostics.check_backward(gradients)
        inputs.check_unconverted(draw.params, evaluator.originals)
        if run.log or not self._is_fused:  # a fused update writes over that member
            evaluator.restore()
        return inputs.joined(losses)

    def _take_step(self, losses_of: Callable[[Draw], Tensor]) -> Tensor:
        """Gathers the losses, computes the update, records it, and applies it."""
        run, log, options = self._run, self._run.log, self._run.header.options
        with run.propagating_errors():
            draw = run.asked_draw()
            local_losses = losses_of(draw)
            settings = self._step_settings(draw)
            plan = self._plan(draw, settings)
            if log:
                log.prepare(run.header, draw, self.param_groups, self.state, run.bounds)
            guards.handle_pending_signals()

        losses = local_losses
        if run.ranks:
            losses = run.ranks.gather(losses, draw.members, run.header, settings, draw.groups)
        if log or not self._is_fused:  # both need the numbers on the host
            losses = losses.cpu()
        weighed, apply = self._compute_update(draw, plan, losses)
        summary = weighed.summary
        if options.nonfinite == "raise":
            summary = summary.cpu()  # a fused step's one wait for a GPU
            if not summary.tolist()[0]:
                inputs.refuse_losses(losses)
        run.diagnostics.check_losses(summary, options.maximize)
        if log:
            log.record(settings, weighed)

        apply()
        run.finish_step(Stats(weighed, options.maximize))
        if log:
            log.edits.note_update()
        if local_losses.is_cpu:
            return weighed.mean
        return weighed.mean.to(local_losses.device, non_blocking=True)

    def _step_settings(self, draw: Draw) -> list[Settings]:
        """Returns each group's present settings, but with the sigma that `ask` used."""
        pairs = zip(self.param_groups, draw.groups)
        return [self._settings(group) | {"sigma": drawn.sigma} for group, drawn in pairs]

    # Parameter groups.

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses a setting that would have no effect here."""
        if name in _KEYWORDS and hasattr(self, "_run"):
            self._run.refuse_change(name, value)
        elif hasattr(self, "_run") and (name in self.defaults or name == "bounds"):
            is_plain = isinstance(value, (int, float, tuple))
            if not (is_plain and all(value == group.get(name) for group in self.param_groups)):
                raise ValueError(
                    f"optimizer.{name} = {value!r} would have no effect; set group[{name!r}] for"
                    " each group of optimizer.param_groups"
                )
        super().__setattr__(name, value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, whose parameters are numbered after all others.

        Example:
            >>> x, y = (torch.nn.Parameter(torch.zeros(2)) for _ in range(2))
            >>> optimizer = zogx.optim.SGD([x], lr=0.1, sigma=0.1)
            >>> optimizer.add_param_group({"params": [y], "sigma": 0.01})
            >>> len(optimizer.ask().stack())
            2
        """
        group = inputs.checked_group(param_group)
        if shared := sorted(self._keywords_in(group)):
            raise ValueError(f"{shared[0]} holds for all groups; pass it to the optimizer itself")
        whole = {**self.defaults, **group, "params": inputs.tensors_of(group["params"])}
        self._check_group(whole)
        if (bounds := inputs.bounds_of([whole])[0]) is not None:
            group["bounds"] = bounds
        if not hasattr(self, "_run"):  # torch's constructor comes here too
            self._append(group)
            return
        run = self._run
        _refuse_bounds_at_low_rank([group], run.header.options)
        if not (run.ranks and run.ranks.has_shards):
            shards.refuse(whole["params"], "an optimizer that began without any", "make a new one")
        with guards.signals_deferred(), run.evaluator.lock:
            run.evaluator.check("add_param_group()")
            self._append(group)
            run.optimizer()._reset()

    def _append(self, group: dict[str, Any]) -> None:
        super().add_param_group(group)

    def _keywords_in(self, group: Settings) -> set[str]:
        """Returns the names in a group that can only hold for the whole optimizer."""
        return _KEYWORDS.intersection(group)

    def _reset(self) -> None:
        """Drops all that was checked or cached, since the parameters or the settings are new."""
        run = self._run
        run.discard_population()
        run.cache.clear()
        run.is_checked = False
        if run.ranks:
            run.ranks.reset(run.header.options.members, run.given["memory"])
        run.evaluator.reset(all_of(self.param_groups))
        self._initialize()
        # On a GPU it is checked now, so that no step waits for the device.
        run.diagnostics.check_sigma(self.param_groups, run.evaluator.dtypes, on_gpu=True)

    # State dicts and pickles.

    def state_dict(self) -> dict[str, Any]:
        """Returns the moments, seed, step count and settings, to load with ``weights_only=True``.

        With a log, it also records a fingerprint of the weights, where a later run can resume.

        Example:
            >>> optimizer = zogx.optim.Adam([torch.nn.Parameter(torch.ones(1))], 0.1, sigma=0.1)
            >>> optimizer.state_dict()["zogx"]["optimizer"]
            'Adam'
        """
        run = self._run
        with run.evaluator.lock:
            run.evaluator.check("state_dict()")
            with guards.signals_deferred():
                if run.log:
                    run.log.mark(all_of(self.param_groups))
                self._initialize()
            header = stored.write_header(run.header, self.param_groups)
            saved = self._torch_state(header)
        if torch_private.is_called_by_distributed_checkpoint():
            saved["param_groups"][0]["zogx"] = header
        return {**saved, "zogx": header}

    def _torch_state(self, header: dict[str, Any]) -> dict[str, Any]:
        """Returns torch's part of the state dict. A subclass may add entries to zogx's header."""
        saved = super().state_dict()
        needs_zeros = "torch.distributed.checkpoint" in sys.modules  # it loads only into tensors
        for saved_group, group in zip(saved["param_groups"], self.param_groups):
            for key, param in zip(saved_group["params"], group["params"]):
                state = saved["state"].get(key, {})
                if state or (needs_zeros and param.requires_grad):
                    saved["state"][key] = stored.completed(state, param, self._state_names(group))
        return saved

    def _allocate(self) -> None:
        """Lets a subclass allocate the state that torch.distributed.checkpoint loads into."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes, on any device and any number of ranks.

        ``memory``, ``process_group``, ``parallel`` and ``log`` stay as this optimizer has them.

        Example:
            >>> x = torch.nn.Parameter(torch.ones(1))
            >>> first, second = (zogx.optim.Adam([x], lr=0.1, sigma=0.1) for _ in range(2))
            >>> second.load_state_dict(first.state_dict())
            >>> first.ask().seed == second.ask().seed
            True
        """
        if not isinstance(state_dict, Mapping):
            raise ValueError(
                f"state_dict is {checks.describe(state_dict)}; pass what optimizer.state_dict()"
                " returned"
            )
        run = self._run
        loaded: stored.Loaded

        # Torch would cast the moments. So it only loads the groups and runs the user's hooks, and
        # these two hooks load the rest.
        def read(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            nonlocal loaded
            loaded = self._read(saved)
            return {"state": {}, "param_groups": loaded.groups}

        def install(_: Any) -> None:
            self._install(loaded)
            run.header = loaded.header
            if run.log:
                run.log.resume()
            run.optimizer()._reset()

        with (
            guards.signals_deferred(),
            run.evaluator.lock,
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            run.evaluator.check("load_state_dict()")
            super().load_state_dict(dict(state_dict))

    def _read(self, saved: Mapping[str, Any]) -> stored.Loaded:
        """Checks all of a state dict, and changes nothing."""
        loaded = stored.read(
            saved, self._name, self.param_groups, self._state_names, self._optional_state
        )
        for saved_group, group in zip(loaded.groups, self.param_groups):
            whole = {**dict.fromkeys(self.defaults), **saved_group, "params": group["params"]}
            self._check_group(whole)
            inputs.bounds_of([whole])
            for name in self._keywords_in(saved_group):
                del saved_group[name]
        _refuse_bounds_at_low_rank(loaded.groups, loaded.header.options)
        return loaded

    def _install(self, loaded: stored.Loaded) -> None:
        self.state.update(loaded.state)

    def __getstate__(self) -> dict[str, Any]:
        run = self._run
        run.evaluator.check("a copy of the optimizer")
        if run.given["log"] is not None or run.ranks:
            raise TypeError("an optimizer with a log or a group cannot be copied; use state_dict()")
        fields = {name: run.given[name] for name in ("memory", "parallel")}
        return {**super().__getstate__(), **fields, "zogx": stored.write_header(run.header, [])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: v for k, v in state.items() if k not in stored.PICKLED})
        if not stored.PICKLED.isdisjoint(state):  # load_state_dict comes here too, without them
            self._run = Run(self, *stored.read_pickled(state, self._name))
            self._reset()


class Run:
    """Holds all that changes from one step to the next, but for the optimizer's `state`.

    Wrappers such as Fabric's call an optimizer's methods with their own object as `self`, so an
    assigned attribute would not reach the optimizer. They do share its `Run`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        header: stored.Header,
        memory: str,
        parallel: str,
        process_group: Any = None,
        log: Any = None,
    ) -> None:
        self.optimizer: Any = weakref.ref(optimizer)  # the one inside any wrapper
        self.given = {"memory": memory, "parallel": parallel}
        self.given |= {"process_group": process_group, "log": log}
        params = all_of(optimizer.param_groups)
        checks.choice("parallel", parallel, ("members", "data"))
        self.ranks = None if process_group is None else Ranks(process_group, parallel, params)
        self.evaluator = _evaluator_for(memory, params, self.ranks)
        seed, has_log = header.seed, log is not None
        if self.ranks:
            seed, has_log = self.ranks.broadcast(seed, has_log)
        self.header = header._replace(seed=seed)
        self.log = LogWriter(log, self.ranks) if has_log else None
        self.evaluator.forbids_buffer_updates = has_log  # replay could not repeat them
        self.diagnostics = Diagnostics()
        self.stats: Stats | None = None
        self.population: Population | None = None
        self.bounds: list[Any] = []  # each group's bounds, as `ask` found them
        self.is_checked = False  # whether the parameters are known to be writable
        self.cache: dict[str, Any] = {}  # a subclass's, until the groups are new or loaded

    def asked_draw(self) -> Draw:
        """Returns the draw. It raises without an ask(), or while a CUDA graph is captured."""
        if self.evaluator.draw is None:
            raise RuntimeError("tell() needs an ask() first, and each ask() takes one tell()")
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "tell() and step() cannot be captured in a CUDA graph, since each replay would"
                " repeat one step's noise; capture only the evaluation of the members"
            )
        return self.evaluator.draw

    def finish_step(self, stats: Stats) -> None:
        """Counts a step whose update has been applied."""
        self.evaluator.commit()
        self.header = self.header._replace(step=self.header.step + 1)
        self.stats = stats
        self.discard_population()

    def discard_population(self) -> None:
        self.population = self.evaluator.draw = None

    def propagating_errors(self) -> contextlib.AbstractContextManager[None]:
        return self.ranks.propagating_errors() if self.ranks else _NO_BLOCK

    def failed(self, error: Exception) -> None:
        """Tells the other ranks of an error in a member's block, if the step cannot go on."""
        # With "skip" or "worst", the caller may catch it and tell a NaN for that member. With
        # shards, the other ranks would wait for this one to gather.
        if self.ranks is None or isinstance(error, OtherRankError):
            return
        if self.header.options.nonfinite == "raise" or self.ranks.has_shards:
            self.ranks.fail()

    def refuse_change(self, name: str, value: Any) -> None:
        """Raises if a constructor's keyword is given a new value, which would have no effect."""
        fixed = {**vars(self.header.options), "seed": self.header.seed, **self.given}[name]
        if value is not fixed and value != fixed:
            raise ValueError(
                f"{name} holds for all groups, and was fixed at {fixed!r} when the optimizer was"
                f" made; pass {name}={value!r} to a new optimizer"
            )


def _evaluator_for(memory: str, params: list[Tensor], ranks: Ranks | None) -> Evaluator:
    """Chooses how the members get into the model, with or without FSDP2's shards."""
    copies = checks.choice("memory", memory, ("copy", "inference")) == "copy"
    if not shards.any_in(params):
        ShardedModules(params)  # raises for FSDP2's gathered copies
        return CopyingEvaluator() if copies else OnReadEvaluator()
    if ranks is None:
        raise ValueError(
            "the parameters are DTensors, whose processes have to share their losses; pass"
            " process_group=torch.distributed.group.WORLD and parallel='data'"
        )
    return InShardsEvaluator(ranks.barrier) if copies else InGathersEvaluator(ranks.barrier)


def _refuse_accelerates_accumulation() -> None:
    """Refuses accelerate's gradient accumulation, which would drop all batches but the last."""
    accelerate = sys.modules.get("accelerate.optimizer")
    if accelerate and (count := accelerate.GradientState().num_steps) > 1:
        wrapper = accelerate.AcceleratedOptimizer.step.__code__
        if any(frame.f_code is wrapper for frame, _ in traceback.walk_stack(sys._getframe())):
            raise RuntimeError(
                f"gradient_accumulation_steps is {count}, so accelerate would skip steps and drop"
                " their batches; call prepared.optimizer.step with a closure that evaluates all"
                " the micro-batches"
            )


def _refuse_bounds_at_low_rank(groups: Iterable[Settings], options: Options) -> None:
    if any(group.get("bounds") is not None for group in groups):
        directions.refuse_bounds(options.low_rank)
