"""members() gives each row what member() gives, or refuses."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from tests.helpers import assert_bits, each_method, randn, snapshot
from tests.population.common import each_rank, language_model, one_by_one, population_of
from zogx.population import batched, stacks

ROWS = 2


def distance(a, b):
    pairs = zip(tree_leaves(a), tree_leaves(b), strict=True)
    return float(torch.cat([(x.double() - y.double()).flatten() for x, y in pairs]).norm())


def assert_as_member(population, run, *inputs, share=1e-4, start=0, stop=None):
    """The error is a small share of what the perturbation itself does to the outputs."""
    members = range(len(population))[start:stop]
    rows = len(inputs[0]) // len(members)

    def own(i):
        return run(*(x[(i - start) * rows :][:rows] for x in inputs))

    expected = one_by_one(population, own, members, torch.cat)
    with population.members(start, stop, rows=rows):
        outputs = run(*inputs)
    with torch.no_grad():
        unperturbed = tree_map(lambda *parts: torch.cat(parts), *map(own, members))
    tree_map(lambda a, b: torch.testing.assert_close(a.shape, b.shape), outputs, expected)
    assert distance(outputs, expected) < share * distance(unperturbed, expected)


@pytest.fixture(params=["fp32", "bf16", "autocast"])
def precision(request, device):
    """The dtype of the model, and the share of the perturbation that rounding may come to."""
    with torch.autocast(device.type, torch.bfloat16, request.param == "autocast"):
        fine = 1e-4 if device.type == "cpu" else 1e-2  # cuDNN uses TF32
        share = fine if request.param == "fp32" else 0.15
        yield torch.bfloat16 if request.param == "bf16" else torch.float32, share


def padded_batch(device, count=4 * ROWS):
    mask = torch.arange(6) >= torch.arange(count)[:, None] % 5  # from the left
    return torch.randint(2, 50, (count, 6)).where(mask, 1).to(device), mask.long().to(device)


@pytest.mark.parametrize("name", ["gpt2", "llama", "roberta", "lora"])
@pytest.mark.parametrize("rank", [None, 1])
def test_language_models_with_padding(device, name, rank, precision):
    model = language_model(name).to(device, precision[0]).eval()
    population, (tokens, mask) = population_of(model, rank), padded_batch(device)

    def run(tokens, mask):
        return model(input_ids=tokens, attention_mask=mask).logits * mask[..., None]

    assert_as_member(population, run, tokens, mask, share=precision[1])
    population.verify(model, (), {"input_ids": tokens, "attention_mask": mask})


@pytest.mark.parametrize("rank", [None, 1])
def test_lora_on_a_quantised_base(rank):
    from torchao import quantization

    model = language_model("lora").eval()
    frozen = lambda m, _: isinstance(m, nn.Linear) and not m.weight.requires_grad  # noqa: E731
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), frozen)
    assert type(model.get_submodule("base_model.model.lm_head").weight) is not nn.Parameter
    run = lambda x, mask: model(input_ids=x, attention_mask=mask).logits[:, -1]  # noqa: E731
    for memory in ("copy", "inference"):
        assert_as_member(population_of(model, rank, memory=memory), run, *padded_batch("cpu"))


@pytest.mark.parametrize("name", ["gpt2", "llama", "lora"])
@pytest.mark.parametrize("rank", [None, 1])
def test_greedy_generation_with_a_cache(device, name, rank):
    model = language_model(name).to(device).eval()
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}

    def run(tokens, mask):
        output = model.generate(
            tokens, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options
        )
        return output.sequences, *output.logits

    assert_as_member(population_of(model, rank), run, *padded_batch(device))


@pytest.mark.parametrize("rank", [None, 1])
def test_sampled_generation_follows_each_members_own_logits(device, rank):
    model = language_model("llama").to(device).eval()
    population, prompts = population_of(model, rank), torch.full((8, 2), 7, device=device)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": True, "output_logits": True}
    outputs = []
    for _ in range(2):
        with population.members(rows=2):
            outputs.append(model.generate(prompts, return_dict_in_generate=True, **options))
    tokens = outputs[0].sequences
    assert torch.equal(tokens, outputs[1].sequences) and len(tokens.unique(dim=0)) == 8
    run = lambda i: model(tokens[2 * i : 2 * i + 2]).logits[:, 1:-1]  # noqa: E731
    expected = one_by_one(population, run, range(4), torch.cat)
    torch.testing.assert_close(torch.stack(outputs[0].logits, 1), expected)


def mlp():
    return nn.Sequential(nn.Linear(5, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 3))


def cnn():
    first = nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(8), nn.PReLU(8)
    second = nn.Conv2d(8, 4, 3, 2, groups=2, bias=False), nn.GroupNorm(2, 4), nn.Flatten()
    return nn.Sequential(*first, *second, nn.Linear(16, 3))


def frozen_matrices(model):
    for param in model.parameters():
        param.requires_grad_(param.ndim == 1)
    return model


LAYERS = {
    "mlp": (mlp, (5,)),
    "cnn": (cnn, (3, 6, 6)),
    "biases of an mlp": (lambda: frozen_matrices(mlp()), (5,)),
    "biases of a cnn": (lambda: frozen_matrices(cnn()), (3, 6, 6)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2, dilation=2), (4, 5)),
    "volume": (lambda: nn.Conv3d(2, 3, 2, padding="valid"), (2, 3, 3, 3)),
    "norms": (lambda: nn.Sequential(nn.RMSNorm([4, 5]), nn.InstanceNorm1d(4, affine=True)), (4, 5)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (3, 8)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("rank", [None, 2])
def test_torchs_layers(device, name, rank, precision):
    make, shape = LAYERS[name]
    model = make().to(device, precision[0]).eval()
    x, population = (
        torch.randn(4 * ROWS, *shape).to(device, precision[0]),
        population_of(model, rank),
    )
    assert_as_member(population, model, x, share=precision[1])
    population.verify(model, x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@pytest.mark.parametrize("rank", [None, 1])
def test_a_recurrent_policy_over_many_steps(device, kind, rank, precision, monkeypatch):
    # Under autocast, torch sends an LSTM to oneDNN even where the processor lacks its bf16 kernel.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model = nn.ModuleList([kind(3, 8), nn.Linear(8, 3)]).to(device, precision[0])

    def rollout(observation):
        state, actions = None, []
        for _ in range(20):
            if kind in (nn.LSTM, nn.GRU):
                (hidden,), state = model[0](observation[None], state)
            else:
                state = model[0](observation, state)
                hidden = state[0] if kind is nn.LSTMCell else state
            actions.append(model[1](hidden).tanh())
            observation = observation / 2 + actions[-1]
        return torch.stack(actions, 1)

    x = torch.randn(4, 3).to(device, precision[0])
    assert_as_member(population_of(model, rank), rollout, x, share=precision[1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2, batch_first=True),
        lambda: nn.GRU(3, 5, 2, bias=False, batch_first=True),
        lambda: nn.RNN(3, 5, nonlinearity="relu", batch_first=True),
        lambda: frozen_matrices(nn.RNN(3, 5, bidirectional=True, batch_first=True)),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@each_rank
def test_recurrent_layers_with_their_options(device, make, rank):
    model, x = make().to(device, torch.float64), randn((4 * ROWS, 5, 3), "float64", device)

    def run(x):
        output, state = model(x)
        return output, tree_map(lambda part: part.transpose(0, 1), state)

    assert_as_member(population_of(model, rank), run, x)
    population_of(model, rank).verify(model, x)


@pytest.mark.parametrize(
    "options",
    [{}, {"bias": False}, {"kdim": 3, "vdim": 3}, {"add_bias_kv": True, "add_zero_attn": True}],
)
@each_rank
def test_attention_with_its_options(device, options, rank):
    model = nn.MultiheadAttention(8, 2, **options).to(device, torch.float64).eval()
    x = randn((4 * ROWS, 4, 8), "float64", device)
    memory = randn((4 * ROWS, 6, options.get("kdim", 8)), "float64", device)

    def run(x, memory, mask):
        memory = memory.transpose(0, 1)
        output, scores = model(x.transpose(0, 1), memory, memory, key_padding_mask=mask == 0)
        return output.transpose(0, 1), scores

    assert_as_member(population_of(model, rank), run, x, memory, padded_batch(device)[1])


USES = {
    "matmul": lambda w, v, x: x @ w.T + x.matmul(w.detach().contiguous().mT),
    "on the left": lambda w, v, x: w @ x.mT,
    "flattened": lambda w, v, x: torch.addmm(v, x.view(-1, 5)[:, :4], w).view(x.shape),
    "vector product": lambda w, v, x: x @ v + F.linear(x, v),
    "scale": lambda w, v, x: (v * x - v) / (2 + v.tanh()),
    "in place": lambda w, v, x: x.clone().mul_(v).add_(v, alpha=2),
    "scalar": lambda w, v, x: x * v[0].exp(),
    "cast": lambda w, v, x: F.linear(x.float(), w.float()) * (1.0 + v.float()[:4]).type_as(x),
    "positions": lambda w, v, x: x + w[:3],
    "one shared row": lambda w, v, x: x[..., :4] + F.linear(x.new_ones(1, 3, 5), w),
    "token": lambda w, v, x: torch.cat([v.view(1, 1, 5).expand(len(x), -1, -1), x], 1),
    "spread": lambda w, v, x: torch.distributions.Normal(x, v.exp()).log_prob(x / 2),
    "repeat": lambda w, v, x: torch.cat([v[None].repeat(len(x), 2, 1), x], 1),
    "expand_as": lambda w, v, x: v.expand_as(x) * x,
    "lookup": lambda w, v, x: F.embedding((x[..., 0] > 0).int(), w.T),
    "contiguous": lambda w, v, x: x * w.t().contiguous().view(-1)[:5],
    "chunks": lambda w, v, x: F.linear(x, w.chunk(2)[1], v[:2]),
}


@pytest.fixture(params=["kept", "drawn at each read"])
def _budget(request, monkeypatch, device):
    if request.param != "kept":
        monkeypatch.setitem(batched.KEPT_BYTES, device.type, 0)
        monkeypatch.setitem(stacks.CHUNK_BYTES, device.type, 500)


@pytest.mark.usefixtures("_budget")
@pytest.mark.parametrize("use", USES)
@each_rank
def test_every_way_to_use_a_weight(device, use, rank):
    w, v = (nn.Parameter(randn(shape, "float64", device)) for shape in ((4, 5), (5,)))
    x = randn((4 * ROWS, 3, 5), "float64", device)
    assert_as_member(population_of([w, v], rank), lambda x: USES[use](w, v, x), x)


@pytest.mark.usefixtures("_budget")
@each_method
@each_rank
@pytest.mark.parametrize(("start", "stop"), [(0, None), (0, 1), (1, 4), (2, 5)])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_any_run_of_members(device, method, rank, start, stop, mode):
    model = cnn().to(device, torch.float64).eval()
    population = population_of(model, rank, method=method, num_samples=5)
    if (method, stop) == ("forward", 1):
        stop = 2  # the baseline alone has no perturbation to compare with
    x = randn((len(population.local[start:stop]), 3, 6, 6), "float64", device)
    with mode():
        assert_as_member(population, model, x, start=start, stop=stop)


@pytest.mark.parametrize("error", [None, KeyError])
def test_nothing_is_written_and_the_generators_come_back(device, error):
    model = mlp().to(device)
    params, x = list(model.parameters()), torch.ones(4, 5, device=device)
    population, before = population_of(model), snapshot(params)
    versions, state, draws = [p._version for p in params], torch.get_rng_state(), []
    for start in (0, 0, 2):
        with contextlib.suppress(KeyError), population.members(start, start + 2, rows=2):
            assert not model(x).requires_grad
            draws.append(torch.cat([torch.rand(4), torch.rand(4)]))
            if error:
                raise error
    assert torch.equal(draws[0], draws[1]) and len(torch.cat(draws[1:]).unique()) == 16
    assert torch.equal(state, torch.get_rng_state()) and torch.is_grad_enabled()
    assert [(type(p), p._version) for p in params] == [(nn.Parameter, v) for v in versions]
    assert_bits(params, before)


REFUSED = {
    "einsum": lambda w, v, x: torch.einsum("bi,oi->bo", x, w),
    "Tensor.sum": lambda w, v, x: x * w.sum(),
    "cat": lambda w, v, x: torch.cat([v, x[0]]),
    "tolist": lambda w, v, x: v.tolist(),
    "data_ptr": lambda w, v, x: w.data_ptr(),
    "add_.*write": lambda w, v, x: w.add_(1),
    "data.*rows": lambda w, v, x: setattr(w, "data", x),
    "embedding": lambda w, v, x: F.embedding(x.long() * 0, w, max_norm=1.0),
    "matmul": lambda w, v, x: w @ w.T,
    r"linear.*\[3, 5\].* 4 rows of 4 members": lambda w, v, x: F.linear(x[:3], w),
    r"linear.*\[5\]": lambda w, v, x: F.linear(x[0], w),
    "mul.*no axis for the rows": lambda w, v, x: w * x,
}


@pytest.mark.parametrize("use", REFUSED)
@pytest.mark.parametrize("rank", [None, 1])
def test_other_uses_are_refused_by_name(device, use, rank):
    params = [nn.Parameter(randn(shape, device=device)) for shape in ((4, 5), (5,))]
    before, message = snapshot(params), use + r".*population\.member\(\)"
    with pytest.raises(RuntimeError, match=message), population_of(params, rank).members():
        REFUSED[use](*params, randn((4, 5), device=device))
    assert_bits(params, before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_reads_that_pass_python_by_are_refused(device):
    layer, x = nn.Linear(5, 2).to(device), randn((4, 5), device=device)
    kept, scripted, population = (
        layer.weight.detach().t(),
        torch.jit.script(layer),
        population_of(layer),
    )
    product = torch.jit.CompilationUnit("def f(x, w):\n    return x @ w.t()\n").f
    for read in (
        lambda: x @ kept,
        kept.tolist,
        lambda: scripted(x),
        lambda: product(x, layer.weight),
    ):
        with pytest.raises(RuntimeError, match=r"population\.member\(\)"), population.members():
            read()
    assert_as_member(population, layer, x)  # the aliases do no harm while nothing reads them


def test_a_compiled_model_runs_eagerly(device):
    inner, x, seen = mlp().to(device), randn((4, 5), device=device), []
    model = torch.compile(inner, backend="aot_eager")
    inner[0].register_forward_hook(lambda *_: seen.append(torch.compiler.is_compiling()))
    population = population_of(model, memory="inference")
    with population.members():
        model(x)
    assert seen and not any(seen)
    assert_as_member(population, model, x)


@pytest.mark.parametrize("affine", ["trained", "frozen", None])
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("shape", [(5,), (4, 5)])
def test_batch_statistics_are_each_members_own(device, affine, tracked, shape):
    norm = nn.BatchNorm1d(4, affine=bool(affine), track_running_stats=tracked)
    norm.requires_grad_(affine == "trained")
    model = nn.Sequential(nn.Linear(5, 4), norm, nn.Linear(4, 2)).to(device, torch.float64)
    population, x = population_of(model), randn((32, *shape), "float64", device)
    with population.members(rows=8):  # which is the first to see the model
        first = model(x)
    assert_as_member(population, model, x)
    with population.members(rows=8):
        assert_bits(model(x), first)
    population.verify(model, x)


@pytest.mark.parametrize("rank", [None, 1])
@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_reads_no_other_members_table(rank, index):
    table = nn.Embedding(4, 2)
    with pytest.raises((IndexError, RuntimeError)), population_of(table, rank).members():
        table(torch.tensor([0, index, 0, 0]))


def test_misuse(device):
    model, x = mlp().to(device), torch.ones(4, 5, device=device)
    population = population_of(model)
    for message, arguments, keywords in [
        ("rows is 0", (), {"rows": 0}),
        ("stop is 5", (0, 5), {}),
        ("needs a member", (2, 2), {}),
    ]:
        with pytest.raises(ValueError, match=message), population.members(*arguments, **keywords):
            pass
    twin = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="not a copy"), population.members():
        twin(x)
    with population.members():
        derived = model[0].bias.exp()
        with pytest.raises(RuntimeError, match="leave it first"):
            population.stack()
    with pytest.raises(RuntimeError, match="valid only there"):
        derived + 1


def test_a_detached_weight_has_flags_of_its_own(device):
    layer, x = nn.Linear(5, 2).to(device), randn((4, 5), device=device)

    def run(x):
        return F.linear(x, layer.weight.detach().requires_grad_(False), layer.bias.requires_grad_())

    assert_as_member(population_of(layer), run, x)
    assert layer.weight.requires_grad


@pytest.mark.parametrize("expand", [lambda v, x: v.expand(len(x), -1), torch.Tensor.expand_as])
def test_a_first_state_may_be_written_to(device, expand):
    first, x = nn.Parameter(randn(5, device=device)), randn((4, 5), device=device)
    population = population_of([first])
    expected = population.stack()[0]
    with population.members():
        expand(first, x).contiguous().zero_()
        assert_bits(expand(first, x), expected)


def test_a_function_of_weights_follows_its_other_arguments_from_step_to_step(device):
    model = nn.Linear(3, 3).to(device)

    def steps(x):
        for factor in (0.5, 0.5, -2.0):
            x = x * (model.bias.exp() * factor) + model.bias * model.bias.exp()
        return x

    assert_as_member(population_of(model, None), steps, torch.randn(4, 3, device=device))
