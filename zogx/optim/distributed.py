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
from zogx.directions import Group
from zogx.kernels import signed
from zogx.optim.inputs import ParamGroups, State, all_of
from zogx.optim.log import fingerprint
from zogx.optim.state_dict import Header

# A row's first number is one of these:
#   below _FAILED   a checksum of the settings, followed by one of the parameters
#   _FAILED         this rank has raised an error
#   a whole number  a checksum of the step, followed by losses; or a count of forward passes
#   a fraction      one of the log's two questions, followed by this rank's answer
_FAILED = -1.0
_EDITS, _FULL_TENSOR, _LENGTHS = 0.25, 0.5, 0.75


class OtherRankError(RuntimeError):
    """An error that all ranks raise together."""


class Ranks:
    """The ranks of a process group, which split the members or each have their own data."""

    def __init__(self, process_group: Any, parallel: str, params: Sequence[Tensor]) -> None:
        if not (dist.is_available() and isinstance(process_group, dist.ProcessGroup)):
            raise TypeError(
                f"process_group is {checks.describe(process_group)}; pass a group that this"
                " process belongs to, such as torch.distributed.group.WORLD"
            )
        self._group, self._params = process_group, params
        self._splits = parallel == "members"
        self.rank, self.size = process_group.rank(), process_group.size()
        self.stream = 0 if self._splits else self.rank  # ranks with one stream share their dropout
        self.has_shards = shards.any_in(params)
        self._agreed = False  # whether the ranks have compared their settings and weights
        self._width = 2  # the length of the row that each rank sends
        meshes = {p.device_mesh for p in params if shards.is_sharded(p)}  # type: ignore[attr-defined]
        ranks = set(dist.get_process_group_ranks(process_group) if meshes else ())
        if not all(ranks >= set(mesh.mesh.flatten().tolist()) for mesh in meshes):
            raise ValueError(
                f"process_group has only the ranks {sorted(ranks)}, and the parameters are spread"
                " over more; pass torch.distributed.group.WORLD"
            )

    @contextlib.contextmanager
    def propagating_errors(self) -> Iterator[None]:
        """Makes an error in the block raise on the other ranks too, at their next message."""
        try:
            yield
        except OtherRankError:
            raise
        except BaseException:
            self.fail()
            raise

    def local(self, members: int) -> range:
        """Returns the indices of the members that this rank evaluates."""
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

    def _exchange(self, first: float, rest: Tensor | None = None, width: int = 0) -> Tensor:
        """Gathers every rank's row, and raises if a rank has failed or only some were reloaded."""
        table = self._gather(first, rest, width or self._width)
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
        """Returns rank 0's seed, and whether rank 0 has a log."""
        numbers = self._sendable(torch.tensor([signed(seed), has_log], device="cpu"))
        dist.broadcast(numbers, group=self._group, group_src=0)
        return int(numbers[0]) % (1 << 64), bool(numbers[1])

    def reset(self, members: int, memory: str) -> None:
        """Makes the next step compare the parameters and settings again."""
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
        self, header: Header, param_groups: ParamGroups, state: State, bounds: list[Any]
    ) -> None:
        """Raises on every rank unless all begin with the same settings, weights and bounds."""
        if self._agreed:
            return
        params, members = all_of(param_groups), header.options.members
        params += [state[param]["sigma"] for param in params if "sigma" in state.get(param, {})]
        params += [torch.as_tensor(side) for pair in bounds if pair for side in pair]
        sharded = list(filter(shards.is_sharded, params))
        first = _FAILED - 1 - _checksum((header, self._splits))

        def of_all_ranks(value: object) -> Tensor:
            table = self._exchange(first, _number(_checksum(value)))
            _compare("settings", table[:, 0])
            return table[:, 1]

        _compare(
            "weights", of_all_ranks(fingerprint(p for p in params if not shards.is_sharded(p)))
        )
        if sharded:  # only replicas of a shard can be compared
            places = of_all_ranks([shards.first_row(p) for p in sharded if p.requires_grad])
            weights = of_all_ranks(fingerprint(shards.local(p) for p in sharded if p.requires_grad))
            replica = (places[:, None] == places).int().argmax(1)
            _compare("weights", weights - weights[replica])
        self._agreed = True
        self._width = 1 + (-(-members // self.size) if self._splits else members)

    def gather(
        self, local: Tensor, members: int, header: Header, settings: Any, groups: list[Group]
    ) -> Tensor:
        """Returns all members' losses. It raises unless all ranks describe the same step."""
        described = header[:3], settings, [group.leaves for group in groups]
        table = self._exchange(_checksum(described), local)
        _compare("step counts or parameter groups", table[:, 0])
        if not self._splits:
            return _ordered_sum(table[:, 1:] / table.new_tensor(self.size))
        edges = torch.arange(self.size + 1, device="cpu").mul(members).floor_divide(self.size)
        return table[:, 1:][torch.arange(self._width - 1, device="cpu") < edges.diff()[:, None]]

    def concatenate(self, tensors: list[Tensor]) -> list[Tensor]:
        """Joins each tensor with those of the other ranks. A rank's tensors have one length."""
        table = self._exchange(_LENGTHS, _number(len(tensors[0])))
        lengths, joined = table[:, 1].long().tolist(), []
        if not any(lengths):
            return tensors
        for tensor in tensors:
            padded = tensor.new_zeros(max(lengths), *tensor.shape[1:])
            padded[: len(tensor)] = tensor
            parts = [torch.empty_like(padded) for _ in lengths]
            dist.all_gather(parts, padded, self._group)
            joined.append(torch.cat([part[:length] for part, length in zip(parts, lengths)]))
        return joined

    def barrier(self, passes: int) -> None:
        """Waits for all ranks before a sharded forward pass, and raises if one has failed."""
        _compare("numbers of forward passes", self._exchange(passes)[:, 0])

    def full_tensor(self, param: Tensor) -> Tensor:
        """Returns a parameter with all of its shards. Rank 0 calls it in `gather_full_tensors`."""
        if shards.is_sharded(param):
            self._ask_for(self._leaves[param])
        return shards.whole(param)

    def any(self, value: bool) -> bool:
        """Returns whether the value is true on any rank."""
        return bool(self._exchange_for_log(_EDITS, value).any())

    def _ask_for(self, leaf: int) -> int:
        """Returns the leaf that rank 0 asks for, or -1 once it needs no more."""
        return int(self._exchange_for_log(_FULL_TENSOR, leaf)[0])

    def _exchange_for_log(self, first: float, answer: int) -> Tensor:
        table = self._exchange(first, _number(answer))
        _compare("calls of state_dict() or step()", table[:, 0])
        return table[:, 1]

    @contextlib.contextmanager
    def gather_full_tensors(self, params: list[Tensor]) -> Iterator[None]:
        """Has the other ranks gather each shard that rank 0 asks for in the block."""
        self._leaves = {param: leaf for leaf, param in enumerate(params)}
        yield
        while (leaf := self._ask_for(-1)) >= 0:
            shards.whole(params[leaf])

    def fail(self) -> None:
        """Reports an error in place of this rank's next message, so that the others raise."""
        with contextlib.suppress(RuntimeError):  # the caller's own error says more
            self._gather(_FAILED, None, self._width)

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Fails on every rank if the block fails on one. It must come just after `gather`."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):
                self._gather(_FAILED, None, 1)
            raise
        self._exchange(0.0, width=1)


def _checksum(value: object) -> float:
    return float(zlib.crc32(repr(value).encode()))


def _number(value: float) -> Tensor:
    return torch.tensor([value], dtype=torch.float64, device="cpu")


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
