"""A snapshot spares the recording of a step only where it can see all that the step can."""

import abc
import ctypes
import dataclasses
import enum
import functools
import math
import os
import time
import typing

import numpy as np
import pytest
import torch
from torch import nn

from tests.control.users import inventory, quadrotor
from zogx.control.purity import Snapshot


@dataclasses.dataclass
class Settings:
    gravity: float = 9.8
    masses: list[float] = dataclasses.field(default_factory=lambda: [1.0])


class State(typing.NamedTuple):
    x: torch.Tensor


class Kind(enum.Enum):
    CALM = 1


class Task(abc.ABC):
    @abc.abstractmethod
    def step(self): ...


class Swing(Task):
    def __init__(self):
        self.settings, self.kind, self.table = Settings(), Kind.CALM, np.ones(3)
        self.start = State(torch.tensor([1, torch.nan]))

    @torch.no_grad()
    def step(self):
        return math.pi * np.e * nn.functional.pad(self.start.x, (1, 1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Swing().step,
        lambda: quadrotor.step,
        lambda: inventory.step,
        lambda: nn.GRU(2, 2),
        lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2))),
    ],
)
def test_usual_code_is_seen_whole(make):
    snapshot = Snapshot(make())
    assert snapshot.is_complete and not snapshot.has_changed()


def imports():
    import settings

    return settings.gravity


def holding(value):
    return lambda: value


@pytest.mark.parametrize(
    "step",
    [
        lambda: time.time(),
        lambda: os.environ["GRAVITY"],
        lambda: open("gravity").read(),  # noqa: SIM115
        lambda: globals()["gravity"],
        imports,
        holding(time.time),
        holding(inventory),
        holding(np.array([Settings()])),
        holding(ctypes.c_double(1)),
        holding(torch.jit.script(nn.Linear(1, 1))),
        holding(torch.zeros(1 << 21)),
        functools.cache(holding(1)),
    ],
)
def test_what_may_read_something_else_is_not(step):
    assert not Snapshot(step).is_complete


@pytest.mark.parametrize(
    "change",
    [
        lambda swing: setattr(swing.settings, "gravity", 1.6),
        lambda swing: swing.settings.masses.append(2.0),
        lambda swing: swing.table.fill(2),
        lambda swing: swing.start.x.numpy().fill(2),
        lambda swing: setattr(swing, "new", None),
        lambda swing: vars(swing).update(renamed=vars(swing).pop("start")),
    ],
)
def test_a_change_is_seen(change):
    snapshot = Snapshot((swing := Swing()).step)
    change(swing)
    assert snapshot.has_changed()
