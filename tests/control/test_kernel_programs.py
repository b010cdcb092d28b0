"""A whole step is traced rightly, or else refused with its operator and the user's line."""

import re

import numpy as np  # noqa: F401
import pytest
import torch
from torch import nn

from tests.control import random_programs
from tests.control.kernels import Step, cases, evaluated, use_layout
from tests.control.kernels import quick_compiler as quick_compiler
from zogx.control.kernel.graph import UnsupportedError


def check_random_programs(seeds, monkeypatch):
    """Several programs share one kernel, in a layout that the first seed picks."""
    inputs, functions = {}, {}
    for seed in seeds:
        text, given, names = random_programs.program(seed)
        functions[seed] = evaluated([text], **names), list(given)
        inputs |= {f"{name}_{seed}": x for name, x in given.items()}

    def function(**inputs):
        results = {}
        for seed, (program, names) in functions.items():
            results |= program(**{name: inputs[f"{name}_{seed}"] for name in names})
        return results

    number = seeds[0] // len(seeds)
    use_layout(monkeypatch, 1 + number % 4, 1 << number % 5)
    Step(function, inputs).check(episodes=3, ulps=0)


@pytest.mark.parametrize("first", range(0, 36, 4))
def test_random_programs(quick_compiler, monkeypatch, first):
    check_random_programs(range(first, first + 4), monkeypatch)


def normal_inputs():
    return {"x": torch.randn(37, 4), "i": torch.randint(4, (37,))}


@torch.library.custom_op("zogx_tests::add", mutates_args=())
def users_add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a - b


@torch.library.custom_op("zogx_tests::largest", mutates_args=())
def users_largest(x: torch.Tensor) -> float:
    return x.max().item()


def repeated(function, x):
    while True:
        x = function(x)


def swallowing(function, x):
    try:
        return function(x)
    except Exception:
        return x


REFUSED = {
    "mixes the rows": """
        x - x.mean(0) ;; x + x[0] ;; x.flip(0) ;; x.roll(1, 0) ;; x.cumsum(0) ;; x[i] ;; x @ x.T @ x
        x / x.max() ;; x.T.reshape(x.shape) ;; x.sort(0).values ;; x.softmax(0)
        x[:1].expand_as(x) ;; torch.cdist(x, x).sum(1) ;; F.batch_norm(x, None, None, training=True)
        c = x.clone(); c[0] = 1; c ;; x + torch.arange(len(x))[:, None]
        x.new_zeros(4).index_add(0, i, x[:, 0])[i] ;; c = x.clone(); c[x.argmax(0)[:1]] = 0; c
        x.tril() ;; x.where(x.isfinite().all(), 0) ;; x.view(-1).roll(1).view_as(x)
        x * torch.linspace(0, 1, len(x))[:, None]
    """,
    "reads a value into Python": """
        x * x[0, 0].item() ;; x if weight[0] > 0 else -x ;; x * torch.equal(x, x + 1)
        x * users_largest(x) ;; x[:, i[0]] ;; swallowing(lambda x: x * bool(x[0, 0]), x)
        x * torch.randn(()).item()
    """,
    "takes values out of torch": """
        torch.tensor(x.tolist()) ;; torch.tensor(np.sin(x.numpy())) ;; x * float(x[0, 0])
        x.clone().apply_(abs) ;; x * torch.tensor([weight[0], weight[1], 1, 1])
        x * x.new_tensor([x[0, 0]]) ;; x * torch.Tensor([x[0, 0]])
        c = torch.zeros(4); c.numpy()[0] = 1; x + c ;; x * len(repr(x))
        x[:, [weight[0].long(), 0]]
    """,
    "depends on (a mask|values)|as a mask chooses": """
        x + x[x > 0].sum() ;; x + len(x[x > 0]) ;; x + x[x > 0].shape[0] ;; x + len(x.nonzero())
        F.one_hot(i) ;; x + len(torch.where(x > 99)[0]) ;; x + len(i.unique())
        x + len(x.masked_select(x > 99)) ;; x + len(i.bincount()) ;; x + len(x.T[:, i > 9].T)
        x + x.new_ones(len(x), 1)[i >= 0] ;; swallowing(lambda x: x + len(x[x > 0]), x)
        c = x.clone(); c[i >= 0] = x; c ;; x + len(i.repeat_interleave(i * 0))
    """,
    "not in the state": """
        table.add_(0) + x ;; x + torch.mul(table, 1, out=table) ;; x + table[1:].mul_(1)[0]
    """,
    "also writes": "c = x.clone(); c[:, 1:] = c[:, :-1]; c ;; c = x.clone(); c -= c[:, :1]; c",
    "draw that rows cannot share": """
        x[:, torch.randperm(4)] ;; D.Gamma(x.exp(), 1).sample() ;; x.clone().geometric_(0.5)
        x + torch.randn(4, generator=torch.Generator()) ;; x.exp().multinomial(2)
        F.dropout(x, 0.5, True) ;; x * F.dropout(table, 0.5, True)
    """,
    "has no rule for": """
        F.conv1d(x[:, None], torch.ones(1, 1, 2)) ;; L.eigvalsh(x.view(-1, 2, 2)) ;; users_add(x, x)
        x.digamma() ;; x.mode(1).values
    """,
    "has no arithmetic in": "x.half().float() ;; (x * 1j).abs()",
    "bits as another dtype": "x.view(torch.int32)",
    "too large|more than|operations in a row": """
        (x[:, :1] * torch.ones(2000, 1, 1)).sum(0).repeat(1, 10**6)
        x.repeat(1, 300).cumsum(1).sort(1).values ;; repeated(lambda x: x.sin(), x)
        torch.zeros(1).expand(5_000_000).clone()[i] ;; repeated(lambda x: x.view(-1, 4), x)
        repeated(lambda x: x.sin(), x[..., None] * torch.arange(5000))
    """,
}


@pytest.mark.parametrize(
    ("reason", "text"), [(reason, text) for reason in REFUSED for text in cases(REFUSED[reason])]
)
def test_a_refusal_has_its_reason_and_the_users_line(reason, text):
    weight = nn.Parameter(torch.ones(4))
    function = evaluated([text], **globals(), weight=weight, table=torch.ones(4))
    with pytest.raises(UnsupportedError) as caught:
        Step(function, normal_inputs(), [weight])
    before, line, after = str(caught.value).partition(f" at {text}:")
    assert before and line and re.search(reason, after), str(caught.value)


@pytest.mark.parametrize(
    "text",
    cases("""
    x / len(x) ;; x * torch.tensor(len(x)) ;; x + torch.ones(4) * len(x)
    x / torch.ones_like(x).sum() ;; F.softplus(x, len(x)) ;; x + torch.arange(len(x)).float().mean()
    F.pad(x, (1, 0), value=len(x))
    """),
)
def test_a_step_that_counts_its_rows_is_refused(text):
    step = Step(evaluated([text]), normal_inputs())
    with pytest.raises(UnsupportedError, match=":1 depends on the number of rows"):
        step.program.refuse_counting(step.run, step.batch())


FOLLOWED = cases("""
x[:, index] ;; x.index_select(1, index) ;; x.gather(1, index.expand(len(x), -1))
x[:, (index + 1) % 4] ;; x.index_fill(1, index[:1], 0) ;; c = x.clone(); c[:, index] = x; c
table[index][i] ;; x * table.sum() ;; x.masked_fill(mask, 0) ;; x.masked_fill(x > 0, table[0])
x.take_along_dim(index[None] + 0 * i[:, None], 1) ;; x * numbers[0]
x.clip(-numbers[0], numbers[0]) ;; x.abs() ** numbers[0] ;; x.clone().mul_(numbers[0])
torch.full_like(x, numbers[0]) ;; x + torch.linspace(0, numbers[0], 4)
x * torch.tensor(numbers[0]) ;; x * table[0].item() ;; i % numbers[1] ;; x * table.tolist()[0]
""")
BUILT_IN = cases("""
x[:, mask] ;; x[:, index[0]] ;; x[:, numbers[1]] ;; x.roll(numbers[1], 1) ;; F.elu(x, numbers[0])
c = x.clone(); c[:, mask] = 0; c ;; x.norm(numbers[1], 1) ;; x if table[0] > 0 else -x
F.pad(x, (1, 0), value=numbers[0])
""")


def changing():
    """Returns names, and a function that changes all of them in place."""
    index, table, numbers = torch.tensor([0, 3, 1, 2]), torch.tensor([1.0, 2, 3, 4]), [0.5, 2]
    mask = torch.tensor([True, False, False, True])

    def change():
        index.copy_(index.roll(1)), mask.copy_(mask.roll(1)), table.mul_(-2)
        numbers[:] = numbers[0] + 1, numbers[1] + 1

    return {"index": index, "table": table, "numbers": numbers, "mask": mask}, change


def test_what_has_changed_once_becomes_an_argument(quick_compiler):
    (names, change), inputs = changing(), normal_inputs()
    first = Step(evaluated(FOLLOWED, **names), inputs)
    change()
    changed = first.program.differences(first.program.record(first.run))
    second = Step(first.function, inputs, changed=changed)
    change()
    second.check()


@pytest.mark.parametrize("text", BUILT_IN)
def test_a_change_to_what_is_built_in_shows_in_the_record(text):
    names, change = changing()
    step = Step(evaluated([text], **names), normal_inputs(), changed=range(99))
    change()
    assert step.program.differences(step.program.record(step.run)) != set()


def test_a_large_table_is_read_where_it_is(device):
    table = torch.randn(500, 1000, 2, device=device)
    texts = cases(
        "table[a, b] ;; table.permute(2, 1, 0)[1, b, a] ;; table[::2, 5:, 0][a // 2, -a - 1]"
    )
    inputs = {"a": torch.randint(500, (37,)).to(device), "b": torch.randint(1000, (37,)).to(device)}
    step = Step(evaluated(texts, table=table), inputs)
    assert step.program.work < 200
    step.check(ulps=0)


def test_masks_that_differ_fail_the_kernels_check():
    """They agree on the traced rows, and choose equally many elements of all rows."""
    inputs = {"x": torch.randn(37), "a": torch.arange(37) < 9, "b": torch.arange(37) < 9}
    step = Step(evaluated(["c = x.clone(); c[a] = x[b] + 1; c"]), inputs)
    step.check()
    inputs["b"][8:10] = torch.tensor([False, True])
    with pytest.raises(UnsupportedError):
        step.compiled()
