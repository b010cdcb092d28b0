"""Evaluates the members of a model that FSDP2 has sharded.

A *unit* is a module that `fully_shard` has wrapped. FSDP2 all-gathers its weights before its
forward pass, and may keep them afterwards, as it does for the root. Kept weights would hide the
next member and the update, so all units are resharded before and after each member.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zogx._utils import shards, torch_private
from zogx.directions import Group
from zogx.population import stacks
from zogx.population.evaluator import CopyingEvaluator, Draw, Evaluator

Hook = Callable[[], None]
Place = tuple[nn.Module, str, int, float]  # a parameter's module and name, its leaf and its sigma


def units_among(objects: Iterable[Any]) -> list[Any]:
    """Returns the FSDP2 modules among the objects, without importing FSDP2."""
    cls = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if cls is None or not torch.distributed.is_initialized():
        return []
    return [thing for thing in objects if issubclass(type(thing), cls)]


def reshard(modules: Iterable[nn.Module]) -> None:
    for unit in units_among(modules):
        unit.reshard()


@contextlib.contextmanager
def _hooked(
    unit: Any, before: Hook, gathered: Hook = lambda: None, after: Hook = lambda: None
) -> Iterator[None]:
    """Calls hooks before the unit's gather, after it, and after its forward pass."""
    with (
        unit.register_forward_pre_hook(lambda *_: before(), prepend=True),
        unit.register_forward_pre_hook(lambda *_: gathered()),
        unit.register_forward_hook(lambda *_: after()),
        torch_private.around_fsdp_methods(unit, before, gathered, after),
    ):
        yield


class ShardedModules:
    """The modules that `fully_shard` has wrapped and that hold some of these parameters.

    A parameter does not know its module, so all live objects are searched.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        wanted = set(params)
        is_sharded = shards.any_in(params)
        if is_sharded and gc.get_freeze_count():
            raise RuntimeError("gc.freeze() hides FSDP2's modules; make the optimizer before it")

        def has_some(unit: nn.Module) -> bool:
            return not wanted.isdisjoint(unit.parameters())

        def everything() -> Iterator[Any]:  # lazy, since most programs have no FSDP2
            yield from gc.get_objects()

        units = [unit for unit in units_among(everything()) if is_sharded or has_some(unit)]
        reshard(units)  # a gathered unit lists the copies in place of its parameters
        if units and any(map(_is_freed, params)):
            raise ValueError(
                "some of the parameters are FSDP2's gathered copies, which it keeps after a forward"
                " pass; call model.reshard() before model.parameters()"
            )
        units = list(filter(has_some, units))
        inner = {module for unit in units for module in unit.modules() if module is not unit}
        self._roots = weakref.WeakSet(unit for unit in units if unit not in inner)
        self._all = weakref.WeakSet(
            unit for root in self._roots for unit in units_among(root.modules())
        )
        self._shown = {param for root in self._roots for param in root.parameters()} & wanted
        self._has_failed = False

    def __iter__(self) -> Iterator[Any]:
        return iter(self._all)

    def dtypes(self) -> dict[Tensor, torch.dtype]:
        """Returns the dtype that FSDP2 casts each parameter to. The innermost module decides."""
        return {
            param: torch_private.fsdp_dtype(unit) or param.dtype
            for root in self._roots
            for unit in units_among(root.modules())
            for param in unit.parameters()
        }

    def drop_gathers(self) -> None:
        for root in self._roots:
            # Where torch has it, this also drops a gather that is under way, and mends a pass that
            # an error broke off. It refuses a root that has never run.
            with contextlib.suppress(AttributeError, RuntimeError):
                root.reset_iter_state()
        reshard(self._all)

    @contextlib.contextmanager
    def fresh(self, before_forward: Callable[[int], None]) -> Iterator[None]:
        """Reshards all modules before the block and after it.

        `before_forward` is called before each forward pass of a root, with that pass's number.
        """
        with contextlib.ExitStack() as stack:
            self.drop_gathers()
            stack.callback(self.drop_gathers)
            if self._has_failed:
                self._check_resharded()
            self._has_failed = True  # until the block has ended without an error
            passes = itertools.count()
            for root in self._roots:
                stack.enter_context(_hooked(root, lambda: before_forward(next(passes))))
            yield
            self._has_failed = False

    def _check_resharded(self) -> None:
        shown = {param for root in self._roots for param in root.parameters()}
        if not self._shown <= shown:
            raise RuntimeError(
                "FSDP2 cannot recover from an error inside a forward pass in this torch; start the"
                " processes again, from the last checkpoint"
            )


def _is_freed(param: Tensor) -> bool:
    is_plain = type(param) is nn.Parameter and param.numel() > 0
    return is_plain and not param.untyped_storage().nbytes()


class _Sharded(Evaluator):
    """Base class for FSDP2. `before_forward` is a barrier, so no rank gathers after one fails."""

    def __init__(self, before_forward: Callable[[int], None]) -> None:
        super().__init__()
        self._before_forward = before_forward

    def reset(self, params: Sequence[Tensor]) -> None:
        self._units = ShardedModules(params)
        self.dtypes = self._units.dtypes()

    def release(self) -> None:
        try:
            super().release()
        finally:
            self._units.drop_gathers()


class InShardsEvaluator(_Sharded, CopyingEvaluator):
    """memory="copy": a member is written into the shards, and FSDP2 gathers it."""

    @contextlib.contextmanager
    def _member(self, draw: Draw, member: int) -> Iterator[None]:
        with self._units.fresh(self._before_forward), super()._member(draw, member):
            yield


class InGathersEvaluator(_Sharded):
    """memory="inference": perturbs the all-gathered weights in place, and never the shards."""

    def __init__(self, before_forward: Callable[[int], None]) -> None:
        super().__init__(before_forward)
        self._unsharded = CopyingEvaluator()  # for any parameters that FSDP2 leaves alone

    def prepare(self, draw: Draw) -> None:
        self._units.drop_gathers()
        self._places = _places(self._units, draw)

    @contextlib.contextmanager
    def _member(self, draw: Draw, member: int) -> Iterator[None]:
        plain = draw._replace(groups=stacks.select(draw.groups, lambda p: not shards.is_sharded(p)))
        gathers = _Gathers(draw, member)
        with self._units.fresh(self._before_forward), contextlib.ExitStack() as stack:
            stack.callback(self._unsharded.restore)
            if plain.groups:
                self._unsharded.prepare(plain)
                self._unsharded.write(plain, member)
            for unit, places in self._places.items():
                perturb = functools.partial(gathers.perturb, places)
                stack.enter_context(_hooked(unit, gathers.forget, perturb, gathers.forget))
            yield
        if any(self._places.values()) and not gathers.count:
            raise RuntimeError(
                f"member {member} ended, and no sharded module was called, so its loss is not the"
                " member's. Call the model itself and not its forward(), or use memory='copy'."
            )


def _places(units: Iterable[nn.Module], draw: Draw) -> dict[nn.Module, list[Place]]:
    """Returns, for each FSDP module, the trained parameters that it gathers."""
    wanted = {
        param: (leaf, group.sigma)
        for group in draw.groups
        for param, leaf in zip(group.params, group.leaves)
        if shards.is_sharded(param)
    }
    by_unit: dict[nn.Module, list[Place]] = {unit: [] for unit in units}
    missing = set(wanted)
    for unit, places in by_unit.items():
        waiting = [unit]
        for module in waiting:
            waiting += (child for child in module.children() if child not in by_unit)
            for name, param in module.named_parameters(recurse=False):
                if param in wanted:
                    places.append((module, name, *wanted[param]))
                    missing.discard(param)
    if missing:
        raise ValueError(
            f"{len(missing)} of the DTensors are in no module that fully_shard has wrapped, so"
            " nothing gathers them; use memory='copy'"
        )
    return by_unit


class _Gathers:
    """Perturbs gathered weights for one member: once, even if they serve several passes."""

    def __init__(self, draw: Draw, member: int) -> None:
        self._draw, self._member = draw, member
        self.count = 0  # counts the calls of `perturb`
        self._perturbed: dict[int, tuple[nn.Module, str]] = {}

    def forget(self) -> None:
        """Stops tracking the gathered weights that FSDP2 has freed."""
        for leaf, (module, name) in list(self._perturbed.items()):
            if getattr(module, name) is self._draw.params[leaf]:
                del self._perturbed[leaf]

    def perturb(self, places: list[Place]) -> None:
        groups: dict[float, Group] = {}
        for module, name, leaf, sigma in places:
            gathered = getattr(module, name)
            if leaf not in self._perturbed and not shards.is_sharded(gathered):
                self._perturbed[leaf] = module, name
                group = groups.setdefault(sigma, Group([], [], sigma))
                group.params.append(gathered)
                group.leaves.append(leaf)
        for group in groups.values():
            self._draw.directions.write_one(group.params, group, self._member)
        self.count += 1
