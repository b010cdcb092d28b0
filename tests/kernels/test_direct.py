"""Direct calls skip torch's dispatcher, and must give what it would."""

import threading

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import zogx
from tests.helpers import assert_bits, each_dtype, randn
from zogx import kernels
from zogx._utils import torch_private
from zogx.control import episodes, normalizer
from zogx.kernels import library


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


def public_calls(x):
    """Each result has the structure of `x`."""
    written = zogx.perturb(x, 3, 0.25)
    return [
        zogx.noise(x, 2**64 - 1, sample=7, distribution="uniform"),
        zogx.perturb(x, 2**63, 0.5, distribution="rademacher"),
        zogx.perturb(x, 1, 0.5, sample=2, out=zogx.noise(x, 0)),
        zogx.perturb(written, 4, -2.0, out=written),
        zogx.accumulate(zogx.noise(x, 0), 5, [1.0, -2.0], first_sample=3),
        zogx.accumulate(zogx.noise(x, 0), 5, torch.arange(40.0)[::2]),
    ]


@each_dtype
@pytest.mark.parametrize("kind", [list, tuple, lambda tensors: tensors[0]])
def test_the_public_functions_give_what_the_dispatcher_gives(device, dtype, kind):
    x = kind([randn(shape, dtype, device) for shape in ((3, 1, 50), ())])
    with Operators() as mode:
        expected = public_calls(x)
    assert {"zogx.noise.default", "zogx.perturb.default", "zogx.accumulate.default"} <= {*mode.seen}
    assert library.plain_noise(x, 1, 0, "normal") is not None
    found = public_calls(x)
    assert [type(tree) for tree in found] == [type(x)] * len(found)
    assert_bits(found, expected)


def test_a_plain_call_is_direct_and_any_other_goes_to_the_fallback(device):
    class Subclass(torch.Tensor):
        pass

    def is_direct(x):
        return library.direct("check_writable", lambda *_: "fallback")([x], []) is None

    x = torch.ones(3, device=device)
    assert is_direct(x) and is_direct(torch.nn.Parameter(x))
    negated = torch.ones(1, dtype=torch.complex64, device=device).conj().imag
    assert not any(map(is_direct, [x.as_subclass(Subclass), negated, x.long(), x.to("meta"), 1.0]))
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    for block in (Operators(), Functions(), profiler):
        with block:
            assert not is_direct(x)
    seen = []
    torch.vmap(lambda y: seen.append(is_direct(x)) or y)(x)
    assert seen == [False] and is_direct(x)


def test_a_negated_view_is_read_with_its_sign(device):
    x = torch.tensor([1 + 2j], device=device).conj().imag
    assert x.is_neg() and x.is_contiguous()
    assert_bits(zogx.perturb(x, 1, 0.5), zogx.perturb(x.resolve_neg(), 1, 0.5))


def test_a_direct_write_raises_the_version(device):
    x = torch.ones(3, device=device, requires_grad=True)
    for write in (
        lambda: zogx.perturb(x, 1, 0.5, out=x),
        lambda: zogx.perturb([torch.ones_like(x)], 1, 0.5, out=[x]),
        lambda: zogx.accumulate((x,), 1, [0.5]),
    ):
        loss = x.square().sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_new_tensors_follow_inference_mode_and_the_layout(device):
    x = torch.ones(4, 3, device=device)
    with torch.inference_mode():
        assert zogx.noise(x, 1).is_inference()
    assert not zogx.noise(x, 1).is_inference()
    assert zogx.perturb(x.t(), 1, 0.5).stride() == (1, 3)


def test_a_torch_with_other_objects_gets_the_dispatcher():
    sample, address, *rest = access = torch_private.native_access()
    x = torch.ones(5)
    expected = public_calls(x)
    try:
        for wrong in ((address + 8, *rest), (address, 12345, *rest[1:])):
            assert not library.connect(sample, *wrong)
            assert library.plain_noise(x, 1, 0, "normal") is None
            assert_bits(public_calls(x), expected)
    finally:
        assert library.connect(*access)


def test_a_list_may_change_on_another_thread_during_a_call():
    tensors, is_over = [torch.zeros(100_000) for _ in range(8)], threading.Event()

    def replace():
        while not is_over.is_set():
            tensors[:] = [torch.zeros(100_000) for _ in range(8)]

    (thread := threading.Thread(target=replace)).start()
    try:
        expected = zogx.noise(list(tensors), 1)
        for _ in range(20):
            assert_bits(zogx.perturb(tensors, 1, 1.0)[-1], expected[-1])
    finally:
        is_over.set()
        thread.join()


def both_ways(function, *arguments):
    """Returns the results of a quicker way, which must take the arguments, and of its torch."""
    return library.direct(function.__name__, pytest.fail)(*arguments), function.__self__(*arguments)


def with_special_values(shape, dtype):
    x = randn(shape, dtype)
    x.view(-1)[1:12:4] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    return x


@each_dtype
@pytest.mark.parametrize("size", [1, 33, 300_001])
def test_the_largest_value_and_a_copy(backend, dtype, size):
    torch.set_num_threads(2)
    x = randn(size, dtype, backend)
    for place, value in ((0, 0.0), (-1, -9.0), (size // 2, -torch.inf), (0, torch.nan)):
        x[place] = value
        assert str(kernels.largest(x)) == str(x.abs().max().item())
        assert_bits(copy := kernels.copied(x), x)
        assert copy.data_ptr() != x.data_ptr()
    assert kernels.largest(x[:0]) == 0 and kernels.largest(torch.tensor([[1.0, -3]] * 2).t()) == 3


def test_empty_stacks_have_torchs_shapes_and_strides(device):
    like = [
        randn(shape, dtype, device) for shape, dtype in (((2, 1, 3), "bfloat16"), ((), "float64"))
    ]
    for rows in (-1, 0, 4):
        for found, expected in zip(*both_ways(kernels.empty_stacks, like, rows), strict=True):
            assert (found.shape, found.dtype, found.device) == (
                expected.shape,
                expected.dtype,
                expected.device,
            )
            assert found.stride() == expected.stride()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(13,), (7, 3, 2), (9000, 31)])
def test_the_eager_loops_steps_have_the_bits_of_torch(dtype, shape):
    torch.set_num_threads(2)
    leaf, (ended, done) = with_special_values(shape, dtype), torch.rand(2, shape[0]) < 0.4
    assert_bits(*both_ways(normalizer._observed, leaf, *randn((3, *shape), dtype), ended))
    assert_bits(*both_ways(episodes._standardized, leaf, *randn((2, *shape[1:]), dtype)))
    if len(shape) == 1:
        returns, lengths = randn(shape, "float64"), torch.randint(9, shape)
        assert_bits(*both_ways(episodes._rewarded, ended, returns, lengths, leaf, done))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 13), (9, 700, 40)])
def test_the_terms_of_the_fenchel_young_loss_are_torchs(dtype, shape):
    torch.set_num_threads(2)
    points, solutions = randn(shape, dtype), randn(shape, dtype).round()
    best = randn(shape[1:], dtype).round()
    points[solutions == best] = -torch.inf  # a mask
    solutions.view(-1)[3], points.view(-1)[5] = torch.nan, torch.nan
    found, expected = both_ways(zogx.nn._fenchel_young, points, solutions, best, -0.3)
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert found[0].isnan().sum() == 2


def test_running_out_of_memory_is_torchs_error(device):
    one = torch.ones(1, 1, device=device)
    for call in (
        lambda: kernels.layer(one.expand(2, 3), one.expand(2, 3, 2**48), None),
        lambda: kernels.norm(one.expand(2**48, 4), one.expand(2, 4), None, True, 1e-5),
    ):
        with pytest.raises(torch.OutOfMemoryError, match=r"out of memory\. Use fewer members"):
            call()


def test_a_list_that_holds_itself_is_an_error():
    (values := []).append(values)
    with pytest.raises(RecursionError):
        library.replaced(int, id, [values], {})
