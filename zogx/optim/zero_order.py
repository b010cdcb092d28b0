"""Runs any optimizer of torch's on a zero-order estimate."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from zogx._utils import checks, shards
from zogx.directions import Group, Options
from zogx.kernels import Kernel, RuleId
from zogx.optim import inputs
from zogx.optim import state_dict as stored
from zogx.optim.inputs import Settings, all_of
from zogx.optim.optimizer import Optimizer, Update
from zogx.population.evaluator import Draw

_REFUSED = {"log": "replay cannot repeat another optimizer's arithmetic"}
_LARGEST_GRADIENT = 1e19  # so that the optimizer can square it


def _shared(name: str) -> property:
    """Forwards an attribute to the inner optimizer, which replaces it when it loads a state."""
    return property(lambda self: getattr(self._inner, name), lambda self, _: None)


class ZeroOrder(Optimizer):
    """Writes the estimate g of :class:`SGD` to each ``.grad``, and steps a torch optimizer.

    The two share ``param_groups`` and ``state``, so a scheduler may be given either. A step hook on
    the inner one sees the estimate, and can clip it. ``sigma`` and the keywords from
    ``num_samples`` on are those of :class:`SGD`, except ``log``. For bf16 and fp16 parameters, the
    inner one works on fp32 copies, and the results are rounded stochastically.

    Example:
        >>> x = torch.nn.Parameter(torch.ones(3))
        >>> inner = torch.optim.RMSprop([x], lr=0.02)
        >>> optimizer = zogx.optim.ZeroOrder(inner, sigma=0.1, num_samples=8, seed=0)
        >>> for _ in range(100):
        ...     loss = optimizer.step(lambda: x.square().sum())
        >>> bool(x.abs().max() < 0.05)
        True
    """

    _name = "ZeroOrder"
    param_groups: Any = _shared("param_groups")
    state: Any = _shared("state")

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        sigma: float,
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
        bounds: tuple[Any, Any] | None = None,
        **refused: None,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer is {checks.describe(optimizer)}; pass one of torch's, such as"
                " torch.optim.AdamW(model.parameters())"
            )
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise TypeError(
                f"{type(optimizer).__name__} evaluates a closure itself, and needs exact gradients;"
                " choose an optimizer that only reads .grad"
            )
        if "sigma" in optimizer.defaults:
            raise ValueError(
                f"this {type(optimizer).__name__} has a sigma already, as when another ZeroOrder"
                " has wrapped it; make a new one"
            )
        inputs.refuse_keywords(type(self).__name__, refused, _REFUSED)
        options = Options(
            num_samples, method, distribution, maximize, nonfinite, top, shaping, low_rank
        )
        self._inner = optimizer
        self._groups_seen = 0
        defaults = {**optimizer.defaults, "sigma": sigma}
        before = [dict(group) for group in optimizer.param_groups]
        try:
            super().__init__(
                before, defaults, options, seed, memory, process_group, parallel, bounds
            )
        except BaseException:
            for group, old in zip(optimizer.param_groups, before):
                for name in group.keys() - old.keys():
                    del group[name]
            raise
        optimizer.defaults.update(_added(self.defaults))  # for the groups that are added to it

    def _settings(self, group: Settings) -> dict[str, Any]:
        if group.get("maximize"):
            raise ValueError(
                "the torch optimizer has maximize=True, and zogx must know which members are the"
                " better ones; pass maximize=True to ZeroOrder instead"
            )
        return {"lr": float(group.get("lr") or 0), "sigma": self._noise_factor(group)}

    def _noise_factor(self, group: Settings) -> float:
        if "sigma" not in group:
            raise ValueError(
                "a group has no sigma; load a state dict of the torch optimizer alone before you"
                " wrap it in ZeroOrder"
            )
        return super()._noise_factor(group)

    def _compute_update(self, draw: Draw, plan: Any, losses: Tensor) -> Update:
        options = self._run.header.options
        limit = inputs.slope_limit(_LARGEST_GRADIENT, draw, options)
        weighed = inputs.weigh(losses, options, limit)
        if not weighed.kept:
            return weighed, lambda: None
        gradients: dict[Tensor, Tensor] = {}
        for params, leaves, sigma in draw.groups:
            for param in params:
                param.grad = None  # its memory serves the new one
            with torch.inference_mode(False):
                out = [torch.empty_like(param) for param in params]
            assign = Kernel(RuleId.ASSIGN, [])
            draw.directions.update(Group(out, leaves, sigma), [], [], assign, weighed.slopes, None)
            if not all(shards.whole(x.isfinite().all()) for x in out if x.dtype == torch.float16):
                raise ValueError(
                    "the estimate overflows float16. Nothing has changed. Scale the losses down,"
                    " pass shaping='rank', or use bfloat16."
                )
            gradients.update(zip(params, out))
        return weighed, lambda: self._step_inner(draw, gradients)

    def _step_inner(self, draw: Draw, gradients: dict[Tensor, Tensor]) -> None:
        for param in all_of(self._inner.param_groups):
            param.grad = gradients.get(param)
        copies: dict[Tensor, Tensor] = {}
        # The inner optimizer's new state has to stay writable outside of inference mode.
        with contextlib.ExitStack() as stack, torch.inference_mode(False):

            def widen(*_: Any) -> None:  # after the user's hooks, which may clip the gradients
                if not copies:  # hooks run again where a subclass calls super().step()
                    copies.update(stack.enter_context(_in_float32(self._inner, gradients)))

            with self._inner.register_step_pre_hook(widen):
                self._inner.step()
        for group in draw.groups:
            for param, leaf in zip(group.params, group.leaves):
                if param in copies:
                    change = copies[param].detach() - param.detach()
                    draw.directions.add_rounded(leaf, param, change)
            draw.directions.clip(group.params, group)
        torch.clear_autocast_cache()

    def _append(self, group: dict[str, Any]) -> None:
        if hasattr(self, "_run"):
            self._inner.add_param_group(_added(self.defaults) | group)
        else:  # the constructor goes through the groups that the inner one has already
            self.param_groups[self._groups_seen].update(_added(self.defaults) | _added(group))
            self._groups_seen += 1

    def _keywords_in(self, group: Settings) -> set[str]:
        return super()._keywords_in(group).difference(self._inner.defaults)

    def _allocate(self) -> None:
        with _in_float32(self._inner, (p for p in all_of(self.param_groups) if p.requires_grad)):
            self._inner.step()

    def _torch_state(self, header: dict[str, Any]) -> dict[str, Any]:
        """Returns the inner optimizer's state dict, passed through this optimizer's hooks."""
        with_state = [param for param in all_of(self.param_groups) if self.state.get(param)]
        header[stored.INNER] = type(self._inner).__name__
        header[stored.INNER_STATES] = len(with_state)
        with self.register_state_dict_post_hook(lambda *_: self._inner.state_dict(), prepend=True):
            return torch.optim.Optimizer.state_dict(self)

    def _read(self, saved: Mapping[str, Any]) -> stored.Loaded:
        loaded = super()._read(saved)
        if loaded.inner != type(self._inner).__name__:
            raise ValueError(
                f"this is the state of a ZeroOrder around {loaded.inner}, not around"
                f" {type(self._inner).__name__}; load it into one of those"
            )
        return loaded

    def _install(self, loaded: stored.Loaded) -> None:
        saved = {name: value for name, value in loaded.saved.items() if name != "zogx"}
        keyed = zip(all_of(loaded.groups), all_of(self.param_groups))
        with_state = [param for key, param in keyed if key in saved["state"]]  # even if frozen
        with torch.inference_mode(False), _in_float32(self._inner, with_state):
            state = copy.deepcopy(saved["state"])  # torch would go on to write to the given tensors
            self._inner.load_state_dict(saved | {"state": state, "param_groups": loaded.groups})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_inner": self._inner}


def _added(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that zogx adds to the inner optimizer's groups."""
    return {name: settings[name] for name in ("sigma", "bounds") if name in settings}


@contextlib.contextmanager
def _in_float32(
    inner: torch.optim.Optimizer, params: Iterable[Tensor]
) -> Iterator[dict[Tensor, Tensor]]:
    """Gives the optimizer float32 copies of those `params` that have a half type, and yields them.

    In a half type, small steps would round away, and squared gradients would underflow.
    """
    copies = {p: p.detach().float().requires_grad_() for p in params if p.itemsize == 2}

    def replace(others: dict[Tensor, Tensor]) -> None:
        for group in inner.param_groups if others else ():
            group["params"][:] = [others.get(param, param) for param in group["params"]]
        for param in others.keys() & inner.state.keys():
            entries = inner.state.pop(param).items()
            inner.state[others[param]] = {name: _widened(value) for name, value in entries}

    for param, wide in copies.items():
        wide.grad = _widened(param.grad)
    replace(copies)
    try:
        yield copies
    finally:
        replace({wide: param for param, wide in copies.items()})


def _widened(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize == 2
    return value.float() if is_half else value
