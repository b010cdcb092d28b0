"""Restores module buffers after each member, and updates them once when the step succeeds.

An optimizer knows parameters and no modules. So a global hook notes the modules that a step's first
member calls, until each trained parameter has been found in one.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zogx import guards
from zogx._utils import torch_private
from zogx._utils.snapshot import version_of
from zogx.directions import Group

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def has_all(ids: set[int], groups: Iterable[Group]) -> bool:
    """Returns whether the set holds the id of each of the groups' parameters."""
    return all(ids.issuperset(map(id, group.params)) for group in groups)


def is_worth_copying(tensor: Tensor) -> bool:
    """Returns whether to back up a tensor: a plain, dense one that is small or floating point.

    Large integer and one-byte tensors are taken to be quantised weights or fixed masks.
    """
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_meta:
        return False
    return tensor.numel() <= 1 << 16 or (tensor.is_floating_point() and tensor.itemsize > 1)


def _buffer(module: nn.Module, name: str) -> Tensor | None:
    table = torch_private.buffer_table(module)
    return table[name] if name in table else None  # noqa: SIM401, a scripted module's has no get


class _Saved(NamedTuple):
    """One buffer of a module, as it was at some time."""

    module: nn.Module
    name: str
    tensor: Tensor | None
    version: int | None
    copy: Tensor | None

    @classmethod
    def now(cls, module: nn.Module, name: str) -> _Saved:
        tensor = _buffer(module, name)
        if tensor is None:
            return cls(module, name, None, None, None)
        copy = tensor.detach().clone() if is_worth_copying(tensor) else None
        return cls(module, name, tensor, version_of(tensor), copy)

    def was_replaced(self) -> bool:
        return _buffer(self.module, self.name) is not self.tensor

    def may_have_changed(self) -> bool:
        """Returns whether the buffer may differ from this record, without comparing values.

        The version counter is not enough: batch norm skips it, and inference tensors have none.
        """
        if self.tensor is None or self.was_replaced():
            return self.was_replaced()
        if version_of(self.tensor) != self.version:
            return True
        is_uncounted = self.module.training or self.version is None
        return is_uncounted and self.copy is not None and 0 not in self.tensor.stride()

    def differs_from(self, other: _Saved) -> bool:
        if self.copy is None or other.copy is None or self.copy.shape != other.copy.shape:
            return True
        return not torch.isclose(self.copy, other.copy.to(self.copy), 0, 0, equal_nan=True).all()

    def put_back(self) -> None:
        if self.was_replaced():
            torch_private.buffer_table(self.module)[self.name] = self.tensor
        if self.tensor is not None and self.copy is not None:
            with torch.inference_mode(self.tensor.is_inference()):
                if self.tensor.shape != self.copy.shape:  # as a quantisation observer's does
                    self.tensor.resize_as_(self.copy)
                self.tensor.data.copy_(self.copy)  # a graph that saved it stays valid

    def describe(self) -> str:
        return f"the buffer {self.name!r} of a {type(self.module).__name__}"


class Buffers:
    """The persistent buffers of the modules that an optimizer's members have called."""

    def __init__(self) -> None:
        self.has_batch_norm = False
        self.large_layers: weakref.WeakSet[nn.Linear] = weakref.WeakSet()
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._owners: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # those with buffers
        self._param_ids: set[int] = set()  # of all those modules
        self._saved: list[_Saved] = []
        self._writes: list[tuple[_Saved, _Saved]] = []  # before and after the last member
        self._step: int | None = None  # the seed of that member's step

    def add(self, model: nn.Module, *_: object) -> None:
        """Starts tracking a model and its submodules, and saves the buffers of the new ones."""
        if model in self._modules:
            return
        with guards.signals_deferred():
            for module in [module for module in model.modules() if module not in self._modules]:
                self._modules.add(module)
                self._param_ids.update(map(id, module.parameters(recurse=False)))
                self.has_batch_norm |= isinstance(module, _BATCH_NORMS)
                if type(module) is nn.Linear and module.in_features * module.out_features > 1 << 14:
                    self.large_layers.add(module)
                if torch_private.persistent_buffers(module):
                    self._owners.add(module)
                    self._saved += _save([module])

    def are_absent(self, step: int) -> bool:
        """Returns whether this step's first member has shown that there are no buffers."""
        return step == self._step and not self._owners

    @contextlib.contextmanager
    def restored(self, groups: list[Group], step: int, forbids_writes: bool) -> Iterator[None]:
        """Restores the buffers after the block, and keeps the block's writes for `commit`.

        `step` is a seed that identifies the step.
        """
        is_first = step != self._step
        if is_first or any(map(_Saved.may_have_changed, self._saved)):
            self._saved = _save(self._owners)
        try:
            if is_first and not has_all(self._param_ids, groups):
                with torch_private.before_module_calls(self.add):
                    yield
            else:
                yield
        finally:
            changed = filter(_Saved.may_have_changed, self._saved)
            writes = [(before, _Saved.now(before.module, before.name)) for before in changed]
            for before, _ in writes:
                before.put_back()
        if is_first:
            _refuse_offloaded(self._modules, groups)
        for before, after in writes:
            if before.tensor is not None and before.copy is None and before.tensor is after.tensor:
                raise RuntimeError(
                    f"a member wrote to {before.describe()}, which is too large to be restored for"
                    " the next member, or is no plain tensor; if it is a cache, register it with"
                    " persistent=False"
                )
            if forbids_writes and before.differs_from(after):
                raise RuntimeError(
                    f"a member wrote to {before.describe()}, which a log cannot replay. The buffers"
                    " are as they were. Call model.eval(), or make the optimizer without log="
                )
        self._writes = writes
        self._step = step

    def commit(self, step: int | None) -> None:
        """Applies the last member's writes, except to a buffer that they made infinite or NaN."""
        writes = self._writes if step in (None, self._step) else []
        self._saved, self._writes, self._step = [], [], None
        for before, after in writes:
            old, new = before.copy, after.copy
            if before.was_replaced():  # by the user, since then
                continue
            if old is not None and new is not None and old.shape == new.shape:
                # torch.where, since a branch on the values would sync a GPU.
                is_finite = (new.isfinite() | (new == old)).all()
                current = before.tensor if before.tensor is after.tensor else old.to(new)
                after = after._replace(copy=torch.where(is_finite & (new != old), new, current))  # type: ignore[arg-type]
            after.put_back()


def _save(modules: Iterable[nn.Module]) -> list[_Saved]:
    return [_Saved.now(m, name) for m in modules for name in torch_private.persistent_buffers(m)]


def _refuse_offloaded(modules: Collection[nn.Module], groups: list[Group]) -> None:
    """Raises if accelerate has replaced trained parameters by meta tensors, to offload them.

    `modules` are those that the members have called.
    """
    if not any("_hf_hook" in vars(module) for module in modules):  # which does the offloading
        return
    held = [p for m in modules for p in torch_private.parameter_table(m).values() if p is not None]
    ids = set(map(id, held))
    orphans = [param for group in groups for param in group.params if id(param) not in ids]
    offloaded = {param.shape for param in held if param.is_meta} if orphans else ()
    for param in orphans:
        if param.shape in offloaded:
            raise RuntimeError(
                f"a parameter of shape {list(param.shape)} is no longer in its model, which was"
                " offloaded after this optimizer was made. Offload first, and then add LoRA"
                " adapters that stay on a device and make an optimizer for those."
            )
