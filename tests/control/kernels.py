"""Compiles a function of some tensors as one step, and compares the kernel's values with torch's.

Nothing here can fall back to the eager loop: a step that is refused raises UnsupportedError.
"""

import contextlib
import copy
import math

import pytest
import torch
from torch import Tensor, distributions, nn

from zogx._utils.torch_private import pytree
from zogx.control.draws import Draws
from zogx.control.episodes import Batch
from zogx.control.kernel import backends
from zogx.control.kernel.program import FlatBatch, Job, Program, play

TRACED_ROWS = 7
NAMES = {"torch": torch, "nn": nn, "F": nn.functional, "L": torch.linalg, "D": distributions}
NAMES |= {"inf": math.inf, "rows": lambda x: torch.arange(len(x), device=x.device)}


class RowsFirst(Draws):
    """It needs no probe, for which a case that never ends would have to be run."""

    def rows_axis(self, shape):
        return shape.index(len(self.starts)) if len(self.starts) in shape else None


class Step:
    """Traces `function(**inputs)`, which returns a dict of results with their rows first."""

    def __init__(self, function, inputs, params=(), changed=()):
        self.function, self.inputs, self.params = function, inputs, list(params)
        few = self.batch(TRACED_ROWS)
        self.run = self._run(few)
        self.program = Program(self.run, few, self.params, changed)

    def batch(self, rows=None):
        state = {name: x[:rows].clone() for name, x in self.inputs.items()}
        first = next(iter(state.values()))
        return Batch(state, None, (), first.new_zeros(len(first)).bool(), None, None, {})

    def _run(self, like):
        starts = torch.arange(len(like.ended), device="cpu")
        draws = RowsFirst(3, starts, like.ended.device, None)

        def run(batch, mode):
            with torch.no_grad(), draws.active(), mode:
                return batch._replace(state=None, observation=self.function(**batch.state))

        return run

    def eager(self):
        batch = self.batch()
        return self._run(batch)(batch, contextlib.nullcontext()).observation

    def compiled(self, episodes=1):
        program, batch = copy.copy(self.program), self.batch()
        program.compile(episodes)
        record, rows = program.record(self.run), len(batch.ended)
        assert program.differences(record) == set()
        starts = torch.arange(rows, device=batch.ended.device)
        job = Job(FlatBatch.of(batch).rows_first(rows), episodes, starts, 3, lambda _: self.params)
        return play([program], [program.arguments(record)], job, 1).observation

    def check(self, episodes=1, **tolerance):
        assert_same(self.compiled(episodes=episodes), self.eager(), self.inputs, **tolerance)


def _agree(found, expected, ulps, floor, signed_zeros):
    if not expected.is_floating_point():
        return found == expected
    eps = torch.finfo(expected.dtype).eps
    least = floor * ulps * eps + torch.finfo(expected.dtype).tiny
    agree = found.isclose(expected, ulps * eps, least, equal_nan=True)
    if signed_zeros:
        agree &= (expected != 0) | (found != 0) | (found.signbit() == expected.signbit())
    return agree


def assert_same(found, expected, inputs, ulps=256, floor=1, signed_zeros=False):
    """Numbers agree to so many units in the last place, of themselves or of `floor`."""
    faults = []
    for name in expected:
        for a, b in zip(*map(pytree.tree_leaves, (found[name], expected[name])), strict=True):
            if (a.shape, a.dtype) != (b.shape, b.dtype):
                faults.append(f"{name}: {a.shape} {a.dtype}, and not {b.shape} {b.dtype}")
            elif not (agree := _agree(a, b, ulps, floor, signed_zeros)).all():
                at = tuple((~agree).nonzero()[0].tolist())
                given = {key: x[at].item() for key, x in inputs.items() if x.shape == a.shape}
                faults.append(f"{name}: {a[at].item()}, and not {b[at].item()}, at {at} {given}")
    assert not faults, "\n".join(faults)


def cases(text):
    """Splits a text into cases, at its lines' ends and at " ;; "."""
    return [case.strip() for line in text.strip().splitlines() for case in line.split(" ;; ")]


def evaluated(texts, **names):
    """Returns a function with a result for each text: the last of its statements."""
    codes = {}
    for text in texts:
        *before, last = text.split("; ")
        codes[text] = compile("\n".join([*before, f"result = {last}"]), text, "exec")

    def function(**inputs):
        results = {}
        for text, code in codes.items():
            exec(code, scope := {**NAMES, **names, **inputs})
            is_one = isinstance(result := scope["result"], Tensor)
            results[text] = result if is_one else list(result)
        return results

    return function


def accepted(texts, inputs, **names):
    """Returns the texts that torch itself can run on inputs of these dtypes."""

    def runs(text):
        try:
            return evaluated([text], **names)(**inputs)
        except (RuntimeError, TypeError):
            return None

    return list(filter(runs, texts))


def use_layout(monkeypatch, pack, split):
    monkeypatch.setattr(
        backends, "cpu_layout", lambda printer, episodes, lanes: (pack, min(split, lanes))
    )


@pytest.fixture
def quick_compiler(monkeypatch):
    """A rule does not depend on the compiler's effort, and -O1 takes a third of the time."""
    monkeypatch.setattr(backends, "CPU_FLAGS", [*backends.CPU_FLAGS, "-O1"])
