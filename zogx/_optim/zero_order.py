"""Any optimizer of torch's, on a zero-order estimate."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from zogx._base import checks
from zogx._formats import schema
from zogx._formats import state_dict as stored
from zogx._optim.optimizer import Optimizer, refuse_keywords, with_shared_keywords
from zogx._optim.parameters import all_of
from zogx._update.gradient import GradientUpdater

_REFUSED = {"log": "replay cannot repeat another optimizer's arithmetic"}


def _shared(name: str) -> property:
    """The inner optimizer's attribute, which it replaces when it loads a state dict."""
    return property(lambda self: getattr(self._inner, name), lambda self, _: None)


def _own(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in ("sigma", "bounds") if name in settings}


class ZeroOrder(Optimizer):
    """Writes the estimate g of :class:`SGD` to each ``.grad``, and steps a torch optimizer.

    The two share ``param_groups`` and ``state``, so a scheduler may be given either. A step hook on
    the inner one sees the estimate, and can clip it. The keywords are those of :class:`SGD`, but
    for ``log``.

    Example:
        >>> x = torch.nn.Parameter(torch.ones(3))
        >>> inner = torch.optim.RMSprop([x], lr=0.02)
        >>> optimizer = zogx.optim.ZeroOrder(inner, sigma=0.1, num_samples=8, seed=0)
        >>> for _ in range(100):
        ...     loss = optimizer.step(lambda: x.square().sum())
        >>> bool(x.abs().max() < 0.05)
        True
    """

    param_groups: Any = _shared("param_groups")
    state: Any = _shared("state")

    def _updater(self) -> GradientUpdater:
        return GradientUpdater(self._inner)

    @with_shared_keywords(but=_REFUSED)
    def __init__(self, optimizer: torch.optim.Optimizer, *, sigma: float, **keywords: Any) -> None:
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
        refuse_keywords(self, keywords, _REFUSED)
        self._inner, self._groups_seen = optimizer, 0
        defaults = {**optimizer.defaults, "sigma": sigma}
        before = [dict(group) for group in optimizer.param_groups]
        try:
            super().__init__(before, defaults, **keywords)
        except BaseException:
            for group, old in zip(optimizer.param_groups, before):
                for name in group.keys() - old.keys():
                    del group[name]
            raise
        optimizer.defaults.update(_own(self.defaults))  # for the groups that are added to it

    def _append(self, group: dict[str, Any]) -> None:
        own = _own(self.defaults)
        if hasattr(self, "_run"):
            self._inner.add_param_group(own | group)
        else:  # the constructor goes through the groups that the inner one has already
            inner = self.param_groups[self._groups_seen]
            inner.update(own | _own(group))
            self._groups_seen += 1

    def _allocate(self) -> None:
        self._inner.step()

    def _torch_state(self) -> dict[str, Any]:
        """The inner one's, which may have entries of its own, through this one's hooks."""
        with self.register_state_dict_post_hook(lambda *_: self._inner.state_dict(), prepend=True):
            return torch.optim.Optimizer.state_dict(self)

    def _header(self) -> dict[str, Any]:
        count = sum(bool(self.state.get(param)) for param in all_of(self.param_groups))
        own = {schema.INNER: type(self._inner).__name__, schema.INNER_STATES: count}
        return super()._header() | own

    def _read(self, saved: Mapping[str, Any]) -> stored.Loaded:
        loaded = super()._read(saved)
        if loaded.inner != type(self._inner).__name__:
            raise ValueError(
                f"this is the state of a ZeroOrder around {loaded.inner}, not around"
                f" {type(self._inner).__name__}; load it into one of those"
            )
        return loaded

    def _install(self, loaded: stored.Loaded, saved: Mapping[str, Any]) -> None:
        own = {name: value for name, value in saved.items() if name != "zogx"}
        with torch.inference_mode(False):  # torch would go on to write to the given tensors
            state = copy.deepcopy(own["state"])
            self._inner.load_state_dict(own | {"state": state, "param_groups": loaded.groups})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_inner": self._inner}
