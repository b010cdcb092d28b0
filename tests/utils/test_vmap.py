"""Dropout and attention under `call` and `chunk_size`, where a GPU runs fused kernels."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import zogx
from zogx._utils import vmap

aten = torch.ops.aten


def fused_dropout(x, p, train):
    """Like CUDA's, it draws in memory order, and otherwise than `bernoulli_` does."""
    noise = torch.empty_like(x, dtype=torch.float32)
    noise.as_strided((x.numel(),), (1,)).uniform_()
    mask = noise > p if aten.is_non_overlapping_and_dense(x) else noise < 1 - p
    return x * mask / (1 - p), mask


def dropout(x, p, train):
    return torch.native_dropout(x, p, train)[0] if train and 0 < p < 1 else x


def fused_attention(q, k, v, mask, logsumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    if mask is not None and len(mask) != len(q):
        raise RuntimeError("attn_bias: wrong shape (batch dimension)")
    keep = torch.rand(*q.shape[:3], k.shape[2]) < 1 - dropout_p if dropout_p else None
    out, _ = aten._scaled_dot_product_attention_math(
        q, k, v, mask, dropout_p, is_causal, keep, scale=scale
    )
    out = out.transpose(1, 2).contiguous().transpose(1, 2)
    return out, q.new_empty(*q.shape[:2], 0), torch.tensor(0), torch.tensor(0)


def attention(q, k, v, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(q.dtype)
    if q.ndim != 4 or q.shape[:2] != k.shape[:2]:
        return aten._scaled_dot_product_attention_math(
            q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(
        q, k, v, mask, False, dropout_p, is_causal, scale=scale
    )[0]


@pytest.fixture
def fused(device, monkeypatch):
    """A GPU, or a CPU that takes a GPU's way through torch's operators and their vmap rules."""
    if device.type == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield device
        return
    monkeypatch.setattr(vmap, "_gpu_in_use", lambda: True)
    monkeypatch.setattr(vmap, "_on_gpu", lambda _: True)
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.filterwarnings("ignore", "(?s).*(Overriding a previously|only be used for test)")
        library.impl("native_dropout", fused_dropout, "CPU")
        library.impl("_scaled_dot_product_efficient_attention", fused_attention, "CPU")
        for key in ("AutogradCPU", "FuncTorchDynamicLayerFrontMode"):
            library.impl("dropout", dropout, key)
        for key in ("AutogradCPU", "FuncTorchVmapMode"):
            library.impl("scaled_dot_product_attention", attention, key)
        yield device


class Model(nn.Module):
    """A function of `own`, which differs between members, and `shared`, which does not."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.own = nn.Parameter(torch.randn(2, 2, 8, 16))  # batch, head, token, feature
        self.register_buffer("shared", torch.randn(2, 2, 8, 16))

    def forward(self):
        return self.function(self.own, self.shared)


sdpa = F.scaled_dot_product_attention


def visible(x):
    return torch.ones(8, 8, dtype=torch.bool, device=x.device).tril()


def padding(x):
    return (x[:, :1, :1, :8] > 0) | visible(x)[0]


DROPOUT = {
    "functional": lambda own, shared: F.dropout(own, 0.3),
    "torch.dropout": lambda own, shared: torch.dropout(own, 0.3, True),
    "native": lambda own, shared: torch.native_dropout(own, 0.3, True)[0],
    "shared input": lambda own, shared: own + F.dropout(shared, 0.3),
    "in place": lambda own, shared: F.dropout(own.clone(), 0.3, inplace=True),
    "in place and shared": lambda own, shared: own + F.dropout(shared.clone(), 0.3, inplace=True),
    "channels": lambda own, shared: F.dropout2d(own, 0.3),
    "alpha": lambda own, shared: F.alpha_dropout(own, 0.3, True),
    "twice": lambda own, shared: F.dropout(own, 0.3) + F.dropout(own, 0.6),
    "transposed": lambda own, shared: F.dropout(own.transpose(1, 3), 0.3),
    "sliced": lambda own, shared: F.dropout(own[..., :8], 0.3),
    "odd size": lambda own, shared: F.dropout(own[0, 0, :3, :5] * 2, 0.3),
    "linear": lambda own, shared: F.dropout(F.linear(shared, own[0, 0]), 0.3),
    "matrix product": lambda own, shared: F.dropout(shared[0, 0] @ own[0, 0].t(), 0.3),
    "embedding": lambda own, shared: F.dropout(F.embedding(shared.argmax(2), own[0, 0]), 0.3),
    "convolved": lambda own, shared: F.dropout(F.conv2d(shared, own[:, :, :3, :3]), 0.3),
    "attention": lambda own, shared: sdpa(own, own, own, dropout_p=0.3),
    "masked attention": lambda own, shared: sdpa(own, shared, own, visible(own), 0.3),
    "shared attention": lambda own, shared: own + sdpa(shared, shared, shared, dropout_p=0.3),
    "unfused attention": lambda own, shared: sdpa(own[0], own[0], own[1], dropout_p=0.3),
    "after attention": lambda own, shared: F.dropout(sdpa(own, own, own, dropout_p=0.3), 0.3),
}
ATTENTION = {
    "no mask": lambda own, shared: sdpa(own, own, own, scale=0.1),
    "causal": lambda own, shared: sdpa(own, shared, shared, is_causal=True),
    "shared mask": lambda own, shared: sdpa(own, own, own, visible(own)),
    "padding": lambda own, shared: sdpa(own, own, own, padding(shared)),
    "own mask": lambda own, shared: sdpa(shared, shared, shared, own[0, 0, :, :8]),
    "odd length": lambda own, shared: sdpa(own, own[:, :, :5], own[:, :, :5], shared[..., :5]),
    "shared query": lambda own, shared: sdpa(shared[:1], own[:1], own[:1], visible(own)),
    "broadcast": lambda own, shared: sdpa(own[0], shared, shared, visible(own)),
    "grouped": lambda own, shared: sdpa(own, own[:, :1], own[:, :1], enable_gqa=True),
    "matrices": lambda own, shared: sdpa(own[0, 0], own[0, 1], shared[0, 0], visible(own)),
}
CASES = DROPOUT | ATTENTION


def assert_call_equals_member(model, *args, tolerance=1e-3, **settings):
    population = zogx.optim.SGD(model.parameters(), 0.1, sigma=0.1, num_samples=3, **settings).ask()
    expected = []
    for i in population.local:
        with torch.no_grad(), population.member(i):
            expected.append(model(*args).clone())
    found = population.call(model, args, shared=True, chunk_size=4)
    torch.testing.assert_close(found, torch.stack(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_call_equals_member(fused, case):
    assert_call_equals_member(Model(CASES[case]).to(fused))


@pytest.mark.parametrize("case", ["functional", "attention", "masked attention", "padding"])
def test_call_equals_member_in_bfloat16(fused, case):
    assert_call_equals_member(Model(CASES[case]).to(fused, torch.bfloat16), tolerance=0.05)


@pytest.mark.parametrize("case", ["attention", "shared mask"])
def test_call_equals_member_under_autocast(fused, case):
    with torch.autocast(fused.type, torch.bfloat16):
        assert_call_equals_member(Model(CASES[case]).to(fused), tolerance=0.05)


def test_a_model_may_insist_on_a_fused_kernel(cuda):
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert_call_equals_member(Model(ATTENTION["padding"]).to(cuda))


def test_more_sequences_than_one_launch_takes(fused):
    def many(own, shared):
        x = own[:1, :1, :2, :8].repeat(20_000, 1, 1, 1)
        return sdpa(x, x, x)[::999]

    assert_call_equals_member(Model(many).to(fused))


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_with_dropout(fused, need_weights):
    class Attend(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x, attn_mask=~visible(x), need_weights=need_weights)[0]

    model = Attend(16, 2, 0.3, batch_first=True).to(fused)
    assert_call_equals_member(model, torch.randn(3, 8, 16, device=fused))


@pytest.mark.parametrize("low_rank", [None, 1])
@pytest.mark.parametrize("training", [False, True])
def test_a_transformer_layer(fused, training, low_rank):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.3).to(fused).train(training)
    x = torch.randn(8, 3, 16, device=fused)
    assert_call_equals_member(layer, x, ~visible(x), low_rank=low_rank)


@pytest.mark.parametrize("case", CASES)
def test_a_chunked_gradient_is_the_unchunked_one(fused, case):
    model = Model(CASES[case]).to(fused)

    def gradient(chunk_size):
        @zogx.zero_order(method="forward", num_samples=5, chunk_size=chunk_size)
        def objective(own):
            return model.function(own, model.shared).square().mean()

        torch.manual_seed(1)
        return torch.autograd.grad(objective(model.own), model.own)

    torch.testing.assert_close(gradient(4), gradient(None), rtol=1e-3, atol=1e-3)


def test_another_vmap_keeps_its_own_randomness(fused):
    assert_call_equals_member(Model(DROPOUT["functional"]).to(fused))
    rows = torch.vmap(F.dropout, randomness="different")(torch.ones(2, 100, device=fused))
    assert not torch.equal(*rows)
