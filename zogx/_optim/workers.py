"""What the processes of a run tell each other: losses, and whether all is well.

Every message is one all-gather of rows of the same width, whose first number says what the row is.
So a process that is at another point than the rest still meets them, and all of them raise.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zogx._base import checks, shards
from zogx._formats.fingerprint import fingerprint
from zogx._kernels.operators import signed

# A row starts with _FAILED, or with a checksum: of the step before losses, and below _FAILED, of
# the settings before a checksum of the parameters.
_FAILED = -1.0
_EDITS, _LENDING = 0.25, 0.5


def _checksum(value: object) -> float:
    return float(zlib.crc32(repr(value).encode()))


def _number(value: float) -> Tensor:
    return torch.tensor([value], dtype=torch.float64, device="cpu")


class OneWorker:
    """One process, which never communicates."""

    rank = 0
    stream = 0  # processes with the same number share their dropout masks

    def local(self, members: int) -> range:
        return range(members)

    def from_first(self, seed: int, logs: bool) -> tuple[int, bool]:
        """As rank 0 has them."""
        return seed, logs

    def reset(self) -> None:
        """The parameters or the settings are new, so `agree` compares them again."""

    def agree(self, settings: object, params: list[Tensor], members: int) -> None:
        """Raises on every process unless all have the same."""

    def losses(self, own: Tensor, members: int, step: Callable[[], object]) -> Tensor:
        """All members' losses, from this process's. It checks that all describe the same step."""
        return own

    def meet(self, passes: int) -> None:
        """Before a member's next forward pass. Raises if another process has failed."""

    def anyone(self, own: bool) -> bool:
        """Whether it is true on any process."""
        return own

    def whole(self, param: Tensor) -> Tensor:
        """For rank 0, inside of `lending`."""
        return param

    def lending(self, params: list[Tensor]) -> contextlib.AbstractContextManager[None]:
        """A block in which the others gather each shard that rank 0 asks for."""
        return contextlib.nullcontext()

    def fail(self) -> None:
        """Takes the place of this process's next message, so that the others raise."""

    def all_or_none(self) -> contextlib.AbstractContextManager[None]:
        """A block, just after `losses`, that fails on every process if it fails on one."""
        return contextlib.nullcontext()


class GroupOfWorkers(OneWorker):
    def __init__(self, process_group: Any, parallel: str, params: Sequence[Tensor]) -> None:
        if not (dist.is_available() and isinstance(process_group, dist.ProcessGroup)):
            raise TypeError(
                f"process_group is {checks.describe(process_group)}; pass a group that this"
                " process belongs to, such as torch.distributed.group.WORLD"
            )
        self._group, self._splits, self._params = process_group, parallel == "members", params
        self.rank, self._size = process_group.rank(), process_group.size()
        self.stream = 0 if self._splits else self.rank
        self._agreed, self._width = False, 2
        meshes = {p.device_mesh for p in params if shards.is_sharded(p)}  # type: ignore[attr-defined]
        ranks = set(dist.get_process_group_ranks(process_group) if meshes else ())
        if not all(ranks >= set(mesh.mesh.flatten().tolist()) for mesh in meshes):
            raise ValueError(
                f"process_group has only the ranks {sorted(ranks)}, and the parameters are spread"
                " over more; pass torch.distributed.group.WORLD"
            )

    def local(self, members: int) -> range:
        if not self._splits:
            return range(members)
        return range(self.rank * members // self._size, (self.rank + 1) * members // self._size)

    def _sendable(self, numbers: Tensor) -> Tensor:
        if "cpu" in dist.get_backend_config(self._group):
            return numbers.cpu()
        # Not the current GPU: without `set_device`, that is the first one on every process.
        gpus = (param.device for param in self._params if param.is_cuda)
        device = self._group.bound_device_id or next(gpus, torch.device("cuda"))
        return numbers.to(device, non_blocking=True)

    def _gather(self, first: float, rest: Tensor | None, width: int) -> Tensor:
        """As [process, number], on the CPU."""
        device = "cpu" if rest is None else rest.device
        row = torch.full((width,), first, dtype=torch.float64, device=device)
        if rest is not None:
            row[1 : 1 + len(rest)] = rest
        row = self._sendable(row)
        table = row.new_empty((self._size, width))
        dist.all_gather(list(table.unbind()), row, self._group)
        return table.cpu()

    def _exchange(self, first: float, rest: Tensor | None, width: int) -> Tensor:
        table = self._gather(first, rest, width)
        if failed := _ranks(table[:, 0] == _FAILED):
            raise OtherWorkerError(
                f"this step failed on rank(s) {failed}, whose own error says why. No rank has taken"
                " the step, and it can be repeated."
            )
        if 0 < len(new := _ranks(table[:, 0] < _FAILED)) < self._size:
            raise OtherWorkerError(
                f"only rank(s) {new} have called load_state_dict() or add_param_group() since the"
                " last step; call it on every rank"
            )
        return table

    def from_first(self, seed: int, logs: bool) -> tuple[int, bool]:
        numbers = self._sendable(torch.tensor([signed(seed), logs], device="cpu"))
        dist.broadcast(numbers, group=self._group, group_src=0)
        return int(numbers[0]) % (1 << 64), bool(numbers[1])

    def reset(self) -> None:
        self._agreed = False

    def agree(self, settings: object, params: list[Tensor], members: int) -> None:
        if self._agreed:
            return
        first, sharded = _FAILED - 1 - _checksum(settings), list(filter(shards.is_sharded, params))

        def everyones(value: object) -> Tensor:
            table = self._exchange(first, _number(_checksum(value)), self._width)
            _compare("settings", table[:, 0])
            return table[:, 1]

        _compare("weights", everyones(fingerprint(p for p in params if not shards.is_sharded(p))))
        if sharded:  # of which only the replicas can be compared
            places = everyones([shards.first_row(p) for p in sharded if p.requires_grad])
            weights = everyones(fingerprint(shards.local(p) for p in sharded if p.requires_grad))
            replica = (places[:, None] == places).int().argmax(1)
            _compare("weights", weights - weights[replica])
        self._agreed = True
        self._width = 1 + (-(-members // self._size) if self._splits else members)

    def losses(self, own: Tensor, members: int, step: Callable[[], object]) -> Tensor:
        table = self._exchange(_checksum(step()), own, self._width)
        _compare("step counts or parameter groups", table[:, 0])
        if not self._splits:
            return _ordered_sum(table[:, 1:] / table.new_tensor(self._size))
        edges = torch.arange(self._size + 1, device="cpu").mul(members).floor_divide(self._size)
        return table[:, 1:][torch.arange(self._width - 1, device="cpu") < edges.diff()[:, None]]

    def meet(self, passes: int) -> None:
        _compare("numbers of forward passes", self._exchange(passes, None, self._width)[:, 0])

    def whole(self, param: Tensor) -> Tensor:
        if shards.is_sharded(param):
            self._ask_for(self._lent[param])
        return shards.whole(param)

    def anyone(self, own: bool) -> bool:
        return bool(self._for_the_log(_EDITS, own).any())

    def _ask_for(self, leaf: int) -> int:
        """Rank 0's word counts."""
        return int(self._for_the_log(_LENDING, leaf)[0])

    def _for_the_log(self, first: float, own: int) -> Tensor:
        table = self._exchange(first, _number(own), self._width)
        _compare("calls of state_dict() or step()", table[:, 0])
        return table[:, 1]

    @contextlib.contextmanager
    def lending(self, params: list[Tensor]) -> Iterator[None]:
        self._lent = {param: leaf for leaf, param in enumerate(params)}
        yield
        while (leaf := self._ask_for(-1)) >= 0:
            shards.whole(params[leaf])

    def fail(self) -> None:
        with contextlib.suppress(RuntimeError):  # the caller's own error says more
            self._gather(_FAILED, None, self._width)

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):
                self._gather(_FAILED, None, 1)
            raise
        self._exchange(0.0, None, 1)


class OtherWorkerError(RuntimeError):
    """All processes know of it already."""


def _ranks(chosen: Tensor) -> list[int]:
    return chosen.nonzero().flatten().tolist()


def _compare(name: str, checksums: Tensor) -> None:
    if others := _ranks(checksums != checksums[0]):
        raise OtherWorkerError(
            f"the {name} of rank(s) {others} differ from rank 0's; build the model and the"
            " optimizer alike on every rank, from one seed or one checkpoint"
        )


def _ordered_sum(values: Tensor) -> Tensor:
    """Along axis 0, by folding it in halves, which gives the same bits on every processor."""
    size = 1 << (len(values) - 1).bit_length()
    if size > len(values):
        values = torch.cat([values, values.new_zeros(size - len(values), *values.shape[1:])])
    while size > 1:
        size //= 2
        values = values[:size] + values[size:]
    return values[0]
