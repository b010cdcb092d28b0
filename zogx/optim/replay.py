"""Rebuilds trained weights from the initial ones and a log."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zogx import directions, guards
from zogx._utils import checks, shards
from zogx.directions import METHODS, Directions, Group, directions_for
from zogx.kernels import check_writable, step_seeds
from zogx.optim import log as records
from zogx.optim.adam import Adam
from zogx.optim.inputs import tensors_of
from zogx.optim.log import describe, fingerprint
from zogx.optim.sgd import SGD, FusedUpdate
from zogx.population.sharded import ShardedModules

_RULES: dict[str, type[SGD | Adam]] = {"SGD": SGD, "Adam": Adam}


def replay(params: Iterable[Any], path: str | os.PathLike[str], *, steps: int | None = None) -> int:
    """Turns a run's initial weights into its trained ones, in place and bit for bit.

    It needs no data and no forward pass. If it refuses the weights or the file, or finds that the
    run's weights were edited, the parameters are left as they were. A torn last record, as a
    killed run leaves, is dropped with a warning.

    Args:
        params: The parameters, or groups of them, in the optimizer's order and on any device.
        path: The file that the optimizer's ``log`` named.
        steps: Stop after this many. A log whose end is damaged needs it.

    Returns:
        The number of steps applied.

    Example:
        >>> x, again = torch.nn.Parameter(torch.ones(3)), torch.ones(3)
        >>> optimizer = zogx.optim.Adam([x], lr=0.1, sigma=0.1, log="run.log")
        >>> for _ in range(5):
        ...     loss = optimizer.step(x.norm)
        >>> zogx.replay([again], "run.log"), torch.equal(again, x)
        (5, True)
    """
    tensors, path = tensors_of(params), Path(path)
    log = records.read(path)
    ShardedModules(tensors)  # drops FSDP2's gathered copies, which would hide the new weights
    history = log.entries[-1].history()
    first, total = history[0].step, history[-1].step - history[0].step
    if steps is not None and (steps := checks.integer("steps", steps)) > total:
        raise ValueError(f"steps is {steps}, but {path} holds {total}; ask for at most so many")
    if steps is None and log.ending == "damaged":
        raise ValueError(
            f"{path} is damaged after {total} steps, from byte {len(log.valid)} on, and the run may"
            f" have been longer. Restore it from a copy, or pass steps={total} to replay those."
        )
    _check_parameters(tensors, history, path)
    for entry in {id(entry.settings): entry for entry in history}.values():
        try:
            for group in records.named_settings(log.optimizer, entry.settings):
                _RULES[log.optimizer]._settings(group)
            _directions(entry.layout, tensors, 0)
        except (ValueError, TypeError) as error:
            raise records.damaged(path, entry.number, error) from None
    if log.ending == "torn":
        message = f"{path} ends in a torn record, as a killed run leaves; {total} steps are whole"
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    if steps is not None:
        history = history[: [entry.step for entry in history].index(first + steps) + 1]
    state: dict[Tensor, Any] = {}
    # Whether a checkpoint's fingerprint matches is only known once the steps before it are applied.
    undoable = _trained(tensors, history) if any(map(_is_mark, history)) else []
    with _restored_on_error(undoable):
        for entry in history:
            if entry.slopes is not None:
                _apply(log, entry, tensors, state)
            elif _is_mark(entry):
                _check_mark(entry, tensors, entry.step - first)
    return history[-1].step - first


def _is_mark(entry: records.Entry) -> bool:
    """Returns whether an entry is a checkpoint's fingerprint of the weights."""
    return entry.added is None and entry.fingerprint is not None


def _check_mark(entry: records.Entry, tensors: list[Tensor], done: int) -> None:
    if fingerprint(tensors[: sum(entry.layout.groups)]) != entry.fingerprint:
        raise RuntimeError(
            f"after {done} steps, the run's weights were not those that its log gives:"
            " something other than the optimizer edited them. The parameters are unchanged. Start"
            f" from a checkpoint, or pass steps={done} to replay those steps without the edit."
        )


def _trained(tensors: list[Tensor], history: list[records.Entry]) -> list[Tensor]:
    """Returns the tensors that are not frozen throughout the history."""
    layouts = [entry.layout for entry in history if entry.added is not None]
    leaves = {leaf for layout in layouts for group in _leaves(layout) for leaf in group}
    return [tensors[leaf] for leaf in sorted(leaves)]


def _check_parameters(tensors: list[Tensor], history: list[records.Entry], path: Path) -> None:
    """Raises unless the tensors are the run's initial weights, and can be written."""
    layouts = [entry for entry in history if entry.added is not None]
    expected = [text for entry in layouts for text in entry.added or ()]
    remedy = "pass the run's initial weights, in the optimizer's order"
    if len(tensors) != len(expected):
        raise ValueError(f"{path} is of {len(expected)} parameters, not {len(tensors)}; {remedy}")
    for leaf, (tensor, text) in enumerate(zip(tensors, expected)):
        if describe(tensor) != text:
            raise ValueError(f"parameter {leaf} is {describe(tensor)}, not {text}; {remedy}")
    if trained := _trained(tensors, history):
        check_writable(trained)
    for entry in layouts:
        stop = sum(entry.layout.groups)
        if fingerprint(tensors[stop - len(entry.added or ()) : stop]) != entry.fingerprint:
            raise ValueError(f"the run of {path} began from other weights than these; {remedy}")


def _leaves(layout: records.Layout) -> list[list[int]]:
    """Returns the positions of each group's trained parameters."""
    frozen, edges = set(layout.frozen), itertools.accumulate(layout.groups, initial=0)
    return [[i for i in range(*edge) if i not in frozen] for edge in itertools.pairwise(edges)]


def _directions(layout: records.Layout, tensors: list[Tensor], seed: int) -> Directions:
    groups = [([tensors[leaf] for leaf in leaves], leaves, 1.0) for leaves in _leaves(layout)]
    given = zip(layout.bounds or (), groups)
    sides = [pair and directions.checked(pair, params) for pair, (params, _, _) in given]
    bounds = directions.by_leaf(sides, groups)
    return directions_for(METHODS["naive"], seed, layout.distribution, layout.low_rank, bounds)


def _apply(log: records.Log, entry: records.Entry, tensors: list[Tensor], state: Any) -> None:
    settings = records.named_settings(log.optimizer, entry.settings)
    groups = [
        Group([tensors[leaf] for leaf in leaves], leaves, numbers["sigma"])
        for leaves, numbers in zip(_leaves(entry.layout), settings)
    ]
    drawn = _directions(entry.layout, tensors, step_seeds(log.seed, entry.step - 1, 0)[0])
    slopes = torch.tensor(entry.slopes or [0.0], dtype=torch.float64, device="cpu")
    update = FusedUpdate(_RULES[log.optimizer], groups, settings, state, {})
    update.send(slopes, enabled=slopes.new_tensor(bool(entry.slopes)))
    with guards.signals_deferred():
        update.apply(drawn, state)


@contextlib.contextmanager
def _restored_on_error(tensors: list[Tensor]) -> Iterator[None]:
    """Saves the tensors to a temporary file, and restores them if the block raises."""
    if not tensors:
        yield
        return
    parts = [shards.local(tensor).detach() for tensor in tensors]
    with tempfile.TemporaryFile() as file:
        try:
            for part in parts:
                file.writelines(records.chunks_of_bytes(part))
            file.flush()
        except OSError as error:
            with contextlib.suppress(OSError):  # closing would flush, and fail again
                file.close()
            raise OSError(
                error.errno,
                f"{error.strerror} while backing up the weights in {tempfile.gettempdir()}; make"
                " room, or set TMPDIR to another folder",
            ) from None
        try:
            yield
        except BaseException:
            with guards.signals_deferred():
                file.seek(0)
                for part in filter(Tensor.numel, parts):
                    file.readinto(data := bytearray(part.nbytes))
                    part.copy_(torch.frombuffer(data, dtype=part.dtype).view(part.shape))
            raise
