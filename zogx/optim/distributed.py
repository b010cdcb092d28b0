"""What the ranks of a process group tell each other: losses, and whether all is well.

A message is one all-gather of rows of the same width, whose first number says what the row is. So a
rank that is at another point than the rest does not hang, and all of them raise. Only the status in
`all_or_none` is narrower, since the ranks have just agreed on where they are.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zogx._utils import checks, shards
from zogx.kernels import signed
from zogx.optim.algorithm import State, Step
from zogx.optim.fingerprint import fingerprint
from zogx.optim.parameters import ParamGroups, all_of
from zogx.optim.state_dict import Header

# A row's first number is one of these:
#   below _FAILED   a checksum of the settings, followed by one of the parameters
#   _FAILED         this rank has raised an error
#   a whole number  a checksum of the step, followed by losses; or a count of forward passes
#   a fraction      one of the log's two questions, followed by this rank's answer
_FAILED = -1.0
_EDITS, _FULL_TENSOR, _LENGTHS = 0.25, 0.5, 0.75


def _checksum(value: object) -> float:
    return float(zlib.crc32(repr(value).encode()))


def _number(value: float) -> Tensor:
    return torch.tensor([value], dtype=torch.float64, device="cpu")


class OneRank:
    """A run without a process group. It never communicates, and documents what `Ranks` does."""

    rank, size = 0, 1
    stream = 0  # ranks with the same number share their dropout masks
    has_shards = False
    # A block in which an error makes the other ranks raise too, at their next message.
    propagate_errors: contextlib.AbstractContextManager[None] = contextlib.nullcontext()

    def local(self, members: int) -> range:
        """Returns the indices of the members that this rank evaluates."""
        return range(members)

    def broadcast(self, seed: int, has_log: bool) -> tuple[int, bool]:
        """Returns rank 0's seed, and whether rank 0 has a log."""
        return seed, has_log

    def reset(self, members: int, memory: str) -> None:
        """Makes the next step check and compare the parameters and settings again."""

    def check_same_start(
        self, header: Header, param_groups: ParamGroups, state: State, limits: list[Any]
    ) -> None:
        """Raises on every rank unless all begin with the same settings, weights and bounds."""

    def gather(self, own: Tensor, members: int, header: Header, step: Step) -> Tensor:
        """Returns all members' losses. It raises unless all ranks describe the same step."""
        return own

    def concatenate(self, tensors: list[Tensor]) -> list[Tensor]:
        """Joins each tensor with those of the other ranks. A rank's tensors have one length."""
        return tensors

    def any(self, own: bool) -> bool:
        """Returns whether the value is true on any rank."""
        return own

    def gather_full_tensors(self, params: list[Tensor]) -> contextlib.AbstractContextManager[None]:
        """A block in which the other ranks gather each shard that rank 0 asks for."""
        return contextlib.nullcontext()

    def full_tensor(self, param: Tensor) -> Tensor:
        """Returns a parameter with all of its shards. Rank 0 calls it in `gather_full_tensors`."""
        return param

    def fail(self) -> None:
        """Reports an error in place of this rank's next message, so that the others raise."""

    def all_or_none(self) -> contextlib.AbstractContextManager[None]:
        """A block, just after `gather`, that fails on every rank if it fails on one."""
        return contextlib.nullcontext()


class Ranks(OneRank):
    """The ranks of a process group, which split the members or each have their own data."""

    def __init__(self, process_group: Any, parallel: str, params: Sequence[Tensor]) -> None:
        if not (dist.is_available() and isinstance(process_group, dist.ProcessGroup)):
            raise TypeError(
                f"process_group is {checks.describe(process_group)}; pass a group that this"
                " process belongs to, such as torch.distributed.group.WORLD"
            )
        self._group, self._splits, self._params = process_group, parallel == "members", params
        self.rank, self.size = process_group.rank(), process_group.size()
        self.stream = 0 if self._splits else self.rank
        self.has_shards = shards.any_in(params)
        self._agreed, self._width = False, 2
        meshes = {p.device_mesh for p in params if shards.is_sharded(p)}  # type: ignore[attr-defined]
        ranks = set(dist.get_process_group_ranks(process_group) if meshes else ())
        if not all(ranks >= set(mesh.mesh.flatten().tolist()) for mesh in meshes):
            raise ValueError(
                f"process_group has only the ranks {sorted(ranks)}, and the parameters are spread"
                " over more; pass torch.distributed.group.WORLD"
            )

    @property
    @contextlib.contextmanager
    def propagate_errors(self) -> Iterator[None]:  # type: ignore[override]
        try:
            yield
        except OtherRankError:
            raise
        except BaseException:
            self.fail()
            raise

    def local(self, members: int) -> range:
        if not self._splits:
            return range(members)
        return range(self.rank * members // self.size, (self.rank + 1) * members // self.size)

    def _sendable(self, numbers: Tensor) -> Tensor:
        if "cpu" in dist.get_backend_config(self._group):
            return numbers.cpu()
        # Not the current GPU: without `set_device`, that is the first one on every process.
        gpus = (param.device for param in self._params if param.is_cuda)
        device = self._group.bound_device_id or next(gpus, torch.device("cuda"))
        return numbers.to(device, non_blocking=True)

    def _gather(self, first: float, rest: Tensor | None, width: int) -> Tensor:
        """Gathers every rank's numbers into a CPU tensor of shape [rank, number]."""
        device = "cpu" if rest is None else rest.device
        row = torch.full((width,), first, dtype=torch.float64, device=device)
        if rest is not None:
            row[1 : 1 + len(rest)] = rest
        row = self._sendable(row)
        table = row.new_empty((self.size, width))
        dist.all_gather(list(table.unbind()), row, self._group)
        return table.cpu()

    def _exchange(self, first: float, rest: Tensor | None, width: int) -> Tensor:
        """Gathers every rank's row, and raises if a rank has failed or starts anew on its own."""
        table = self._gather(first, rest, width)
        if failed := _ranks(table[:, 0] == _FAILED):
            raise OtherRankError(
                f"this step failed on rank(s) {failed}, whose own error says why. No rank has taken"
                " the step, and it can be repeated."
            )
        if 0 < len(new := _ranks(table[:, 0] < _FAILED)) < self.size:
            raise OtherRankError(
                f"only rank(s) {new} have called load_state_dict() or add_param_group() since the"
                " last step; call it on every rank"
            )
        return table

    def broadcast(self, seed: int, has_log: bool) -> tuple[int, bool]:
        numbers = self._sendable(torch.tensor([signed(seed), has_log], device="cpu"))
        dist.broadcast(numbers, group=self._group, group_src=0)
        return int(numbers[0]) % (1 << 64), bool(numbers[1])

    def reset(self, members: int, memory: str) -> None:
        self._agreed = False
        # All ranks gather a shard together, so each has to run as many members as the others.
        if self.has_shards and self._splits and memory == "copy":
            raise ValueError(
                "with sharded parameters and memory='copy', all ranks hold one member together;"
                " pass parallel='data', or memory='inference' to give each rank a member of its own"
            )
        if self.has_shards and self._splits and members % self.size:
            raise ValueError(
                f"with sharded parameters, {self.size} ranks cannot split {members} members"
                " unevenly; change num_samples, or pass parallel='data'"
            )

    def check_same_start(
        self, header: Header, param_groups: ParamGroups, state: State, limits: list[Any]
    ) -> None:
        if self._agreed:
            return
        params, members = all_of(param_groups), header.options.members
        params += [own["sigma"] for param in params if "sigma" in (own := state.get(param, {}))]
        params += [torch.as_tensor(side) for pair in limits if pair for side in pair]
        sharded = list(filter(shards.is_sharded, params))
        first = _FAILED - 1 - _checksum((header, self._splits))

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
        self._width = 1 + (-(-members // self.size) if self._splits else members)

    def gather(self, own: Tensor, members: int, header: Header, step: Step) -> Tensor:
        described = header[:3], step.settings, [group.leaves for group in step.groups]
        table = self._exchange(_checksum(described), own, self._width)
        _compare("step counts or parameter groups", table[:, 0])
        if not self._splits:
            return _ordered_sum(table[:, 1:] / table.new_tensor(self.size))
        edges = torch.arange(self.size + 1, device="cpu").mul(members).floor_divide(self.size)
        return table[:, 1:][torch.arange(self._width - 1, device="cpu") < edges.diff()[:, None]]

    def concatenate(self, tensors: list[Tensor]) -> list[Tensor]:
        table = self._exchange(_LENGTHS, _number(len(tensors[0])), self._width)
        lengths, joined = table[:, 1].long().tolist(), []
        if not any(lengths):
            return tensors
        for own in tensors:
            padded = own.new_zeros(max(lengths), *own.shape[1:])
            padded[: len(own)] = own
            parts = [torch.empty_like(padded) for _ in lengths]
            dist.all_gather(parts, padded, self._group)
            joined.append(torch.cat([part[:length] for part, length in zip(parts, lengths)]))
        return joined

    def barrier(self, passes: int) -> None:
        """Waits for all ranks before a sharded forward pass, and raises if one has failed."""
        _compare("numbers of forward passes", self._exchange(passes, None, self._width)[:, 0])

    def full_tensor(self, param: Tensor) -> Tensor:
        if shards.is_sharded(param):
            self._ask_for(self._leaves[param])
        return shards.whole(param)

    def any(self, own: bool) -> bool:
        return bool(self._exchange_for_log(_EDITS, own).any())

    def _ask_for(self, leaf: int) -> int:
        """Returns the leaf that rank 0 asks for, or -1 once it needs no more."""
        return int(self._exchange_for_log(_FULL_TENSOR, leaf)[0])

    def _exchange_for_log(self, first: float, own: int) -> Tensor:
        table = self._exchange(first, _number(own), self._width)
        _compare("calls of state_dict() or step()", table[:, 0])
        return table[:, 1]

    @contextlib.contextmanager
    def gather_full_tensors(self, params: list[Tensor]) -> Iterator[None]:
        self._leaves = {param: leaf for leaf, param in enumerate(params)}
        yield
        while self.has_shards and (leaf := self._ask_for(-1)) >= 0:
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


class OtherRankError(RuntimeError):
    """An error that all ranks raise together."""


def _ranks(chosen: Tensor) -> list[int]:
    return chosen.nonzero().flatten().tolist()


def _compare(name: str, checksums: Tensor) -> None:
    if others := _ranks(checksums != checksums[0]):
        raise OtherRankError(
            f"the {name} of rank(s) {others} differ from rank 0's; build the model and the"
            " optimizer alike on every rank, from one seed or one checkpoint"
        )


def _ordered_sum(values: Tensor) -> Tensor:
    """Sums along axis 0 by folding it in halves, which gives the same bits on every processor."""
    size = 1 << (len(values) - 1).bit_length()
    if size > len(values):
        values = torch.cat([values, values.new_zeros(size - len(values), *values.shape[1:])])
    while size > 1:
        size //= 2
        values = values[:size] + values[size:]
    return values[0]
