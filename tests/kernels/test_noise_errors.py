"""Bad input to the kernels is a clear error, and nothing is written."""

import pytest
import torch

import zogx
from tests.helpers import assert_bits

ops = torch.ops.zogx


def freed(device):
    tensor = torch.ones(4, device=device)
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_TENSORS = [
    (lambda d: torch.ones(4, dtype=torch.int64, device=d), TypeError, "1 of .* torch.int64"),
    (lambda d: torch.ones(4, dtype=torch.complex64, device=d), TypeError, "complex64"),
    (lambda d: torch.ones(4, device=d).to(torch.float8_e4m3fn), TypeError, "float8"),
    (lambda d: torch.ones(4, device=d).to_sparse(), ValueError, "to_dense"),
    (lambda d: torch.ones(4, 4, device=d).to_sparse_csr(), ValueError, "to_dense"),
    (lambda d: torch.nested.nested_tensor([torch.ones(2)], device=d), ValueError, "nested"),
    (lambda d: torch.ones(4, device="meta"), ValueError, "meta device"),
    (lambda d: None, TypeError, "None"),
    (lambda d: 3.0, TypeError, "3.0"),
    (lambda d: iter([]), TypeError, r"list\(\)"),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("make", "error", "message"), BAD_TENSORS)
def test_a_bad_tensor_anywhere_stops_the_whole_list(device, make, error, message):
    tensors = [torch.ones(4, device=device), make(device)]
    for call in (
        lambda: zogx.noise(tensors, 1),
        lambda: zogx.perturb(tensors, 1, 1.0),
        lambda: zogx.perturb(tensors, 1, 1.0, out=tensors),
        lambda: zogx.accumulate(tensors, 1, [1.0]),
    ):
        with pytest.raises(error, match=message):
            call()
    assert tensors[0].tolist() == [1] * 4


def test_memory_that_the_kernels_cannot_use(device):
    with pytest.raises(ValueError, match="needs 16 bytes of storage and has 0"):
        zogx.perturb(freed(device), 1, 1.0)
    memory = bytearray(32)
    views = [torch.frombuffer(memory, dtype=torch.float32, offset=at, count=2) for at in (1, 8)]
    with pytest.raises(ValueError, match="overlaps"):  # by one byte
        zogx.accumulate(views, 1, [1.0])


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"seed": -1}, ValueError, "seed is -1"),
        ({"seed": 2**64}, ValueError, r"below 2\*\*64"),
        ({"seed": 1.0}, TypeError, "seed must be an int"),
        ({"seed": True}, TypeError, "seed must be an int"),
        ({"seed": torch.tensor(1.0)}, ValueError, "0-dim int64"),
        ({"seed": torch.tensor([1])}, ValueError, "0-dim int64"),
        ({"seed": torch.tensor(1, device="meta")}, ValueError, "meta"),
        ({"first_sample": -1}, ValueError, "first_sample is -1"),
        ({"first_sample": 2**32}, ValueError, "first_sample is 4294967296"),
        ({"first_sample": 2**32 - 1}, ValueError, "2 sample.s. from number 4294967295"),
        ({"distribution": "cauchy"}, ValueError, "'cauchy'; choose one of 'normal'"),
        ({"distribution": []}, ValueError, "distribution is"),
        ({"leaves": [0]}, ValueError, "leaves has 1 entries"),
        ({"leaves": []}, ValueError, "leaves has 0 entries"),
        ({"leaves": [0, 2**32]}, ValueError, "leaves is 4294967296"),
        ({"offsets": [0, -1]}, ValueError, "offsets is -1"),
        ({"offsets": [0, 0.5]}, TypeError, "offsets must be an int"),
        ({"offsets": [0, 2**56 - 3]}, ValueError, r"offsets\[1\] .* 4 elements"),
        ({"weights": 1.0}, TypeError, "weights must be a sequence"),
        ({"weights": ["1"]}, TypeError, "weights must be a real number"),
        ({"weights": torch.ones(2, 2)}, ValueError, "weights has 2 axes"),
        ({"weights": torch.ones(2, dtype=torch.complex64)}, ValueError, "complex"),
        ({"weights": torch.ones(2).to_sparse()}, ValueError, "weights is sparse"),
    ],
)
def test_bad_settings(device, keywords, error, message):
    out = [torch.ones(4, device=device), torch.ones(4, device=device)]
    with pytest.raises(error, match=message):
        zogx.accumulate(out, **{"seed": 1, "weights": [1.0, 2.0], **keywords})
    assert torch.cat(out).tolist() == [1] * 8


def test_bad_scales_and_outs(device):
    x, out = torch.ones(4, device=device), torch.zeros(4, device=device)
    with pytest.raises(TypeError, match="scale must be a real number"):
        zogx.perturb(x, 1, "0.1", out=out)
    with pytest.raises(ValueError, match="scale has 1 axes"):
        zogx.perturb(x, 1, torch.ones(1), out=out)
    with pytest.raises(ValueError, match=r"shape \[2, 2\].* shape \[4\]"):
        zogx.perturb([x, x], 1, 1.0, out=[out, x.clone().view(2, 2)])
    with pytest.raises(ValueError, match=r"float64.*float32"):
        zogx.perturb([x, x], 1, 1.0, out=[out, x.double()])
    for params, wrong in (([x, x], [out]), ({"a": x}, {"b": out}), ([x], out), ([], [out])):
        with pytest.raises(ValueError, match="out must have the structure of params"):
            zogx.perturb(params, 1, 1.0, out=wrong)
    assert out.tolist() == [0] * 4


@pytest.mark.parametrize(
    "call",
    [
        lambda m: zogx.accumulate(m[:1].expand(4), 1, [1.0]),
        lambda m: zogx.accumulate(m.unfold(0, 4, 2), 1, [1.0]),
        lambda m: zogx.accumulate([m[:4], m[8:], m[:4]], 1, [1.0]),
        lambda m: zogx.accumulate([m[::2], m[::3]], 1, [1.0]),
        lambda m: zogx.accumulate([m[::2], m.view(torch.float16)[1::4]], 1, [1.0]),
        lambda m: zogx.accumulate(m, 1, m[3:5]),
        lambda m: zogx.perturb(m, 1, m[3], out=m),
        lambda m: zogx.perturb(m[:-1], 1, 1.0, out=m[1:]),
        lambda m: zogx.perturb(m.view(4, 4), 1, 1.0, out=m.view(4, 4).t()),
        lambda m: zogx.perturb([m[:8], m[8:]], 1, 1.0, out=[m[8:], m[:8]]),
        lambda m: zogx.perturb([m[:8], m[:8]], 1, 1.0, out=[m[:8], m[8:]]),
    ],
)
def test_overlap(device, call):
    memory = torch.arange(16.0, device=device)
    with pytest.raises(ValueError, match="overlaps"):
        call(memory)
    assert_bits(memory, torch.arange(16.0))


def test_the_private_operators_guard_their_own_arguments(device):
    x, rows = torch.ones(2, 3, device=device), torch.ones(4, 2, 3, device=device)
    weights, a, b = (torch.ones(s, device=device) for s in (1, (1, 1, 2), (1, 1, 3)))

    def stack(out=rows, first=0, count=4, purpose=0, factors=(), table=None):
        ops.stack([out], [x], 1, 1.0, first, count, False, 0, purpose, [], [], factors, [], table)

    def update(moments=(), rule=2, coefficients=(0.1, 0.0), rank=0):
        ops.update([x], [], moments, 1, weights, 1.0, None, rule, coefficients, 0, rank, [], [], [])

    def weigh(sides=1, top=0):
        ops.weigh(weights, 0, sides, False, 0, top, 0, 1.0)

    def add_low_rank(out=x, rank=1, first=0, members=2):
        ops.add_low_rank(out, rows[0], 1, 0, rank, 2, first, members, 0, 1.0, False, 0, 0.0)

    seed = torch.tensor(1)
    for message, call in {
        r"2\*\*16 float32 numbers": lambda: stack(table=weights),
        "then the first axes": lambda: ops.row_sums(x, seed, rows[0, :, :1], 0, 0, None),
        "not fit the method": lambda: ops.slopes(rows, x.t(), 0, 2, 0, 1.0, 1.0),
        "which does not fit x": lambda: ops.norm(x, a[0], None, True, 1.0),
        "rows of 3 members": lambda: add_low_rank(members=3),
        "must be contiguous, and fit x": lambda: add_low_rank(x.t()),
        "overlaps a tensor": lambda: add_low_rank(rows[0]),
        "out of range": lambda: add_low_rank(rank=5),
        "the members or the leaves": lambda: add_low_rank(first=-2),
        "must have 5 rows": lambda: stack(count=5),
        "from number -1": lambda: stack(first=-1),
        "purpose number 3": lambda: stack(purpose=3),
        r"shape \[4, rank": lambda: stack(factors=[a, b]),
        "rule number 9": lambda: update(rule=9),
        "needs 2 coefficients": lambda: update(coefficients=[0.1] * 20),
        "needs 1 moments": lambda: update(rule=3, coefficients=[0.1] * 3),
        "does not fit": lambda: update([x[0].clone()], 3, [0.1] * 3),
        "reaches past the 2 x 2": lambda: stack(rows[:1], count=1, factors=[a, a]),
        "factors has 1 entries": lambda: stack(factors=[a]),
        "low_rank is -1": lambda: update(rank=-1),
        "do not fit 1 losses": lambda: weigh(sides=2),
        "settings do not fit": lambda: weigh(top=2),
    }.items():
        with pytest.raises((ValueError, RuntimeError), match=message):  # by torch's version
            call()
    assert x.eq(1).all() and rows.eq(1).all()
