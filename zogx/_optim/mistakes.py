"""Uses of an optimizer that would train badly, or not at all, with no error of their own."""

from __future__ import annotations

import contextlib
import gc
import sys
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from zogx._optim.parameters import ParamGroups
from zogx._search.directions import Group


def refuse_ignored(name: str, value: Any, settings: Mapping[str, Any]) -> None:
    """For a keyword that is set where it would have no effect."""
    if name in settings and value is not settings[name] and value != settings[name]:
        raise ValueError(
            f"{name} holds for all groups, and was fixed at {settings[name]!r} when the optimizer"
            f" was made; pass {name}={value!r} to a new optimizer"
        )


def refuse_outside_groups(name: str, value: Any, param_groups: ParamGroups) -> None:
    if not (
        isinstance(value, (int, float, tuple)) and all(value == g.get(name) for g in param_groups)
    ):
        raise ValueError(
            f"optimizer.{name} = {value!r} would have no effect; set group[{name!r}] for each group"
            " of optimizer.param_groups"
        )


def check_sharded(members: int, memory: str, parallel: str, process_group: Any, **_: Any) -> None:
    """All processes have to gather together, so each has to run as many members as the others."""
    if process_group is None:
        raise ValueError(
            "the parameters are DTensors, whose processes have to share their losses; pass"
            " process_group=torch.distributed.group.WORLD and parallel='data'"
        )
    if parallel == "members" and memory == "copy":
        raise ValueError(
            "with sharded parameters and memory='copy', all ranks hold one member together; pass"
            " parallel='data', or memory='inference' to give each rank a member of its own"
        )
    if parallel == "members" and members % (ranks := process_group.size()):
        raise ValueError(
            f"with sharded parameters, {ranks} ranks cannot split {members} members unevenly;"
            " change num_samples, or pass parallel='data'"
        )


def _trained(groups: list[Group]) -> Iterator[Tensor]:
    return (param for group in groups for param in group.params)


class BackwardCheck:
    """Warns once if a closure backpropagates."""

    def __init__(self) -> None:
        self._warned = False

    @contextlib.contextmanager
    def around(self, groups: list[Group]) -> Iterator[None]:
        before = [] if self._warned else [param.grad for param in _trained(groups)]
        yield
        pairs = zip(_trained(groups), before)
        if any(param.grad is not grad and param.grad is not None for param, grad in pairs):
            warnings.warn(
                "the closure called backward(), which zogx does not need: that costs a backward"
                " pass for each member, and memory for the gradients. Only return the loss. In"
                " Lightning, add zogx.integrations.lightning.ForwardOnly to the module's bases, or"
                " set automatic_optimization = False and call step(closure) yourself.",
                RuntimeWarning,
                stacklevel=2,
            )
            self._warned = True


class _Offloads:
    """A number that rises when accelerate offloads a module, since each hook refers to its class.

    It allows for the hooks that it knows, or those that are freed could make up for new ones.
    """

    def __init__(self) -> None:
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._rest = self._count = 0

    def __call__(self) -> int:
        kind = getattr(sys.modules.get("accelerate.hooks"), "AlignDevicesHook", None)
        if kind is not None and sys.getrefcount(kind) - len(self._known) != self._rest:
            self._known.update([thing for thing in gc.get_objects() if type(thing) is kind])
            self._rest, self._count = sys.getrefcount(kind) - len(self._known), self._count + 1
        return self._count


_offloads = _Offloads()


class OffloadCheck:
    """Offloading puts meta tensors in a model's parameters' place, and tells no optimizer.

    A parameter does not know its module, so this searches all modules, but only after an offload.
    """

    def __init__(self) -> None:
        self._seen = _offloads()

    def __call__(self, groups: list[Group]) -> None:
        if (count := _offloads()) == self._seen:
            return
        modules = (m for m in gc.get_objects() if issubclass(type(m), nn.Module) and vars(m))
        held = {param for module in modules for param in nn.Module.parameters(module, False)}
        offloaded = {param.shape for param in held if param.is_meta}
        for param in _trained(groups):
            if param not in held and param.shape in offloaded:
                raise RuntimeError(
                    f"a parameter of shape {list(param.shape)} is no longer in its model, which was"
                    " offloaded after this optimizer was made. Offload first, and then add LoRA"
                    " adapters that stay on a device and make an optimizer for those."
                )
        self._seen = count
