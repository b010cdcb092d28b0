"""Each of torch's operators that has a rule gives in JAX what it gives in torch."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytestmark = pytest.mark.slow
aten = torch.ops.aten


def unary(x, y, i):
    names = "abs asinh atan ceil cos cosh erf erfc exp exp2 expm1 floor neg reciprocal relu round"
    names += " sigmoid sign signbit sin sinh tan tanh trunc isnan isinf"
    positive = "log log10 log1p log2 rsqrt sqrt"
    return [
        *(getattr(torch, name)(x) for name in names.split()),
        *(getattr(torch, name)(x.abs()) for name in positive.split()),
        *(function(x.tanh() * 0.9) for function in (torch.acos, torch.asin, torch.atanh)),
        *((x.abs() + 1.1).acosh(), i.exp(), i.sign(), x.round(decimals=1)),
    ]


def binary(x, y, i):
    names = "add sub mul div atan2 fmod remainder hypot maximum minimum max min eq ne lt le gt ge"
    j = i - 2
    return [
        *(getattr(torch, name)(x, y) for name in names.split()),
        *(x.add(y, alpha=2), x.sub(y, alpha=0.5), 1 - x, 2 / x, x * i, i / 2, x > i, i >= 1.5),
        *(j // 2, j % 3, j.fmod(2), j.div(2, rounding_mode="trunc"), x > 0.1, (x > 0) == (i > 1)),
        *(x.div(y, rounding_mode=mode) for mode in ("floor", "trunc")),
        *(x**2, x**-1, x.abs() ** 0.3, x.abs() ** y, 2**x, i**2, x.double() + y),
        *(i & 1, i | j, i ^ j, ~i, ~(x > 0), (x > 0) + (y > 0), torch.logical_not(i)),
        *(f(i, x > 0) for f in (torch.logical_and, torch.logical_or, torch.logical_xor)),
        *(x.clamp(-0.5, 0.5), x.clamp(max=0), x.clamp(y, y + 1), x.where(y > 0, 2), i.clamp(1)),
    ]


def not_finite(x, y, i):
    x = x.masked_fill(i == 0, math.nan).masked_fill(i == 1, math.inf)
    return [
        *(x - x, x * 0, x.nan_to_num(0, 0, 0), x.nan_to_num(), x.relu(), x.clamp(-1, 1), x.sign()),
        *(x.isfinite(), x.argmax(1), x.argmin(1), x.amax(1), x.maximum(y), x.softmax(1)),
    ]


def activations(x, y, i):
    names = "elu celu selu gelu silu mish softplus softsign leaky_relu relu6 hardtanh hardswish"
    names += " hardsigmoid logsigmoid tanhshrink softshrink glu normalize"
    return [
        *(getattr(F, name)(x) for name in names.split()),
        *(F.gelu(x, approximate="tanh"), F.prelu(x, y[0]), x.softmax(1), x.log_softmax(0)),
        *(F.relu(x + y, inplace=True), F.dropout(x, training=False), F.one_hot(i, 4)),
    ]


def norms(x, y, i):
    return [
        F.layer_norm(x, (6,), y[0], y[1]),
        F.rms_norm(x, (6,), y[0]),
        F.group_norm(x, 2, y[0], y[1]),
        F.batch_norm(x, y[0], y[1].abs(), y[2], y[3]),
        F.instance_norm(x[None]),
        x.norm(dim=1),
        x.norm(1),
    ]


def reductions(x, y, i):
    return [
        *(x.sum(), x.sum(1, keepdim=True), (x > 0).sum(0), x.mean((0, 1)), x.mean(-1), x.prod(1)),
        *(x.amax(0), x.amin(1), x.max(), x.min(), *x.max(1), *x.min(0, keepdim=True), x.argmax()),
        *(i.argmax(1), i.argmin(-1, keepdim=True), x.var(1), x.std(0, correction=0), x.var()),
        *((x > 1).any(1), (x > -1).all(1), i.any(), x.cumsum(1), i.cumsum(0), x.logsumexp(1)),
        *(*x.sort(1), *i.sort(dim=1, descending=True, stable=True), *x.topk(2), x.argsort(0)),
        *x.topk(3, 0, largest=False),
    ]


def shapes(x, y, i):
    return [
        *(x.T, x.T.reshape(-1), x.view(2, 2, 6).permute(2, 0, 1), x[:, None], x[:1].squeeze()),
        *(x[1], x[:, -1], x[1:, ::2], x[:, -3:9], x[:1].expand(3, 6), x.flip(1), x.repeat(2, 1, 2)),
        *(*x.split(4, 1), *x.split([1, 3]), *x.chunk(2, -1), *x.unbind(), *x.unsafe_chunk(2)),
        *(*x.unsafe_split_with_sizes([1, 3]), x.detach(), x[...], aten.alias(x), x.clone()),
        *(torch.cat([x, i], 1), torch.stack([x, y], -1), x.roll(1, 1), x.tril(), x.long()),
        *(F.pad(x, (1, -2, 0, 1), value=0.5), F.pad(x, (1, 2), "reflect"), x.bool()),
        *(x.unfold(1, 3, 2), x.diagonal(), x.as_strided((2, 3), (1, 7), 2)),
    ]


def indices(x, y, i):
    written = x.clone()
    written[1], written[:, 2:4] = y[0], 3
    written[y > 1] = 0.5
    written[i[0, :1], 1:] += 1
    order = y.argsort(1)[:, :3]
    return [
        *(x[i], x[:, i[0] - 4], x[i[0], i[1]], x.index_select(1, i[0]), F.embedding(i, x), written),
        *(x.gather(1, i[:2]), x.scatter(1, order, y), x.scatter(1, order, 2.0)),
        x.index_put((i[:, 0],), y, accumulate=True),
    ]


def new_tensors(x, y, i):
    return [
        *(torch.zeros(2), torch.ones(2), torch.full((2,), 3), torch.tensor([1.0, 2.0]) * x[0, 0]),
        *(torch.zeros_like(x), torch.ones_like(i), torch.full_like(x, 0.5), x.clone().fill_(2)),
        *(x.new_zeros(2), x.new_ones(3), x.new_full((1,), 7), torch.empty(4, 6).copy_(y[0])),
        *(torch.empty_like(x).copy_(i), x.new_empty(6).zero_(), torch.arange(1, 7, 2)),
        *(torch.arange(0, 1, 0.25), torch.linspace(0, 1, 5), torch.eye(3)),
    ]


def products(x, y, i):
    wide, heads = x.repeat(1, 4), x.view(1, 2, 2, 6)
    return [
        *(x @ y.T, wide @ wide.T, x @ y[0], x[0] @ y[0], x.view(2, 2, 6) @ y.view(2, 6, 2)),
        *(F.linear(x, y, y[:, 0]), torch.addmm(y[0, :4], x, y.T, beta=0.5, alpha=2)),
        *(torch.einsum("ab,cb->ca", x, y), F.scaled_dot_product_attention(heads, heads, heads)),
    ]


def images(x, y, i):
    image = torch.outer(x.view(-1), y.view(-1))[:14, :18].reshape(1, 4, 7, 9)
    kernel = y.view(2, 2, 2, 3)
    return [
        F.conv2d(image, kernel, x[0, :2], (1, 2), 1, (2, 1), groups=2),
        F.conv1d(x[None], y.view(2, 4, 3), padding="same"),
        *(F.max_pool2d(image, 2), F.max_pool2d(image, (3, 2), 2, 1, (1, 2), ceil_mode=True)),
        *(F.avg_pool2d(image, 2), F.avg_pool2d(image, 3, 2, 1, True), F.max_pool1d(x, 2)),
        F.avg_pool2d(image, (2, 3), 2, 1, True, False),
        *(F.adaptive_avg_pool2d(image, 1), F.adaptive_avg_pool2d(image, (2, 4))),
        F.interpolate(image, scale_factor=2.0),
    ]


@functools.cache
def layers(dtype):
    attention = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval()
    kinds = nn.RNNCell, nn.GRUCell, nn.LSTMCell, nn.GRU, nn.LSTM
    return [layer.to(dtype) for layer in (attention, *(kind(6, 6) for kind in kinds))]


def recurrent(x, y, i):
    attention, rnn, gru_cell, lstm_cell, gru, lstm = layers(x.dtype)
    return [
        *(attention(x[None]), rnn(x, y), gru_cell(x, y), *lstm_cell(x, (y, x))),
        *(gru(x[None], y[None])[0], lstm(x[None])[0]),
    ]


CASES = unary, binary, not_finite, activations, norms, reductions, shapes, indices, new_tensors
CASES += products, images, recurrent


def arguments(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(2, 4, 6, generator=generator, dtype=dtype)
    return x, y, torch.randint(4, (4, 6), generator=generator)


@functools.cache
def translated(case, dtype):
    from zogx.integrations.jax.translation import Translation

    with torch.no_grad():
        case(*arguments(dtype, 0))
        return Translation(case, *arguments(dtype, 0))


def in_jax(translation, *members):
    """As in the loop, the members are mapped over, and only the translation has x64 on."""
    import jax

    from zogx.integrations.jax.arrays import to_jax, to_torch

    def call(held, args):
        with jax.enable_x64(True):
            return jax.vmap(lambda *args: translation(translation.prepare(held, {}), *args))(*args)

    stacks = [torch.stack(values) for values in zip(*members)]
    with jax.enable_x64(True):
        held, args = jax.device_put(to_jax((dict(enumerate(translation.held)), stacks)))
    return to_torch(jax.jit(call)(held, args), torch.device("cpu"))


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, torch.float32) for case in CASES]
    + [(case, torch.float64) for case in (binary, reductions)],
)
def test_operators_give_what_torch_gives(case, dtype):
    members = arguments(dtype, 1), arguments(dtype, 2)
    actual, is_valid = in_jax(translated(case, dtype), *members)
    assert is_valid.all()
    tolerance = 2e-5 if dtype == torch.float32 else 1e-11
    for member, args in enumerate(members):
        with torch.no_grad():
            expected = case(*args)
        assert len(actual) == len(expected)
        for place, (a, b) in enumerate(zip(actual, expected)):
            close = max(tolerance, 2e-5 * (b.dtype == torch.float32))
            torch.testing.assert_close(
                {place: a[member]}, {place: b}, rtol=close, atol=close, equal_nan=True
            )


def test_the_cases_use_every_rule():
    from zogx.integrations.jax.operators import RULES

    used = {op.name for case in CASES for op in translated(case, torch.float32)._operations}
    assert set(RULES) - used <= {"detach"}  # which only some releases of torch keep


def test_an_index_out_of_range_is_reported():
    x, y, i = arguments(torch.float32, 1)
    _, is_valid = in_jax(translated(indices, torch.float32), (x, y, i), (x, y, i + 4))
    assert is_valid.tolist() == [True, False]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.view(torch.int32), "view.dtype, which has no translation"),
        (lambda x: F.conv_transpose1d(x[None], x[..., None]), "convolution.*no translation"),
        (lambda x: F.max_pool2d(x[None], 2, return_indices=True)[1], "max_pool2d.*no translation"),
        (lambda x: x.T.as_strided((2,), (3,)), "as_strided.*no translation"),
        (torch.linalg.pinv, "no translation"),
        (torch.randn_like, "samples"),
        (lambda x: x[x > 0], "size that depends on values"),
    ],
)
def test_what_has_no_rule_is_refused(function, reason):
    from zogx.integrations.jax.translation import Translation, UntranslatableError

    with pytest.raises(UntranslatableError, match=reason):
        Translation(function, torch.ones(4, 4))
