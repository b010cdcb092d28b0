"""The course of a step, which all optimizers share."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._base import checks, torch_private
from zogx._formats import state_dict as state
from zogx._formats.fingerprint import fingerprint
from zogx._formats.log import Layout
from zogx._formats.log_writer import Journal
from zogx._kernels import native
from zogx._kernels.noise import draw_seed
from zogx._members.copied import Keeper
from zogx._members.population import Population
from zogx._members.scratch import Scratch
from zogx._optim import losses as _losses
from zogx._optim.parameters import all_of, checked_group, live_groups, weight_limit
from zogx._optim.ranks import Alone, Together
from zogx._search import shaping
from zogx._search.directions import Directions
from zogx._search.options import Options
from zogx._search.resolution import ResolutionCheck
from zogx._update.fused import Update
from zogx._update.rules import Rule


class _Told(NamedTuple):
    """Takes a closure's place, so that tell goes through step, which hooks and schedulers watch."""

    losses: Any


class Optimizer(torch.optim.Optimizer):
    _rule: Rule
    _agreed: bool
    _pending: Population | None = None

    def __init__(
        self,
        params: Iterable[Any],
        defaults: dict[str, Any],
        options: Options,
        seed: int | None,
        memory: str,
        process_group: Any,
        parallel: str,
        log: str | os.PathLike[str] | None,
    ) -> None:
        self._rule.settings(defaults)
        checks.choice("memory", memory, ("copy", "inference"))
        self._parallel = checks.choice("parallel", parallel, ("members", "data"))
        seed = None if seed is None else checks.integer("seed", seed, 0, 64)
        journal = None if log is None else Journal(log)
        super().__init__(params, defaults)

        self._options, self._step = options, 0
        self._keeper = Keeper() if memory == "copy" else None
        self._scratch = Scratch()
        self._ranks = (
            Alone()
            if process_group is None
            else Together(process_group, parallel, all_of(self.param_groups))
        )
        self._seed = self._ranks.first(draw_seed() if seed is None else seed)
        self._journal = journal if self._ranks.rank == 0 else None
        self._logs = bool(self._ranks.first(journal is not None))
        self._resolution = ResolutionCheck()
        self._start_over()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, whose parameters are numbered after all others.

        Example:
            >>> x, y = (torch.nn.Parameter(torch.zeros(2)) for _ in range(2))
            >>> optimizer = zogx.optim.SGD([x], lr=0.1, sigma=0.1)
            >>> optimizer.add_param_group({"params": [y], "sigma": 0.01})
            >>> len(optimizer.ask().stack())
            2
        """
        self._outside_members("add_param_group()")
        super().add_param_group(checked_group(param_group, self.defaults, self._rule))
        if hasattr(self, "_ranks"):  # torch's constructor comes here too, before there are any
            self._start_over()

    def ask(self) -> Population:
        """Returns this step's members. Until ``tell``, it returns the same ones.

        Example:
            >>> x = torch.nn.Parameter(torch.zeros(2))
            >>> len(zogx.optim.SGD([x], lr=0.1, sigma=0.1, num_samples=8, method="forward").ask())
            9
        """
        if self._pending is not None:
            return self._pending
        self._agree()
        params, options = all_of(self.param_groups), self._options
        groups = live_groups(self.param_groups, self._rule)
        self._check_resolution(on_gpu=False)
        seed, _ = native.library.step_seeds(self._seed, self._step, 0)
        _, torch_seed = native.library.step_seeds(self._seed, self._step, self._ranks.stream)
        directions = Directions(options.estimator, seed, options.distribution, options.low_rank)
        local = self._ranks.local(options.members)
        self._pending = Population(
            params,
            groups,
            directions,
            options.members,
            local,
            torch_seed,
            self._keeper,
            self._scratch,
        )
        return self._pending

    def tell(self, losses: Any) -> Tensor:
        """Takes the losses of ``population.local``, updates, and returns their finite mean.

        Example:
            >>> x = torch.nn.Parameter(torch.ones(1))
            >>> optimizer = zogx.optim.SGD([x], lr=0.25, sigma=0.5, distribution="rademacher")
            >>> (members,) = optimizer.ask().stack()
            >>> optimizer.tell(members.square().sum(1)).item(), x.item()
            (1.25, 0.5)
        """
        if self._pending is None:
            raise RuntimeError("tell() needs an ask() first, and each ask() takes one tell()")
        return self.step(_Told(losses))

    @torch_private.uncompiled
    def step(self, closure: Callable[[], Any] | _Told | None = None) -> Tensor:  # type: ignore[override]
        """Evaluates each member, updates, and returns the mean of the finite losses.

        The closure runs without gradients and returns one loss. Draw the batch outside of it. If
        it raises, nothing has changed, and the step can be repeated.

        Example:
            >>> x = torch.nn.Parameter(torch.ones(1))
            >>> optimizer = zogx.optim.SGD([x], lr=0.25, sigma=0.5, distribution="rademacher")
            >>> optimizer.step(lambda: x.square().sum()).item(), x.item()
            (1.25, 0.5)
        """
        if not (callable(closure) or isinstance(closure, _Told)):
            raise TypeError(
                f"step() needs a function that returns the loss, not {checks.describe(closure)};"
                " for losses that you have already, use ask() and tell()"
            )
        self._outside_members("tell()" if isinstance(closure, _Told) else "step()")
        asked = self._pending is not None
        self._agree()
        try:
            # The weights are restored by the update itself, or else on the way out.
            with contextlib.ExitStack() as borrowed, torch.no_grad():
                try:
                    population = self.ask()
                    settings = self._settings(population)
                    update = Update(self._rule, population._groups, settings, self.state)
                    self._prepare_log(population)
                    losses = self._evaluate(population, closure, borrowed)
                except BaseException:
                    self._ranks.fail(self._options.members)
                    raise
                return self._learn(population, settings, update, losses)
        finally:
            if not asked:
                self._move_on()

    def _agree(self) -> None:
        if not self._agreed:
            facts = self._rule.name, self._options, self._parallel, self._seed, self._step
            weights = fingerprint(all_of(self.param_groups))
            self._ranks.agree({"settings": facts, "weights": weights})
            self._agreed = True

    def _settings(self, population: Population) -> list[list[float]]:
        """As they are now, but with the sigma that the members were made with."""
        pairs = zip(self.param_groups, population._groups)
        return [self._rule.settings({**now, "sigma": then.sigma}) for now, then in pairs]

    def _prepare_log(self, population: Population) -> None:
        if self._journal:
            params, options = population._params, self._options
            live = {leaf for group in population._groups for leaf in group.leaves}
            sizes = [len(group["params"]) for group in self.param_groups]
            frozen = [leaf for leaf in range(len(params)) if leaf not in live]
            layout = Layout(sizes, frozen, options.distribution, options.low_rank)
            self._journal.prepare(self._rule, self._seed, self._step, params, layout, self.state)

    @staticmethod
    def _evaluate(
        population: Population, closure: Callable[[], Any] | _Told, borrowed: contextlib.ExitStack
    ) -> Tensor:
        if isinstance(closure, _Told):
            return _losses.all_losses(closure.losses, population.local)
        borrowed.enter_context(population._borrowing())
        losses = []
        for member in population.local:
            with population._showing(member):
                losses.append(_losses.one_loss(closure()))
        return _losses.joined(losses)

    def _learn(
        self, population: Population, settings: list[list[float]], update: Update, own: Tensor
    ) -> Tensor:
        options, groups = self._options, population._groups
        facts = self._step, settings, [group.leaves for group in groups]
        losses = self._ranks.losses(own, len(population), facts)
        if options.nonfinite == "raise" or self._journal:
            losses = losses.cpu()  # the step's one wait for a GPU
        limit = weight_limit(self._rule, groups, options)
        slopes, enabled, mean = shaping.weigh(losses, options, limit)
        if options.nonfinite == "raise" and not enabled:
            _losses.refuse_nonfinite(losses)
            raise ValueError(
                f"losses up to {losses.abs().max().item():g} give an estimate that would overflow."
                " Nothing has changed. Scale the losses down, or pass shaping='rank'."
            )

        if True:
            with self._ranks.together() if self._logs else contextlib.nullcontext():
                if self._journal:
                    self._journal.step(settings, slopes.tolist() if enabled else [])
            originals = self._keeper.originals if self._keeper else None
            update.apply(population._directions, slopes, enabled, originals)
            if self._keeper:
                self._keeper.release()
            self._step += 1
            self._move_on()
        return mean if own.is_cpu else mean.to(own.device, non_blocking=True)

    def state_dict(self) -> dict[str, Any]:
        """Returns the moments, seed, step count and settings, to load with ``weights_only=True``.

        With a log, it also records a fingerprint of the weights, where a later run can resume.

        Example:
            >>> optimizer = zogx.optim.Adam([torch.nn.Parameter(torch.ones(1))], 0.1, sigma=0.1)
            >>> optimizer.state_dict()["zogx"]["format"]
            1
        """
        self._outside_members("state_dict()")
        if self._journal:
            self._journal.mark(all_of(self.param_groups))
        head = state.header(self._rule, self._seed, self._step, self._options, self.param_groups)
        return {**super().state_dict(), "zogx": head}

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
        self._outside_members("load_state_dict()")
        loaded = state.read(state_dict, self._rule, self.param_groups)
        if True:
            # Torch would cast the moments to their parameters' dtypes.
            super().load_state_dict({**state_dict, "state": {}})
            self.state.update(loaded.state)
            self._seed, self._step, self._options = loaded.seed, loaded.step, loaded.options
            if self._journal:
                self._journal.resume()
            self._start_over()

    def __getstate__(self) -> dict[str, Any]:
        self._outside_members("a copy of the optimizer")
        if self._logs or isinstance(self._ranks, Together):
            raise TypeError("an optimizer with a log or a group cannot be copied; use state_dict()")
        names = "_options _seed _step _parallel _ranks _journal _logs _resolution _agreed"
        own = {name: getattr(self, name) for name in names.split()}
        buffers = {"_keeper": self._keeper and Keeper(), "_scratch": Scratch()}
        return {**super().__getstate__(), **own, **buffers}

    def _outside_members(self, action: str) -> None:
        if self._pending is not None:
            self._pending._check(action)

    def _move_on(self) -> None:
        if self._pending is not None:
            self._pending._stale, self._pending = True, None

    def _start_over(self) -> None:
        """The parameters or the settings are new, so what was checked of them no longer holds."""
        self._move_on()
        self._agreed = not isinstance(self._ranks, Together)
        self._check_resolution(on_gpu=True)  # now, so that no step has to wait for the GPU

    def _check_resolution(self, on_gpu: bool) -> None:
        if self._resolution.is_due(min(float(group["sigma"]) for group in self.param_groups)):
            pairs = [(p, float(g["sigma"])) for g in self.param_groups for p in g["params"]]
            pairs = [pair for pair in pairs if pair[0].requires_grad]
            if any(param.is_cuda for param, _ in pairs) == on_gpu:
                self._resolution(pairs)
