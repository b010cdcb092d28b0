"""What the ranks of a process group tell each other: losses, and whether all is well."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zogx._base import checks
from zogx._search.shaping import ordered_sum

_FAILED = -1.0  # in place of a checksum


def _checksum(value: object) -> float:
    return float(zlib.crc32(repr(value).encode()))


class Alone:
    """One process, which never communicates."""

    rank = 0
    stream = 0  # ranks with the same number share their dropout masks

    def local(self, members: int) -> range:
        return range(members)

    def first(self, number: int) -> int:
        """Rank 0's value of a 64-bit number."""
        return number

    def agree(self, facts: dict[str, object]) -> None:
        """Raises on every rank unless all have the same facts."""

    def losses(self, own: Tensor, members: int, settings: object) -> Tensor:
        """All members' losses, from this rank's. It checks that the step's settings agree."""
        return own

    def fail(self, members: int) -> None:
        """Takes the place of `losses` on a rank that has none, so that the others raise."""

    def together(self) -> contextlib.AbstractContextManager[None]:
        """A block that fails on every rank if it fails on one."""
        return contextlib.nullcontext()


class Together(Alone):
    def __init__(self, group: Any, parallel: str, params: Sequence[Tensor]) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"process_group is {checks.describe(group)}; pass a group that this process"
                " belongs to, such as torch.distributed.group.WORLD"
            )
        self._group, self._splits = group, parallel == "members"
        self._params = params
        self.rank, self._size = group.rank(), group.size()
        self.stream = 0 if self._splits else self.rank

    def _share(self, rank: int, members: int) -> range:
        if not self._splits:
            return range(members)
        return range(rank * members // self._size, (rank + 1) * members // self._size)

    def _width(self, members: int) -> int:
        return -(-members // self._size) if self._splits else members

    def local(self, members: int) -> range:
        return self._share(self.rank, members)

    def _device(self) -> torch.device:
        """Where the numbers travel from. Without `set_device`, every rank's current GPU is 0."""
        if "cpu" in dist.get_backend_config(self._group):
            return torch.device("cpu")
        gpus = (param.device for param in self._params if param.is_cuda)
        return self._group.bound_device_id or next(gpus, torch.device("cuda"))

    def _gather(self, numbers: Tensor | Sequence[float]) -> Tensor:
        """As [rank, number], on the CPU."""
        device = self._device()
        row = torch.as_tensor(numbers, dtype=torch.float64)
        row = row.to(device, non_blocking=device.type != "cpu")
        table = row.new_empty((self._size, len(row)))
        dist.all_gather(list(table.unbind()), row, self._group)
        return table.cpu()

    def first(self, number: int) -> int:
        high, low = self._gather(divmod(number, 1 << 32))[0].tolist()
        return int(high) << 32 | int(low)

    def agree(self, facts: dict[str, object]) -> None:
        table = self._gather([_checksum(fact) for fact in facts.values()])
        for name, column in zip(facts, table.t()):
            _compare(name, column)

    def losses(self, own: Tensor, members: int, settings: object) -> Tensor:
        row = own.new_full((1 + self._width(members),), _checksum(settings), dtype=torch.float64)
        row[1 : 1 + len(own)] = own
        table = self._gather(row)
        _raise_for_others(table[:, 0])
        _compare("step counts or parameter groups", table[:, 0])
        if not self._splits:
            return ordered_sum(table[:, 1:] / table.new_tensor(self._size))
        counts = torch.arange(self._size + 1, device="cpu").mul(members).floor_divide(self._size)
        return table[:, 1:][
            torch.arange(self._width(members), device="cpu") < counts.diff()[:, None]
        ]

    def fail(self, members: int) -> None:
        with contextlib.suppress(RuntimeError):  # the caller's own error says more
            self._gather([_FAILED] * (1 + self._width(members)))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.fail(0)
            raise
        _raise_for_others(self._gather([0.0])[:, 0])


def _raise_for_others(statuses: Tensor) -> None:
    if failed := (statuses == _FAILED).nonzero().flatten().tolist():
        raise RuntimeError(
            f"this step failed on rank(s) {failed}, whose own error says why. No rank has taken"
            " the step, and it can be repeated."
        )


def _compare(name: str, checksums: Tensor) -> None:
    if others := (checksums != checksums[0]).nonzero().flatten().tolist():
        raise RuntimeError(
            f"the {name} of rank(s) {others} differ from rank 0's; build the model and the"
            " optimizer alike on every rank, from one seed or one checkpoint"
        )
