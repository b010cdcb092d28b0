"""Each operator gives in the kernel what it gives in torch, at its edges too."""

import math

import pytest
import torch
from torch import nn

from tests.control import operator_cases as cases
from tests.control.kernels import Step, accepted, assert_same, evaluated, use_layout
from tests.control.kernels import quick_compiler as quick_compiler
from zogx.control.kernel.graph import UnsupportedError

DTYPES = torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool
NARROW, WIDE, ROWS = 5, 19, 37
QUICK = (torch.float32, NARROW), (torch.int64, WIDE), (torch.bool, NARROW)


def edge_values(dtype):
    if dtype.is_floating_point:
        sizes = [0.0, 1e-6, 0.1, 0.5, 1, 1.5, 2.5, 3, 20, 100, 1e10, 1e30, math.inf]
        return torch.tensor([*sizes, *(-x for x in sizes), math.nan], dtype=dtype)
    if dtype == torch.bool:
        return torch.tensor([False, True] * 4)
    info = torch.iinfo(dtype)
    sizes = [1, 2, 3, 7, 8, 31, 32, 63, 64, 200, info.max // 3, info.max]
    return torch.tensor([0, *sizes, *(-x for x in sizes), info.min]).to(dtype)


def edges(dtype, width, device):
    """All pairs of edges, with one pair in a row or with `width` of them."""
    pairs = torch.cartesian_prod(*[edge_values(dtype)] * 2)
    if width:
        pairs = pairs[torch.arange(2 * ROWS * width) % len(pairs)].view(-1, width, 2)
    a, b = pairs.to(device).unbind(-1)
    # torch's own division of the least integer by -1 ends the process.
    is_safe = (b != 0) & ~((b == -1) & (a != 0) & (a.long() + a.long()).to(dtype).eq(0))
    mask = torch.rand(a.shape).to(device) < 0.5
    return {"a": a, "b": b, "d": b.where(is_safe, torch.ones_like(b)), "m": mask}


def _with_indices(draw, n, device, **more):
    inputs = {"x": draw(ROWS, n), "y": draw(ROWS, n), "u": draw(ROWS, 3, n), **more}
    inputs |= {"i": torch.randint(n, (ROWS,)), "j": torch.randint(n, (ROWS, 4))}
    names = {"table": draw(n).to(device), "grid": draw(n, n).to(device), "n": n}
    return {name: x.to(device) for name, x in inputs.items()}, names


def tied(dtype, n, device):
    """Returns inputs of a few whole numbers, and the names of the tables."""

    def draw(*shape):
        return torch.randint(-2, 3, shape).to(dtype)

    values = edge_values(dtype)
    values = values[~values.isfinite()] if dtype.is_floating_point else values
    special = values[torch.randint(len(values), (ROWS, n))]
    return _with_indices(
        draw, n, device, z=special.where(torch.rand(ROWS, n) < 1 / n, draw(ROWS, n))
    )


def normal(dtype, n, device):
    def draw(*shape):
        return torch.randn(shape, dtype=dtype)

    s = draw(ROWS, 3, 3)
    return _with_indices(draw, n, device, s=s, p=s @ s.mT + torch.eye(3), v=draw(ROWS, 3))


def step_of(texts, inputs, names=None, **keywords):
    names = names or {}
    return Step(evaluated(accepted(texts, inputs, **names), **names), inputs, **keywords)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_torch_runs_every_case_in_some_dtype():
    """The other tests leave out a case in a dtype that torch has no kernel for."""
    for texts, inputs_of in (
        (cases.EXACT + cases.CLOSE, lambda dtype: (edges(dtype, 0, "cpu"), {})),
        (cases.ORDER + cases.MOVES + cases.INDICES, lambda dtype: tied(dtype, NARROW, "cpu")),
    ):
        found = set()
        for inputs, names in map(inputs_of, (torch.float32, torch.int64)):
            found.update(accepted(texts, inputs, **names))
        assert found == set(texts)


def check_edges(dtype, width, device):
    inputs = edges(dtype, width, device)
    exact = cases.EXACT + (cases.REAL_DIVISIONS if dtype.is_floating_point else cases.NARROWED)
    step = step_of(exact + cases.CLOSE, inputs)
    found, expected = step.compiled(), step.eager()
    assert_same(found, expected, inputs, ulps=8, floor=0)
    if device.type == "cpu":  # on a GPU, torch divides by a number with its reciprocal
        expected = {text: x for text, x in expected.items() if text in exact}
        assert_same(found, expected, inputs, ulps=0, signed_zeros=True)


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float64), slow(torch.int64)], ids=str)
def test_elementwise_operators_on_each_instruction_set(backend, dtype):
    check_edges(dtype, 0, backend)


@pytest.mark.parametrize("width", [0, slow(WIDE)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_elementwise_operators_in_each_dtype(device, quick_compiler, dtype, width):
    check_edges(dtype, width, device)


@pytest.mark.parametrize(
    ("dtype", "n"),
    [
        (dtype, n) if (dtype, n) in QUICK else slow(dtype, n)
        for dtype in DTYPES
        for n in (NARROW, WIDE)
    ],
    ids=str,
)
@pytest.mark.parametrize("group", ["ORDER", "MOVES", "INDICES"])
def test_operators_on_a_rows_elements(device, quick_compiler, group, dtype, n):
    texts = getattr(cases, group)
    if device.type != "cpu":  # where torch lets any of several writes to one element win
        texts = [text for text in texts if text != "x.scatter(1, j, y)"]
    step_of(texts, *tied(dtype, n, device)).check(ulps=1)


@pytest.mark.parametrize(
    ("dtype", "n"),
    [(torch.float32, NARROW), slow(torch.float32, WIDE), slow(torch.float64, NARROW)],
)
@pytest.mark.parametrize("group", ["REAL", "MATRICES", "ACTIVATIONS", "DISTRIBUTIONS"])
def test_operators_on_real_numbers(device, quick_compiler, group, dtype, n):
    inputs, names = normal(dtype, n, device)
    Step(evaluated(getattr(cases, group), **names), inputs).check()


@pytest.mark.parametrize(
    ("pack", "split"), [(3, 4), slow(1, 1), slow(2, 2), slow(4, 8), slow(1, 16)]
)
def test_each_primitive_in_each_layout(backend, monkeypatch, pack, split):
    use_layout(monkeypatch, pack, split)
    inputs, names = tied(torch.float32, WIDE, backend)
    Step(evaluated(cases.PRIMITIVES, **names), inputs).check(episodes=5)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float64)], ids=str)
def test_the_layers_of_a_policy(device, quick_compiler, dtype):
    layers = nn.ModuleList(eval(text, {**vars(nn), "nn": nn}) for text in cases.LAYERS)
    layers.eval().to(device, dtype)
    for x in (*layers.parameters(), *layers.buffers()):
        x.detach().add_((torch.rand(x.shape) / 4).to(x))
    calls = [call.replace("f(", f"layers[{i}](") for i, call in enumerate(cases.LAYERS.values())]
    inputs, _ = normal(dtype, 8, device)
    Step(evaluated(calls, layers=layers), inputs, layers.parameters()).check()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_helper(device):
    @torch.jit.script
    def rotated(q: torch.Tensor, v: torch.Tensor, times: int):
        for _ in range(times):
            v = v + 2 * torch.cross(
                q[:, :3], torch.cross(q[:, :3], v, dim=-1) + q[:, 3:4] * v, dim=-1
            )
        return v.view(v.shape[0], 3).clamp(-3.0, 3.0)

    inputs, _ = normal(torch.float32, NARROW, device)
    for _ in range(3):  # after which TorchScript has optimised it
        rotated(inputs["x"], inputs["v"], 2)
    Step(evaluated(["rotated(x / 2, v, 2)"], rotated=rotated), inputs).check()


@pytest.mark.parametrize(("text", "wrong"), cases.CHECKS.items())
def test_what_torch_would_raise_on_fails_the_kernels_check(quick_compiler, text, wrong):
    inputs, names = tied(torch.float32, WIDE, "cpu")
    step = Step(evaluated([text], **names), inputs)
    for value in wrong:
        inputs["i"][-1] = value
        with pytest.raises((IndexError, RuntimeError, ValueError)):
            step.eager()
        with pytest.raises(UnsupportedError, match="out of range"):
            step.compiled()


def test_the_twins_do_not_follow_torchs_defaults():
    """The meta device stands for a GPU here: a twin that was made on it would have no codes."""
    inputs, names = tied(torch.float32, WIDE, "cpu")
    function = evaluated([*cases.PRIMITIVES, "x.clone().add_(1).sort(1).values"], **names)

    def source():
        return Step(function, inputs).program._printer.source(1, 1)

    expected = source()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert source() == expected
    finally:
        torch.set_default_dtype(torch.float32)
