"""noise, perturb and accumulate, bit for bit against the reference."""

import collections

import numpy as np
import pytest
import torch

import zogx
from tests import reference
from tests.helpers import assert_bits, each_distribution, each_dtype, randn, values


def sanitized(value):
    return pytest.param(value, marks=pytest.mark.sanitized)


def check_all(tensors, seed, weights, distribution="normal", sample=0, leaves=None, offsets=None):
    """Runs each operation on the list, the last two in place."""
    where = {"distribution": distribution, "leaves": leaves, "offsets": offsets}
    before = [values(tensor) for tensor in tensors]
    drawn = zogx.noise(tensors, seed, sample=sample, **where)
    copies = zogx.perturb(tensors, seed, 0.3, sample=sample, **where)
    assert zogx.perturb(tensors, seed, 0.3, sample=sample, out=tensors, **where) is tensors
    assert_bits(tensors, copies)
    assert zogx.accumulate(tensors, seed, weights, first_sample=sample, **where) is tensors
    for i, x in enumerate(before):
        dtype = str(tensors[i].dtype).removeprefix("torch.")
        place = leaves[i] if leaves else i, offsets[i] if offsets else 0

        def draw(k, x=x, place=place):
            return reference.noise(len(x), seed, sample + k, distribution, *place)

        assert_bits(drawn[i], reference.rounded(draw(0), dtype))
        moved = reference.perturb(x, 0.3, draw(0), dtype)
        assert_bits(copies[i], moved)
        assert_bits(tensors[i], reference.accumulate(moved, weights, draw, dtype))


@pytest.mark.sanitized
@each_dtype
@each_distribution
def test_sizes_around_every_boundary(backend, dtype, distribution):
    sizes = [0, 1, 7, 8, 9, 31, 33, 127, 129, 4095, 4096, 4097, 20_000]
    check_all([randn(n, dtype, backend) for n in sizes], 2**63 + 5, [0.5, 0, -2.1], distribution)


@each_distribution
@pytest.mark.parametrize("count", [16, 17, 32, 33, 64, sanitized(100), sanitized(1025)])
def test_samples_are_summed_in_blocks(backend, distribution, count):
    weights = np.random.default_rng(count).normal(size=count).tolist()
    check_all([randn(150, device=backend)], 3, weights, distribution, sample=7)


@each_distribution
@pytest.mark.parametrize("edge", [2**31, 2**32, 2**35, 2**39, 2**56 - 5000])
def test_elements_past_32_bits(backend, distribution, edge):
    tensors = [randn(9000, device=backend), randn(300, "bfloat16", backend)]
    check_all(tensors, 1, [1.5], distribution, 2**32 - 1, [2**32 - 1, 0], [edge - 4000, edge - 3])


LAYOUTS = {
    "transposed": lambda x: x[:6000].view(60, 100).t(),
    "sliced": lambda x: x[:6000].view(60, 100)[3:50:2, 5:90],
    "strided": lambda x: x[::3],
    "channels last": lambda x: x[:1680].view(2, 7, 8, 15).permute(0, 3, 1, 2),
    "misaligned": lambda x: x[1:5000],
    "empty": lambda x: x[:0].view(0, 3),
    "0-dim": lambda x: x[5],
    "seven axes": lambda x: x[:2187].view([3] * 7).permute(6, 4, 2, 0, 1, 5, 3)[:, :2],
    "woven axes": lambda x: x.as_strided((3, 2), (2, 3)),
}


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_act_as_their_contiguous_copies_and_touch_nothing_else(backend, dtype, layout):
    memory = randn(7000, dtype, backend)
    expected = memory.clone()
    view = LAYOUTS[layout](memory)
    assert zogx.perturb(view, 1, 0.1).stride() == torch.empty_like(view).stride()
    check_all([view], 11, [1.0, -0.5])
    LAYOUTS[layout](expected).copy_(view)
    assert_bits(memory, expected)


@pytest.mark.sanitized
@each_dtype
def test_input_and_output_may_start_anywhere_in_a_vector(backend, dtype):
    count = 20_000
    x = randn(count + 8, dtype, backend)
    z = reference.noise(count, 3)
    for shift in range(1, 8):
        check_all([x[shift : shift + count]], 3, [1.0, 0.5])
        for source, target in ((shift, 0), (0, shift)):
            given, out = x[source : source + count], torch.empty_like(x)[target : target + count]
            expected = reference.perturb(values(given), 0.3, z, dtype)
            assert_bits(zogx.perturb(given, 3, 0.3, out=out), expected)


@each_dtype
def test_memory_at_an_odd_address_as_in_a_mapped_file(backend, dtype):
    storage = torch.zeros(40_001, dtype=torch.uint8, device=backend).untyped_storage()
    x = torch.empty(0, dtype=getattr(torch, dtype), device=backend).set_(storage[1:])
    assert x.data_ptr() % 2 and len(x) >= 5000
    if x.is_cuda:  # where any access to it is a fault that ends the context
        with pytest.raises(ValueError, match="no multiple of"):
            zogx.accumulate(x, 3, [1.0])
    else:
        x.copy_(randn(len(x), dtype))
        check_all([x[:4500], x[4500::3]], 3, [1.0, 0.5])


def test_input_and_output_may_differ_in_layout(device):
    x = randn((1, 70), device=device).expand(50, 70)
    out = torch.empty(70, 50, device=device).t()
    assert_bits(zogx.perturb(x, 1, 0.5, out=out), zogx.perturb(x.contiguous(), 1, 0.5))


def test_interleaved_views_do_not_count_as_overlapping(device):
    matrix = randn((50, 4), device=device)
    check_all(list(matrix.unbind(1)), 5, [2.0])
    expected = zogx.perturb(matrix[:, 0], 1, 0.5)
    assert_bits(zogx.perturb(matrix[:, 0], 1, 0.5, out=matrix[:, 1]), expected)


def test_many_small_tensors(backend):
    check_all([randn((i % 7, 50), device=backend).t() for i in range(300)], 9, [1.0, 2.0])


@each_distribution
def test_bits_do_not_depend_on_the_threads(backend, distribution):
    count = 2**22 + 3
    expected = reference.noise(count, 42, distribution=distribution)
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        x = torch.zeros(count, device=backend)
        assert_bits(zogx.noise(x, 42, distribution=distribution), expected)
        assert_bits(zogx.accumulate(x, 42, [1.0], distribution=distribution), expected + 0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("scale", [0.0, 1e-40, 3e-8, 2.0**-8, 7.0, 6e4, 3e38])
def test_every_half_value(backend, dtype, scale):
    x = torch.arange(-(2**15), 2**15).short().view(getattr(torch, dtype)).to(backend)
    expected = reference.perturb(values(x), scale, reference.noise(2**16, 1), dtype)
    assert_bits(zogx.perturb(x, 1, scale), expected)


def test_flushing_denormals_elsewhere_changes_nothing(backend):
    x = torch.full((100,), 1e-40, device=backend)
    expected = reference.perturb(values(x), 1e-41, reference.noise(100, 1), "float32")
    torch.set_flush_denormal(True)
    try:
        result = zogx.perturb(x, 1, 1e-41)
    finally:
        torch.set_flush_denormal(False)
    assert_bits(result, expected)


def test_pytrees_are_numbered_in_order_of_insertion(device):
    Pair = collections.namedtuple("Pair", "first second")
    a, b, c = (torch.empty(5, device=device) for _ in range(3))
    z = zogx.noise({"z": Pair(a, [b]), "a": c}, 4)
    assert_bits([z["z"].first, z["z"].second[0], z["a"]], zogx.noise((a, b, c), 4))
    assert [zogx.noise(empty, 4) for empty in ([], (), {})] == [[], (), {}]


def test_out_is_matched_by_key(device):
    params = {"a": randn(3, device=device), "b": randn(3, device=device)}
    out = {"b": torch.empty(3, device=device), "a": torch.empty(3, device=device)}
    assert zogx.perturb(params, 1, 0.5, out=out) is out
    assert_bits([out["a"], out["b"]], list(zogx.perturb(params, 1, 0.5).values()))


@pytest.mark.parametrize("count", [3, 40])
def test_numbers_may_be_tensors_on_any_device(device, count):
    tensors = [randn(100, device=device), randn(100, "float64")]
    weights = torch.randn(2 * count)[::2]
    moved = zogx.perturb(tensors, 2**64 - 2, 0.25)
    summed = zogx.accumulate(zogx.noise(tensors, 0), 2**64 - 2, weights.tolist())
    for home in {device, torch.device("cpu")}:
        seed = torch.tensor(-2, device=home)
        assert_bits(zogx.perturb(tensors, seed, torch.tensor(0.25, device=home).half()), moved)
        for form in (weights.to(home), list(weights.to(home)), weights.numpy()):
            assert_bits(zogx.accumulate(zogx.noise(tensors, 0), seed, form), summed)
    assert_bits(zogx.perturb(tensors, np.uint64(2**64 - 2), np.float32(0.25)), moved)


def test_no_weights_add_nothing(device):
    x = torch.tensor([-0.0, 1.0], device=device)
    assert_bits(zogx.accumulate(x.clone(), 1, []), x)


@pytest.mark.parametrize(
    "write", [lambda x: zogx.perturb(x, 1, 0.1, out=x), lambda x: zogx.accumulate([x], 1, [1.0])]
)
def test_writes_reach_parameters_and_autograd_notices(device, write):
    x = torch.nn.Parameter(torch.ones(4, device=device))
    loss = (x * x).sum()
    write(x)
    assert x.is_leaf and not torch.equal(x, torch.ones_like(x))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_graph_is_recorded_in_any_mode(device):
    x = torch.ones(4, device=device, requires_grad=True)
    scale = torch.tensor(0.5, requires_grad=True)
    expected = zogx.perturb(x, 1, scale)
    assert not expected.requires_grad
    with torch.inference_mode():
        y = torch.ones(4, device=device)
        assert_bits(zogx.perturb(y, 1, 0.5, out=y), expected)


@pytest.mark.slow
def test_a_real_tensor_of_more_than_2_to_the_32_elements(device):
    x = torch.ones(2**32 + 1000, dtype=torch.bfloat16, device=device)
    zogx.accumulate(zogx.perturb(x, 5, 0.5, out=x), 5, [2.0])
    for start in (0, 2**31 - 500, 2**32 - 500, 2**32):
        z = reference.noise(1000, 5, offset=start)
        moved = reference.perturb(np.ones(1000), 0.5, z, "bfloat16")
        expected = reference.accumulate(moved, [2.0], lambda _, z=z: z, "bfloat16")
        assert_bits(x[start : start + 1000], expected)
