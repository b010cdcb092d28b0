"""What all optimizers share: torch's interface, over a `Run`."""

from __future__ import annotations

import inspect
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from zogx._utils import checks, shards, signals, torch_private
from zogx.directions import Options, refuse_bounds
from zogx.directions import checked as checked_bounds
from zogx.kernels import draw_seed
from zogx.optim import pickles
from zogx.optim import state_dict as stored
from zogx.optim.algorithm import Algorithm
from zogx.optim.diagnostics import Stats
from zogx.optim.parameters import all_of, bounds_of, checked_group, tensors_of
from zogx.optim.run import KEYWORDS, Run
from zogx.population import Population

Constructor = TypeVar("Constructor", bound=Callable[..., None])


class Optimizer(torch_private.TorchOptimizer):
    """The class of all of zogx's optimizers, for annotations and ``isinstance``.

    Example:
        >>> x = torch.nn.Parameter(torch.zeros(2))
        >>> isinstance(zogx.optim.SNES([x], sigma=0.1), zogx.optim.Optimizer)
        True
    """

    def _algorithm(self) -> Algorithm:
        """Creates the algorithm. A subclass sets this to its algorithm's class."""
        raise TypeError("zogx.optim.Optimizer is only a base class; use SGD, Adam or another one")

    def __init__(
        self,
        params: Iterable[Any],
        defaults: dict[str, Any],
        *,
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
        algorithm = self._algorithm()
        algorithm.check(defaults)
        if bounds is not None:  # only then, so that other state dicts stay as they were
            defaults = {**defaults, "bounds": checked_bounds(bounds, ())}
        options = Options(
            num_samples, method, distribution, maximize, nonfinite, top, shaping, low_rank
        )
        super().__init__(params, defaults)
        seed = draw_seed() if seed is None else checks.integer("seed", seed, 0, 64)
        for group in self.param_groups:
            _refuse_bounds_at_low_rank(group, options)
        header = stored.Header(algorithm.name, seed, 0, options)
        self._run = Run(self, algorithm, header, memory, parallel, process_group, log)

    @property
    def stats(self) -> Stats | None:
        """The last step's ``mean``, ``best`` and ``std`` of the losses, and kept ``directions``.

        It is None before the first step.
        """
        return self._run.stats

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses a setting that would have no effect here."""
        if name in KEYWORDS and hasattr(self, "_run"):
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
        group, algorithm = checked_group(param_group), self._algorithm()
        if shared := sorted(KEYWORDS.intersection(group).difference(algorithm.group_keywords)):
            raise ValueError(f"{shared[0]} holds for all groups; pass it to the optimizer itself")
        whole = {**self.defaults, **group, "params": tensors_of(group["params"])}
        algorithm.check(whole)
        if (limits := bounds_of([whole])[0]) is not None:
            group["bounds"] = limits
        if hasattr(self, "_run"):
            _refuse_bounds_at_low_rank(group, self._run.header.options)
            if not self._run.ranks.has_shards:
                shards.refuse(
                    whole["params"], "an optimizer that began without any", "make a new one"
                )
            signals.defer_interrupts(self._add_to_run, group)
        else:  # torch's constructor comes here too
            self._append(group)

    def _append(self, group: dict[str, Any]) -> None:
        super().add_param_group(group)

    def _add_to_run(self, group: dict[str, Any]) -> None:
        with self._run.evaluator.lock:
            self._run.evaluator.check("add_param_group()")
            self._append(group)
            self._run.reset()

    def ask(self) -> Population:
        """Returns this step's members. Until ``tell``, it returns the same ones.

        Example:
            >>> x = torch.nn.Parameter(torch.zeros(2))
            >>> len(zogx.optim.SGD([x], lr=0.1, sigma=0.1, num_samples=8, method="forward").ask())
            9
        """
        return self._run.ask()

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
        return torch_private.as_a_step(self._run.optimizer(), _tell, losses)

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
        refuse_accelerates_accumulation()
        return signals.defer_interrupts(self._run.step, closure)

    def _allocate(self) -> None:
        """Lets a subclass allocate the state that torch.distributed.checkpoint loads into."""

    def _torch_state(self) -> dict[str, Any]:
        saved = super().state_dict()
        makes_places = "torch.distributed.checkpoint" in sys.modules  # it loads only into those
        for keys, group in zip(saved["param_groups"], self.param_groups):
            names = self._run.algorithm.state_names(group)
            for key, param in zip(keys["params"], group["params"]):
                own = saved["state"].get(key)
                if own or (makes_places and param.requires_grad):
                    saved["state"][key] = stored.completed(own or {}, param, names)
        return saved

    def _header(self) -> dict[str, Any]:
        return stored.write_header(self._run.header, self.param_groups)

    def state_dict(self) -> dict[str, Any]:
        """Returns the moments, seed, step count and settings, to load with ``weights_only=True``.

        With a log, it also records a fingerprint of the weights, where a later run can resume.

        Example:
            >>> optimizer = zogx.optim.Adam([torch.nn.Parameter(torch.ones(1))], 0.1, sigma=0.1)
            >>> optimizer.state_dict()["zogx"]["optimizer"]
            'Adam'
        """
        with self._run.evaluator.lock:
            self._run.evaluator.check("state_dict()")
            if self._run.log:
                signals.defer_interrupts(self._run.log.mark, all_of(self.param_groups))
            self._run.algorithm.initialize(self.param_groups, self.state)
            saved, header = self._torch_state(), self._header()
        if torch_private.is_called_by_distributed_checkpoint():
            saved["param_groups"][0]["zogx"] = header
        return {**saved, "zogx": header}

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
        signals.defer_interrupts(self._load, dict(state_dict))

    def _read(self, saved: Mapping[str, Any]) -> stored.Loaded:
        algorithm = self._run.algorithm
        loaded = stored.read(saved, algorithm, self.param_groups)
        for group, own in zip(loaded.groups, self.param_groups):
            whole = {**dict.fromkeys(self.defaults), **group, "params": own["params"]}
            algorithm.check(whole)
            bounds_of([whole])
            _refuse_bounds_at_low_rank(whole, loaded.header.options)
            for name in KEYWORDS.intersection(group).difference(algorithm.group_keywords):
                del group[name]
        return loaded

    def _install(self, loaded: stored.Loaded, saved: Mapping[str, Any]) -> None:
        self.state.update(loaded.state)

    def _load(self, state_dict: dict[str, Any]) -> None:
        """Loads a state dict between the user's hooks.

        torch's own loading would cast the moments.
        """
        found: list[tuple[stored.Loaded, dict[str, Any]]] = []

        def read(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            found.append((loaded := self._read(saved), saved))
            return {"state": {}, "param_groups": loaded.groups}

        def install(_: Any) -> None:
            loaded, saved = found[0]
            self._install(loaded, saved)
            self._run.resume(loaded.header)

        with (
            self._run.evaluator.lock,
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            self._run.evaluator.check("load_state_dict()")
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._run.evaluator.check("a copy of the optimizer")
        given = self._run.keywords
        if given["log"] is not None or given["process_group"] is not None:
            raise TypeError("an optimizer with a log or a group cannot be copied; use state_dict()")
        own = pickles.write(self._run.header, given["memory"], given["parallel"])
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: v for k, v in state.items() if k not in pickles.FIELDS})
        if not pickles.FIELDS.isdisjoint(state):  # load_state_dict comes here too, without them
            algorithm = self._algorithm()
            header, memory, parallel = pickles.read(state, algorithm.name)
            self._run = Run(self, algorithm, header, memory, parallel)


def refuse_accelerates_accumulation() -> None:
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


def _tell(optimizer: Optimizer, losses: Any) -> Tensor:
    return signals.defer_interrupts(optimizer._run.tell, losses)


def _refuse_bounds_at_low_rank(group: Mapping[str, Any], options: Options) -> None:
    if group.get("bounds") is not None:
        refuse_bounds(options.low_rank)


def silence(optimizer: Optimizer) -> None:
    """Turns the warnings off, for a caller that deals with ties and failed steps itself."""
    optimizer._run.diagnostics = None


def refuse_keywords(
    optimizer: Optimizer, keywords: Mapping[str, Any], refused: Mapping[str, str]
) -> None:
    """Raises for a keyword that the optimizer does not take. `refused` has the reasons."""
    for name, reason in refused.items():
        if keywords.get(name) is not None:
            raise TypeError(f"{type(optimizer).__name__} takes no {name}: {reason}; leave it out")


def with_shared_keywords(but: Collection[str] = ()) -> Callable[[Constructor], Constructor]:
    """Shows `help` and `inspect` the keywords that a constructor hands on."""

    def decorate(constructor: Constructor) -> Constructor:
        signature = inspect.signature(constructor)
        shared = inspect.signature(Optimizer.__init__).parameters.values()
        own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        left_out = {*but, *signature.parameters}
        own += [p for p in shared if p.kind == p.KEYWORD_ONLY and p.name not in left_out]
        constructor.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
        return constructor

    return decorate
