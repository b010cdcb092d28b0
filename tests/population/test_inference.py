"""memory="inference" gives the outputs of memory="copy", and writes and copies nothing."""

import contextlib
import copy
import ctypes
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zogx
from tests.helpers import assert_bits, randn, snapshot
from tests.population.common import language_model, population_of
from zogx.directions import Directions
from zogx.population import inference
from zogx.population.inference import MemberWeights


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(inference, "TILE_ELEMENTS", {"cpu": 100, "cuda": 100})
    monkeypatch.setattr(inference, "_ROW_COST", 10)


def both(params, run, mode=torch.no_grad, **keywords):
    """The outputs of member 3 under either memory."""
    params, outputs = list(params), []
    for memory in ("copy", "inference"):
        settings = {"sigma": 0.05, "num_samples": 2, "seed": 1, "memory": memory, **keywords}
        before, versions = snapshot(params), [p._version for p in params]
        with zogx.optim.SGD(params, 0.1, **settings).ask().member(3), mode():
            outputs.append(run())
    assert versions == [p._version for p in params]
    assert_bits(params, before)
    return outputs


def assert_alike(params, run, **keywords):
    copied, inferred = both(params, run, **keywords)
    torch.testing.assert_close(inferred, copied)
    with pytest.raises(AssertionError), torch.no_grad():
        torch.testing.assert_close(run(), copied)  # so that unperturbed weights would not pass


def without_torch_function(w, x):
    with torch._C.DisableTorchFunction():  # as a C++ extension would
        return x @ w.t()


def on_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


READS = {
    "linear": lambda w, b, x: F.linear(x[None].expand(2, -1, -1), w, b),
    "linear of a vector": lambda w, b, x: F.linear(x[0], w),
    "addmm": lambda w, b, x: torch.addmm(x[0], x[:, :23], w),
    "scaled addmm": lambda w, b, x: torch.addmm(x[0], x[:, :23], w, beta=2, alpha=3),
    "on the left": lambda w, b, x: torch.addmm(b[:, None], w, x.t()),
    "transposed on the left": lambda w, b, x: w.t() @ x[:, :23].t(),
    "times itself": lambda w, b, x: w @ w.t(),
    "times a vector": lambda w, b, x: w @ x[0],
    "some rows": lambda w, b, x: x @ w[5:20].t(),
    "some columns": lambda w, b, x: x[:, :9] @ w[:, 2:11].t(),
    "embedding": lambda w, b, x: F.embedding((x[:, :3].abs() * 3).int(), w[2:]),
    "einsum": lambda w, b, x: torch.einsum("ij,kj,i->k", w, x, b),
    "list": lambda w, b, x: torch.cat([w[0], b, x[0]]),
    "requires_grad_": lambda w, b, x: F.linear(x, w.requires_grad_(w.requires_grad), b),
    "keyword": lambda w, b, x: torch.add(x[0], other=w[3]),
    "out": lambda w, b, x: torch.mul(w.data, 2, out=x.new_empty(0)),
    "copy": lambda w, b, x: torch.empty_like(w).copy_(w.data),
    "reshape": lambda w, b, x: w.t().reshape(-1) + w.t().contiguous().view(-1),
    "cast": lambda w, b, x: w.float(),
    "bits": lambda w, b, x: w.view(torch.int32).clone(),
    "item": lambda w, b, x: b[4].item(),
    "tolist": lambda w, b, x: b.tolist(),
    "numpy": lambda w, b, x: np.asarray(w.detach().cpu()) + w.detach().cpu().numpy(),
    "tensor of scalars": lambda w, b, x: torch.tensor([b.data[0], w.data[1, 1]]),
    "deepcopy": lambda w, b, x: copy.deepcopy(b).data + copy.deepcopy(b.detach()),
    "zogx": lambda w, b, x: zogx.perturb(w, 1, 0.5),
    "conjugate": lambda w, b, x: torch.view_as_complex(w.view(23, 15, 2)).conj() * 2,
    "negated": lambda w, b, x: torch.view_as_complex(w.view(23, 15, 2)).conj().imag * 2,
    "old constructor": lambda w, b, x: torch.Tensor(list(b.detach())),
    "format": lambda w, b, x: float(f"{b[2]:.9f}"),
    "pickle": lambda w, b, x: pickle.loads(pickle.dumps([w, b.detach()])),
    "in place": lambda w, b, x: x.clone().add_(w[0]),
    "past python": lambda w, b, x: without_torch_function(w, x),
    "another thread": lambda w, b, x: on_a_thread(lambda: x @ w.t()) + b,
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(("rank", "kept"), [(None, False), (2, False), (None, True)])
def test_every_way_to_read_a_weight(device, read, mode, rank, kept):
    w, b = (nn.Parameter(randn(shape, "float64", device)) for shape in ((23, 30), (23,)))
    x = randn((4, 30), "float64", device)
    aliases = (w.detach(), b.detach()) if kept else (w, b)
    assert_alike([w, b], lambda: READS[read](w, b, x), mode=mode, low_rank=rank)
    if kept and read not in ("another thread", "pickle"):
        assert_alike([w, b], lambda: READS[read](*aliases, x), mode=mode)


def test_parameters_in_one_buffer_and_in_odd_layouts(device):
    memory = torch.frombuffer(bytearray(7203), dtype=torch.float64, offset=3)  # as a mapped file
    memory = memory.copy_(randn(900, "float64")).to(device)
    views = memory[:400].view(20, 20).t(), memory[401:600:2], memory[402:600:2], memory[700:]
    params = [nn.Parameter(view) for view in views]
    params[2].requires_grad_(False)
    assert_alike(
        params, lambda: [memory * 1, memory[650:800] * 1, params[0] @ params[0], params[2] * 1]
    )


def layers():
    yield nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last), (2, 3, 6, 6)
    yield nn.Sequential(nn.ConvTranspose1d(3, 4, 2), nn.BatchNorm1d(4), nn.PReLU()), (2, 3, 6)
    yield nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (2, 5, 16)
    yield nn.LSTM(7, 9, 2), (3, 2, 7)
    yield nn.utils.parametrizations.weight_norm(nn.Linear(20, 20)), (2, 20)


@pytest.mark.filterwarnings("ignore:RNN module weights are not part of")
@pytest.mark.parametrize("number", range(5))
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_torchs_layers(device, number, mode):
    layer, shape = list(layers())[number]
    layer, x = layer.to(device, torch.float64).eval(), randn(shape, "float64", device)
    assert_alike(layer.parameters(), lambda: layer(x), mode=mode)


def test_multihead_attention_also_with_gradients(device):
    layer = nn.MultiheadAttention(16, 2, batch_first=True).to(device, torch.float64).eval()
    x, y = (randn((2, 5, 16), "float64", device).requires_grad_() for _ in range(2))
    assert_alike(layer.parameters(), lambda: (layer(x, x, x), layer(x, y, y)))
    torch.testing.assert_close(
        *both(
            layer.parameters(),
            lambda: torch.autograd.grad(layer(x, y, y)[0].sum(), x),
            torch.enable_grad,
        )
    )


@pytest.fixture
def _full_precision_sums():
    """By default cuBLAS may round partial sums to bf16, which is more than one rounding."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_bf16_reduced_precision_reduction
    matmul.allow_bf16_reduced_precision_reduction = False
    yield
    matmul.allow_bf16_reduced_precision_reduction = before


@pytest.mark.usefixtures("_full_precision_sums")
@pytest.mark.parametrize("autocast", [False, True])
def test_half_types_round_no_more_than_one_matmul_does(device, autocast):
    mode = (lambda: torch.autocast(device.type, torch.bfloat16)) if autocast else torch.no_grad
    w, x = nn.Parameter(randn((400, 20), "bfloat16", device)), randn((3, 400), "bfloat16", device)
    copied, inferred = both([w], lambda: x @ w, mode)
    torch.testing.assert_close(inferred, copied, rtol=2**-7, atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("memory", ["copy", "inference"])
def test_compiled_and_scripted_models_see_the_member(device, memory):
    layer, x = nn.Linear(20, 20).to(device), randn((2, 20), device=device)
    population = zogx.optim.SGD(layer.parameters(), 0.1, sigma=0.1, memory=memory).ask()
    expected = population.call(layer, x, shared=True)[1]
    scripted = [torch.jit.script(layer)] if hasattr(torch.jit, "script") else []
    for model in (torch.compile(layer, backend="aot_eager"), *scripted):
        with torch.no_grad():
            model(x)
            with population.member(1):
                output = model(x)
        torch.testing.assert_close(output, expected)


@pytest.mark.parametrize("name", ["gpt2", "llama", "lora"])
@pytest.mark.parametrize("rank", [None, 1])
def test_language_models_and_generation_with_a_cache(device, name, rank, monkeypatch):
    model, sizes = language_model(name).to(device).eval(), []
    tokens, write = torch.randint(2, 50, (2, 6), device=device), MemberWeights.write

    def recording(self, weight, out, *rest):
        sizes.extend(tensor.numel() for tensor in out)
        write(self, weight, out, *rest)

    monkeypatch.setattr(MemberWeights, "write", recording)

    def run():
        output = model(tokens, labels=tokens)
        options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "use_cache": True}
        return (
            output.loss,
            output.logits,
            model.generate(tokens, attention_mask=torch.ones_like(tokens), **options),
        )

    assert_alike(model.parameters(), run, low_rank=rank)
    assert 0 < max(sizes) <= 100  # no more than a tile at a time


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_language_models_through_a_low_rank_call(device, name):
    model, tokens = language_model(name).to(device).eval(), torch.randint(50, (2, 6), device=device)
    population = zogx.optim.SGD(model.parameters(), 0.1, sigma=0.05, low_rank=2).ask()
    logits = population.call(model, tokens, {"use_cache": False}, shared=True).logits
    with population.member(1), torch.no_grad():
        torch.testing.assert_close(logits[1], model(tokens).logits)


def test_writes_are_refused(device):
    w = nn.Parameter(randn((3, 3), device=device))
    before, indices = w.detach().clone(), torch.tensor([0], device=device)
    population = zogx.optim.SGD([w], 0.1, sigma=0.1, memory="inference").ask()
    for write in (
        lambda: w.data[0].zero_(),
        lambda: torch.neg(before, out=w.data),
        lambda: torch.no_grad()(w.add_)(1),
        lambda: torch._foreach_mul_([w.data], 2),
        lambda: F.embedding(indices, w, max_norm=0.1),
        lambda: zogx.accumulate(w, 1, [1.0]),
        lambda: setattr(w, "data", torch.renorm(w.data, 2, 0, 100.0)),
        lambda: nn.ParameterList([w]).double(),
    ):
        with pytest.raises(RuntimeError, match="would write to a parameter"), population.member(0):
            write()
    with population.member(0):
        nn.ParameterList([w]).to(device)[0].sum()  # which changes nothing
    assert_bits(w, before)


def test_a_member_that_reads_nothing_is_an_error(device):
    w = nn.Parameter(randn(3, device=device))
    population = zogx.optim.SGD([w], 0.1, sigma=0.1, method="forward", memory="inference").ask()
    for member, outcome in enumerate(
        [contextlib.nullcontext(), pytest.raises(RuntimeError, match="no torch operator")]
    ):
        with outcome, population.member(member):
            torch.zeros_like(w.t())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_function_sees_the_member(device):
    w, x = nn.Parameter(randn((20, 20), device=device)), randn((2, 20), device=device)
    product = torch.jit.CompilationUnit("def f(x, w):\n    return x @ w.t()\n").f
    assert_alike([w], lambda: product(x, w))


def test_a_view_made_in_one_member_serves_later_ones_and_then_the_own_weights(device):
    w, x, views = nn.Parameter(randn((20, 20), device=device)), randn((2, 20), device=device), []
    optimizer = zogx.optim.SGD([w], 0.1, sigma=0.1, memory="inference")

    def closure():
        views.append(w.t())
        assert torch.equal(x @ views[0], x @ views[-1])
        return (x @ views[0]).sum()

    for _ in range(2):
        optimizer.step(closure)
    assert_bits(views[0].detach() * 1, w.t())


def test_a_parameter_is_itself_inside_and_after_a_member(device):
    layer, x = nn.Linear(3, 2).to(device), randn((4, 3), device=device)
    weight, grad = layer.weight, torch.ones(2, 3, device=device)
    weight.note, weight.grad = "kept", grad
    with population_of(layer, memory="inference").member(0):
        assert isinstance(weight, nn.Parameter) and weight.note == "kept"
        assert weight.is_leaf and weight.requires_grad and weight.grad is grad
        loss = layer(x).sum()
    loss.backward()
    assert type(weight) is nn.Parameter and vars(weight) == {"note": "kept"}
    torch.testing.assert_close(weight.grad, 1 + x.sum(0).expand(2, 3))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("first", [0, 1])
def test_all_members_take_one_path_through_an_encoder(device, first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).to(device).eval(), randn((2, 5, 8), device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [2]], device=device)
    params = model.layers[first:].parameters()
    population = population_of(params, sigma=1e-5, method="forward", memory="inference")
    outputs = []
    for i in (0, 1):
        with population.member(i), torch.no_grad():
            outputs.append(model(x, src_key_padding_mask=padding))
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-2)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_frozen_parameter_in_a_trained_ones_memory_sees_the_member(device):
    w = nn.Parameter(randn((3, 3), device=device))
    tied = nn.Parameter(w.data[1:], requires_grad=False)
    assert_alike([w, tied], lambda: tied @ w)


def test_an_operator_that_gets_a_weight_and_its_storage_as_cudnns_do(device):
    w = nn.Parameter(randn(6, device=device))

    def run():
        return w * torch.empty(0, device=device).set_(w.untyped_storage())

    assert_alike([w], run, mode=torch.enable_grad)


def tangent(function, x):
    with torch.autograd.forward_ad.dual_level():
        output = function(torch.autograd.forward_ad.make_dual(x, x))
        return torch.autograd.forward_ad.unpack_dual(output).tangent


TRANSFORMED = {
    "vmap": lambda w, x: torch.vmap(lambda row: F.linear(row, w))(x),
    "vmap of a bias": lambda w, x: torch.vmap(lambda row: F.linear(x, w, row[:23]))(x),
    "vmap of a lookup": lambda w, x: torch.vmap(lambda row: F.embedding(row, w))((x > 0).long()),
    "jacfwd": lambda w, x: torch.func.jacfwd(lambda row: F.linear(row, w))(x[0]),
    "dual": lambda w, x: tangent(lambda x: F.linear(x, w), x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TRANSFORMED)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_large_weight_under_transforms(device, name, mode):
    w, x = nn.Parameter(randn((23, 30), "float64", device)), randn((4, 30), "float64", device)
    assert_alike([w], lambda: TRANSFORMED[name](w, x), mode=mode)


@pytest.mark.parametrize("order", ["forward", "backward", "strided", "repeated"])
def test_small_weights_may_be_read_in_any_order(order, monkeypatch):
    monkeypatch.setattr(inference, "BUNDLE_ELEMENTS", 12)
    params, drawn = [nn.Parameter(torch.randn(3)) for _ in range(20)], []
    reads = {
        "forward": list(range(20)) * 3,
        "backward": list(range(20))[::-1] * 3,
        "strided": [i * 7 % 20 for i in range(60)],
        "repeated": [0, 1, 0] * 20,
    }[order]
    assert_alike(params, lambda: [params[i] * params[i - 1] for i in reads])
    write = Directions.write_one
    monkeypatch.setattr(
        Directions, "write_one", lambda d, out, *rest: drawn.extend(out) or write(d, out, *rest)
    )
    with population_of(params, memory="inference").member(0), torch.no_grad():
        [params[i] * 2 for i in reads]
    assert len(drawn) <= len(reads) + len(params)  # each is drawn in vain once at most


def through_a_pointer(w):
    out, address = torch.empty(w.shape), w.data_ptr()
    torch.zeros(w.shape)  # which would take the memory of a value that had been freed
    ctypes.memmove(out.data_ptr(), address, out.nbytes)
    assert w.data_ptr() == address
    return out


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_kernel_that_reads_through_a_pointer_sees_the_member(kept, mode):
    w = nn.Parameter(torch.randn(3, 4))
    read = w.detach() if kept else w
    assert_alike([w], lambda: [through_a_pointer(read), through_a_pointer(read[1])], mode=mode)


@pytest.mark.parametrize("cause", [None, "kept view"])
def test_one_warning_names_what_slows_the_members(device, cause):
    layer, x = nn.Linear(3, 2).to(device), randn((4, 3), device=device)
    kept = layer.weight.detach() if cause == "kept view" else None  # noqa: F841
    optimizer = zogx.optim.SGD(layer.parameters(), 0.1, sigma=0.1, memory="inference")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            optimizer.step(lambda: layer(x).sum())
    found = [str(w.message) for w in caught if w.category is RuntimeWarning]
    assert [cause in message for message in found] == [True] * bool(cause)
