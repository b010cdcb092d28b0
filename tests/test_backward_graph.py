import copy
import itertools

import pytest
import torch
import torch.nn.functional as F

import zogx
from tests.helpers import assert_bits, python, randn, snapshot


def batch_norm(x, weight, bias, mean, variance):
    return F.batch_norm(x, mean, variance, weight, bias, training=True)


def in_place(a, b):
    a.mul_(2)[0] = b[1]
    return a.sin()


# A shape stands for a random tensor, and a list for an integer one.
FUNCTIONS = {
    "add": (torch.add, [(3, 2), (2,)]),
    "mul": (torch.mul, [(3,), (3,)]),
    "identity": (lambda a: a, [(3,)]),
    "exp": (torch.exp, [(3,)]),
    "matmul": (torch.matmul, [(2, 3, 4), (4, 5)]),
    "fan-out": (lambda a, b: a * b + a.sin() * a, [(3,), (3,)]),
    "integer input": (lambda a, i: a[i] * i[:, None], [(4, 2), [3, 0, 3]]),
    "two outputs": (lambda a, b: (a.tanh(), a * b), [(3,), (3,)]),
    "integer output": (lambda a: a.max(0), [(3, 4)]),
    "one output twice": (lambda a: [a.exp()] * 2, [(3,)]),
    "batch norm": (batch_norm, [(5, 3), (3,), (3,), (3,), (3,)]),
    "in place": (in_place, [(3,), (3,)]),
    "created tensors": (lambda a: a.clamp(0, 1) * torch.arange(3, device=a.device), [(3,)]),
    "flat": (torch.sign, [(3,)]),
    "attention": (lambda q, k: F.scaled_dot_product_attention(q, k, k), [(1, 2, 3, 8)] * 2),
}


def as_list(outputs):
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


def flags(count):
    return itertools.product([False, True], repeat=count)


def scrambled(tensor):
    return (
        torch.empty(tensor.shape[::-1]).to(tensor).permute(*range(tensor.ndim)[::-1]).copy_(tensor)
    )


def check(fn, inputs, examples, requires_grad, has_grad):
    backward = zogx.make_backward_graph(fn, examples, requires_grad, has_grad)
    leaves = [
        x.clone().requires_grad_(f and x.is_floating_point()) for x, f in zip(inputs, requires_grad)
    ]
    outputs = as_list(fn(*(leaf.clone() for leaf in leaves)))
    gradients = [torch.randn(y.shape).to(y) for y in outputs]
    for y, gradient, flag in zip(outputs, gradients, has_grad):
        if flag and y.requires_grad:
            y.backward(gradient, retain_graph=True)
    assert backward.output_mask == [leaf.grad is not None for leaf in leaves]

    offered = [scrambled(value.detach()) for value in (*inputs, *outputs, *gradients)]
    assert len(backward.input_mask) == len(offered)
    if not any(backward.output_mask):
        assert backward.graph is None and not any(backward.input_mask)
        return
    assert all(node.users for node in backward.graph.graph.nodes if node.op != "output")
    before = snapshot(offered)
    results = backward.graph(*itertools.compress(offered, backward.input_mask))
    torch.testing.assert_close(results, tuple(x.grad for x in leaves if x.grad is not None))
    assert isinstance(results, tuple)
    assert_bits(offered, before)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("meta", [False, True])
def test_every_combination_of_flags_gives_autograds_gradients(device, name, meta):
    fn, kinds = FUNCTIONS[name]
    inputs = [
        torch.tensor(k, device=device) if isinstance(k, list) else randn(k, "float64", device)
        for k in kinds
    ]
    examples = [x.to("meta") for x in inputs] if meta else inputs
    outputs = len(as_list(fn(*snapshot(inputs))))
    free = min(len(inputs), 3)  # batch norm's statistics can have no gradient
    for requires_grad, has_grad in itertools.product(flags(free), flags(outputs)):
        check(fn, inputs, examples, [*requires_grad, *[False] * (len(inputs) - free)], has_grad)


@pytest.mark.parametrize(
    ("fn", "requires_grad", "has_grad", "reads"),
    [
        (torch.add, "11", "1", "00 0 1"),
        (torch.mul, "10", "1", "01 0 1"),
        (torch.mul, "01", "1", "10 0 1"),
        (torch.matmul, "11", "1", "11 0 1"),
        (torch.exp, "1", "1", "0 1 1"),
        (lambda a: a, "1", "1", "0 0 1"),
        (lambda a: a.exp().sum(), "1", "1", "1 0 1"),
        (lambda a, b: (a.exp(), a * b), "11", "10", "00 10 10"),
        (lambda a, b: a * torch.ones_like(b), "11", "1", "00 0 1"),
    ],
)
def test_the_masks_are_minimal(fn, requires_grad, has_grad, reads):
    requires_grad, has_grad, reads = (
        [c == "1" for c in text if c != " "] for text in (requires_grad, has_grad, reads)
    )
    example = torch.empty(2**20, 2**20, device="meta")  # far too large to compute with
    backward = zogx.make_backward_graph(fn, [example] * len(requires_grad), requires_grad, has_grad)
    assert backward.input_mask == reads


@pytest.mark.parametrize("meta", [False, True])
def test_a_module_is_traced_and_left_alone(meta):
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.ReLU())
    twin, before = copy.deepcopy(module), snapshot(module.state_dict().values())
    x, gradient = torch.randn(5, 3, requires_grad=True), torch.randn(5, 4)
    with torch.no_grad():
        backward = zogx.make_backward_graph(module, [x.to("meta") if meta else x], [True], [True])
    y = twin(x)
    results = backward.graph(*itertools.compress([x, y, gradient], backward.input_mask))
    torch.testing.assert_close(results, torch.autograd.grad(y, x, gradient))
    assert_bits(list(module.state_dict().values()), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [torch.nn.BatchNorm1d, torch.nn.InstanceNorm1d])
def test_running_statistics_may_be_read_after_their_update(device, kind, dtype):
    def scaled(norm):
        return lambda x: norm(x).sin() * (norm.running_var + norm.running_mean)[:, None]

    norm = kind(3, momentum=0.5, affine=False, track_running_stats=True, device=device)
    twin, before = copy.deepcopy(norm), snapshot(norm.buffers())
    x = (3 * torch.randn(5, 3, 4) + 1).to(device, dtype).requires_grad_()
    backward = zogx.make_backward_graph(scaled(norm), [x], [True], [True])
    y = scaled(twin)(x)
    gradient = torch.randn_like(y)
    results = backward.graph(*itertools.compress([x, y, gradient], backward.input_mask))
    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    expected = torch.autograd.grad(y, x, gradient)
    torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance)
    assert_bits(list(norm.buffers()), before)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (F.dropout, RuntimeError, "draws random numbers"),
        (lambda a: a + torch.rand(3), RuntimeError, "draws random numbers"),
        (lambda a: a * torch.empty(3).uniform_(1, 2), RuntimeError, "draws random numbers"),
        (lambda a: a[torch.randperm(3)], RuntimeError, "draws random numbers"),
        (lambda a: F.rrelu(a, training=True), RuntimeError, "draws random numbers"),
        (lambda a: a if a.sum() > 0 else -a, RuntimeError, "branches on its data"),
        (lambda a: a * a[0].item(), RuntimeError, "branches on its data"),
        (lambda a: a[a > 0], RuntimeError, "takes a shape from it"),
        (lambda a: 1.0, TypeError, "returned float"),
        (lambda a: (a, a), ValueError, "each of fn's 2 outputs"),
    ],
)
def test_refusals(fn, error, message):
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        zogx.make_backward_graph(fn, [torch.ones(3)], [True], [True])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_held_tensor_may_be_tied_and_written_to():
    first, second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    second.weight, total = first.weight, torch.ones(3)

    def fn(x):
        return second(first(x).tanh()) * total.add_(x.detach())

    x, gradient = torch.randn(3, requires_grad=True), torch.randn(3)
    backward = zogx.make_backward_graph(fn, [x], [True], [True])
    assert backward.input_mask == [True, False, True]
    results = backward.graph(x, gradient)
    assert total.tolist() == [1, 1, 1]
    torch.testing.assert_close(results, torch.autograd.grad(fn(x), x, gradient))


def test_bad_arguments():
    with pytest.raises(TypeError, match="sequence of tensors"):
        zogx.make_backward_graph(torch.mul, [torch.ones(3), 2], [True, False], [True])
    with pytest.raises(ValueError, match="input_requires_grad has 2 flags"):
        zogx.make_backward_graph(torch.exp, [torch.ones(3)], [True, True], [True])


def convolve_and_normalise(x, weight):
    return F.batch_norm(F.conv1d(x, weight), None, None, training=True)


GLOBAL_SETTINGS = {
    "convolution precision": "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "matmul precision": "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "benchmark": "torch.backends.cudnn.benchmark = True",
    "anomaly detection": "torch.autograd.set_detect_anomaly(True)",
    "deterministic": "torch.use_deterministic_algorithms(True)",
    "default dtype": "torch.set_default_dtype(torch.float64)",
    "frozen flags": "torch.backends.disable_global_flags()",
}


def check_under_global_settings():
    def settings():
        cudnn = torch.backends.cudnn
        return cudnn.enabled, cudnn.benchmark, cudnn.conv.fp32_precision, torch.is_anomaly_enabled()

    for name, statement in GLOBAL_SETTINGS.items():
        print(name, flush=True)
        exec(statement)
        inputs, before = [randn((4, 2, 5), "float64"), randn((3, 2, 2), "float64")], settings()
        check(convolve_and_normalise, inputs, inputs, [True, True], [True])
        assert settings() == before


def test_torchs_global_settings_are_accepted_and_left_alone():
    """In a process of its own, since some of them cannot be undone."""
    python("-c", f"import {__name__} as tests; tests.check_under_global_settings()")
