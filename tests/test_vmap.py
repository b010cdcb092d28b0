"""Dropout and attention under `call` and `chunk_size`, which both run under torch.vmap."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import zogx

# The CPU's fused attention has no rule for vmap, which then loops over the members.
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.fixture
def unfused(device):
    """The device, on a GPU without the fused attention that the manual says to turn off."""
    with sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else contextlib.nullcontext():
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


def assert_call_equals_member(model, *args, tolerance=1e-3, **settings):
    population = zogx.optim.SGD(model.parameters(), 0.1, sigma=0.1, num_samples=3, **settings).ask()
    expected = []
    for i in population.local:
        with torch.no_grad(), population.member(i):
            expected.append(model(*args).clone())
    found = population.call(model, args, shared=True, chunk_size=4)
    torch.testing.assert_close(found, torch.stack(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", DROPOUT)
def test_on_the_cpu_call_has_each_members_dropout_mask(case):
    assert_call_equals_member(Model(DROPOUT[case]))


@pytest.mark.parametrize("case", ATTENTION)
def test_call_has_each_members_attention(unfused, case):
    assert_call_equals_member(Model(ATTENTION[case]).to(unfused))


@pytest.mark.parametrize("case", ["shared mask", "padding"])
def test_call_equals_member_in_bfloat16(unfused, case):
    assert_call_equals_member(Model(ATTENTION[case]).to(unfused, torch.bfloat16), tolerance=0.05)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_with_dropout(need_weights):
    class Attend(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x, attn_mask=~visible(x), need_weights=need_weights)[0]

    assert_call_equals_member(Attend(16, 2, 0.3, batch_first=True), torch.randn(3, 8, 16))


@pytest.mark.parametrize("low_rank", [None, 1])
@pytest.mark.parametrize("training", [False, True])
def test_a_transformer_layer(training, low_rank):
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, 0.3).train(training), torch.randn(8, 3, 16)
    assert_call_equals_member(layer, x, ~visible(x), low_rank=low_rank)


def chunked_gradient(model, chunk_size):
    @zogx.zero_order(method="forward", num_samples=5, chunk_size=chunk_size)
    def objective(own):
        return model.function(own, model.shared).square().mean()

    torch.manual_seed(1)
    return torch.autograd.grad(objective(model.own), model.own)


@pytest.mark.parametrize("case", DROPOUT | ATTENTION)
def test_on_the_cpu_a_chunked_gradient_is_the_unchunked_one(case):
    model = Model((DROPOUT | ATTENTION)[case])
    expected = chunked_gradient(model, None)
    torch.testing.assert_close(chunked_gradient(model, 4), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("case", ["functional", "shared input", "attention", "masked attention"])
def test_all_chunks_share_one_mask(unfused, case):
    model = Model(DROPOUT[case]).to(unfused)
    expected = chunked_gradient(model, 6)
    torch.testing.assert_close(chunked_gradient(model, 4), expected, rtol=1e-3, atol=1e-3)
