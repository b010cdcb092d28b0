"""member, stack and call give the same members."""

import copy
import math
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zogx
from tests.helpers import SIGMAS, assert_bits, each_method, randn, snapshot
from tests.optim.common import dropout_model
from tests.population.common import each_rank, language_model, one_by_one, population_of
from zogx.population import stacks


class Mixed(nn.Module):
    """Uses its matrices in each kind of product, and ties two of them."""

    def __init__(self):
        super().__init__()
        self.table, self.hidden, self.norm = nn.Embedding(11, 6), nn.Linear(6, 5), nn.LayerNorm(6)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.table.weight
        self.wide, self.bias = nn.Parameter(torch.randn(5, 6)), nn.Parameter(torch.randn(6))
        self.hidden.bias.requires_grad_(False)

    def forward(self, tokens, factor=1.0, *, shift=None):
        h = self.hidden(self.table(tokens)).tanh()
        assert self.wide.shape == (5, 6) and self.wide.dtype == h.dtype
        h = torch.addmm(self.bias, h, self.wide.to(h.dtype)) + (self.wide.T @ h.t()).t()
        h = self.norm(h + (h @ self.wide.t()) @ self.wide + self.wide.transpose(0, 1) @ h[0, :5])
        return {"logits": self.head(h) * factor, "more": (h if shift is None else h + shift,)}


@each_method
@each_rank
def test_member_puts_the_row_of_stack_in_the_parameters_own_storage(device, method, rank):
    model = Mixed().to(device, torch.bfloat16)
    params = list(model.parameters())
    aliases, before = [p.detach() for p in params], snapshot(params)
    population = zogx.optim.SGD(
        params, 0.1, sigma=0.1, method=method, num_samples=2, low_rank=rank
    ).ask()
    assert_bits(
        one_by_one(population, lambda _: snapshot(aliases), population.local), population.stack()
    )
    with pytest.raises(KeyError), population.member(1):
        aliases[0].zero_()
        raise KeyError
    assert_bits(params, before)


@each_method
@each_rank
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("start", "stop", "chunk_size"), [(0, None, None), (0, None, 1), (1, 5, 3)]
)
def test_call_agrees_with_member(device, method, rank, shared, start, stop, chunk_size):
    model = Mixed().to(device, torch.float64)
    groups = [
        {"params": list(model.parameters())[:3]},
        {"params": list(model.parameters())[3:], "sigma": 0.2},
    ]
    population = zogx.optim.SGD(
        groups, 0.1, sigma=0.1, method=method, num_samples=5, low_rank=rank
    ).ask()
    members = range(len(population))[start:stop]
    tokens, shift = (
        torch.randint(11, (len(members), 4), device=device),
        randn((len(members), 6), "float64", device),
    )

    def run(i):
        row = 0 if shared else i - start
        return model(tokens[row], 2.0, shift=shift[row])

    row = 0 if shared else slice(None)
    where = {"shared": shared, "start": start, "stop": stop, "chunk_size": chunk_size}
    result = population.call(model, (tokens[row], 2.0), {"shift": shift[row]}, **where)
    expected = one_by_one(population, run, members)
    torch.testing.assert_close(result, expected, rtol=1e-12, atol=1e-12)
    assert not result["logits"].requires_grad


@each_rank
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_call_runs_other_layers_too(device, rank):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    model = (
        nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), layer).to(device, torch.float64).eval()
    )
    x = randn((2, 3, 8), "float64", device)
    population = zogx.optim.SGD(
        model.parameters(), 0.1, sigma=0.1, num_samples=2, low_rank=rank
    ).ask()
    expected = one_by_one(population, lambda _: model(x), population.local)
    torch.testing.assert_close(
        population.call(model, x, shared=True), expected, rtol=1e-5, atol=1e-5
    )


def test_call_shares_dropout_masks_across_chunks(device):
    model, _ = dropout_model(device)
    population = zogx.optim.SGD(model.parameters(), 0.1, sigma=0.1, num_samples=3).ask()
    state, x = torch.get_rng_state(), torch.ones(20, 4, device=device)
    dropped = population.call(model[:2], x, shared=True, chunk_size=4) == 0
    assert dropped.any() and (dropped == dropped[0]).all()
    assert torch.equal(torch.get_rng_state(), state)


def test_an_output_that_is_a_weight_outlasts_later_calls(device):
    model = nn.Linear(2, 3).to(device)
    model.forward = lambda: model.bias
    population = zogx.optim.SGD(model.parameters(), 0.1, sigma=0.1, num_samples=3).ask()
    held = [population.call(model, (), start=start, stop=start + 2) for start in (0, 2, 4)]
    assert_bits(torch.cat(held), population.stack()[1])


@each_rank
def test_chunks_bound_the_memory_by_default(device, rank, monkeypatch):
    monkeypatch.setitem(stacks.CHUNK_BYTES, device.type, 10_000)
    model, sizes = nn.Linear(10, 30, bias=False).to(device), []
    model.register_forward_hook(
        lambda m, *_: sizes.append(torch._C._functorch.get_unwrapped(m.weight).nbytes)
    )
    population = population_of(model, rank, num_samples=50)
    assert population.call(model, torch.ones(100, 10, device=device)).shape == (100, 30)
    assert sum(sizes) == 100 * 1200 and max(sizes) <= 10_000


@pytest.mark.parametrize("rank", [1, 4])
@pytest.mark.parametrize("distribution", ["normal", "rademacher"])
def test_the_low_rank_estimate_is_unbiased_on_a_linear_function(device, rank, distribution):
    slope, samples = randn((3, 4), "float64", device), 40_000
    x = nn.Parameter(torch.zeros_like(slope))
    optimizer = zogx.optim.SGD(
        [x], 1.0, sigma=0.5, num_samples=samples, low_rank=rank, distribution=distribution
    )
    (members,) = optimizer.ask().stack()
    assert torch.linalg.matrix_rank(members[:100], rtol=1e-5).max() == min(rank, 3)
    losses = (members * slope).sum((1, 2))
    terms = losses[::2, None, None] * members[::2] / 0.25
    optimizer.tell(losses)
    assert ((-x - slope).abs() < SIGMAS * terms.std(0) / math.sqrt(samples)).all()


def test_a_low_rank_weight_is_never_read_unperturbed(device):
    class Hiding(nn.Linear):
        def forward(self, x):
            with torch._C.DisableTorchFunction():
                return x @ self.weight

    model = Hiding(2, 2).to(device)
    population = zogx.optim.SGD(model.parameters(), 0.1, sigma=0.1, low_rank=1).ask()
    outputs = population.call(model, torch.ones(2, 2, device=device))
    torch.testing.assert_close(outputs, population.stack()[0].sum(1))


def test_ctrl_c_stops_the_model_inside_call_at_once(device):
    reached = []

    def read(model, x):
        signal.raise_signal(signal.SIGINT)
        reached.append(True)

    model = Reading(read, device)
    weight, before = model.weight, signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            population_of(model).call(model, weight.detach().clone())
    finally:
        signal.signal(signal.SIGINT, before)
    assert not reached and model.weight is weight and type(weight) is nn.Parameter


def test_errors(device):
    model, x = nn.Linear(3, 2).to(device), torch.ones(4, 3, device=device)
    population = zogx.optim.SGD(model.parameters(), 0.1, sigma=0.1, num_samples=2).ask()
    for error, message, action in [
        (IndexError, "no member 4", lambda: population.member(4).__enter__()),
        (IndexError, "no member -1", lambda: population.member(-1).__enter__()),
        (ValueError, "stop is 5", lambda: population.stack(0, 5)),
        (ValueError, "start is 3 and stop is 2", lambda: population.stack(3, 2)),
        (ValueError, "or pass shared=True", lambda: population.call(model, x[:3])),
        (ValueError, "needs a member", lambda: population.call(model, x[:0], stop=0)),
        (ValueError, "chunk_size is 0", lambda: population.call(model, x, chunk_size=0)),
        (ValueError, "not a copy", lambda: population.call(copy.deepcopy(model), x)),
        (TypeError, "must be a torch.nn.Module", lambda: population.call(torch.sin, x)),
    ]:
        with pytest.raises(error, match=message):
            action()


class Reading(nn.Module):
    def __init__(self, read, device):
        super().__init__()
        self.weight = nn.Parameter(randn((4, 4), "float64", device))
        self.read, self.listed = read, [self.weight]

    def forward(self, x):
        return self.read(self, x)


def limited_and_tied(model, x):
    rows = F.embedding(torch.tensor([0, 2], device=x.device), model.weight, max_norm=0.5)
    return F.linear(rows + x, model.weight)


def through_an_earlier_transpose(model, x):
    turned = model.weight.t()
    model.weight[0].zero_()
    return x @ turned


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("rank", [None, 1])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        limited_and_tied,
        through_an_earlier_transpose,
        lambda model, x: (model.weight.fill_diagonal_(0), x @ model.weight)[1],
        lambda model, x: (model.weight.t().mul_(2), x @ model.weight)[1],
        lambda model, x: x @ model.weight.t().contiguous().mul_(2) @ model.weight,  # to a copy
    ],
)
def test_call_lets_a_write_to_a_weight_last_as_member_does(device, rank, mode, read):
    model, x = Reading(read, device), randn((2, 4), "float64", device)
    population, before = population_of(model, rank), snapshot([model.weight])
    expected = one_by_one(population, lambda _: model(x), population.local)
    with mode():
        outputs = population.call(model, x, shared=True)
    torch.testing.assert_close(outputs, expected, rtol=1e-5, atol=1e-5)
    assert_bits([model.weight], before)


@pytest.mark.parametrize("rank", [None, 1])
@pytest.mark.parametrize("kept", [False, True])
def test_call_refuses_a_weight_that_is_reached_by_an_alias(device, rank, kept):
    model = Reading(lambda model, x: x @ model.weight @ model.listed[0], device)
    if kept:
        model.listed = [model.weight.detach().t()]
    population, x = population_of(model, rank), randn((2, 4), "float64", device)
    with pytest.raises(RuntimeError, match=r"(?s)a list or a kept view.*members\(\)"):
        population.call(model, x, shared=True)
    model.read = lambda model, x: x.to(model.listed[0]) @ model.weight  # which reads no alias
    expected = one_by_one(population, lambda _: model(x), population.local)
    outputs = population.call(model, x, shared=True)
    torch.testing.assert_close(outputs, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read", [F.linear, lambda x, w: x * w.tolist()[0][0], lambda x, w: x * (w.data_ptr() % 2)]
)
def test_call_refuses_any_kind_of_read_through_an_alias(device, kept, mode, read):
    model = Reading(lambda model, x: read(x @ model.weight, model.listed[0]), device)
    if kept:
        model.listed = [model.weight.detach()]
    population, x = population_of(model), randn((4, 4), "float64", device)
    with pytest.raises(RuntimeError, match="a list or a kept view"), mode():
        population.call(model, x)


@pytest.mark.parametrize("rank", [None, 1])
def test_call_refuses_to_export_a_weight(device, rank):
    export = torch.utils.dlpack.to_dlpack
    model = Reading(lambda model, x: x @ torch.from_dlpack(export(model.weight.detach())), device)
    with pytest.raises((RuntimeError, BufferError)):
        population_of(model, rank).call(model, randn((4, 4), "float64", device))


@pytest.mark.parametrize("name", ["cache", "masks", "recurrent", "sampling"])
def test_what_vmap_cannot_run_points_to_members(device, name):
    inputs, keywords = torch.randint(2, 50, (4, 1, 3), device=device), {}
    if name == "recurrent":
        model, inputs = nn.LSTM(3, 2), inputs.float()
    elif name == "sampling":
        model = Reading(lambda model, x: model.weight.softmax(1).multinomial(1), device)
    else:
        model = language_model("gpt2")
        keywords = {"attention_mask": inputs > 9, "use_cache": False} if name == "masks" else {}
    with pytest.raises((RuntimeError, ValueError), match=r"use population\.members\(\)"):
        population_of(model.to(device)).call(model.eval(), inputs, keywords)
