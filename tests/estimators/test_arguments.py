"""A tensor in argnums that needs a gradient gets one, or else there is an error."""

import copy
import dataclasses
import time
import types

import pytest
import torch
from torch import nn

import zogx
from tests.estimators.common import SETTINGS, Estimated, assert_same_gradients, estimated
from tests.helpers import assert_bits, randn, snapshot


@pytest.fixture
def pair(device):
    return [randn(3, device=device).requires_grad_() for _ in range(2)]


@dataclasses.dataclass
class Plain:
    a: object
    b: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: object
    b: object


class Opaque:
    def __init__(self, a):
        self.inner = {"a": [a]}


class Table(dict):
    pass


def listed(pair):
    return estimated(lambda p: p[0] @ p[1])(pair)


@pytest.mark.parametrize("kind", [Plain, Frozen, types.SimpleNamespace])
def test_a_record_has_the_gradient_of_a_list(pair, kind):
    record = kind(a=pair[0], b=[kind(a="text", b=pair[1])])
    f = estimated(lambda p: p["key"].a @ p["key"].b[0].b)
    assert_same_gradients(lambda: f({"key": record}), lambda: listed(pair), pair)
    assert record.a is pair[0]


def test_a_record_as_a_modules_input(pair):
    module = Estimated(lambda _, p: p.a @ p.b)
    assert_same_gradients(lambda: module(Plain(*pair)), lambda: listed(pair), pair)


def test_a_record_that_holds_itself_is_refused(pair):
    record = Plain(*pair)
    record.itself = record
    with pytest.raises(TypeError, match="pass them in a list"):
        estimated(lambda p: p.a @ p.itself.b)(record)


def test_objects_without_variables_are_passed_as_they_are(pair):
    extras, seen = [Plain(torch.ones(1), 2), Opaque(torch.ones(1)), len, Plain], []
    f = estimated(lambda p: seen.append(list(map(id, p[:-2]))) or p[-2] @ p[-1])
    assert_same_gradients(lambda: f(extras + pair), lambda: listed(pair), pair)
    assert seen == [list(map(id, extras))] * 71


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_a_module_has_the_gradient_of_its_parameters(device, chunk_size):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh()).to(device)
    wrapped = Estimated(lambda m, x: m.model(x).var(), model=copy.deepcopy(model))
    wrapped.chunk_size = chunk_size
    f = zogx.zero_order(chunk_size=chunk_size, **SETTINGS)(lambda model, x: model(x).var())
    x, parameters = randn((5, 3), device=device), list(model.parameters())
    assert_same_gradients(
        lambda: f(model, x=x), lambda: wrapped(x), parameters, list(wrapped.parameters())
    )
    assert_bits(list(model.buffers()), snapshot(wrapped.buffers()))
    assert list(map(id, model.parameters())) == list(map(id, parameters))


def test_a_modules_parameters_are_numbered_after_the_other_tensors(pair):
    module = nn.ParameterList([pair[1]])
    f = estimated(lambda p: p[1] @ p[0][0])
    assert_same_gradients(
        lambda: f([module, pair[0]]), lambda: listed(pair), [pair[0], module[0]], pair
    )


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda x: (y for y in [x]), r"a generator.*wrap it in list\(\)"),
        (lambda x: iter([x]), r"wrap it in list\(\)"),
        (lambda x: {0: x}.values(), "a dict_values.*pass them in a list"),
        (lambda x: {x}, "a set.*pass them in a list"),
        (lambda x: Table(a=x), "a Table.*pass them in a list"),
        (lambda x: [x, Opaque(x)], "Opaque.*pass them in a list"),
        (lambda x: Plain(1, Opaque(x)), "Plain.*pass them in a list"),
        (lambda x: torch.distributions.Normal(x, 1), "a Normal.*pass them in a list"),
        (lambda x: nn.Sequential(nn.Sequential(nn.Linear(1, 1))).forward, "a method"),
    ],
)
def test_what_cannot_be_opened_is_refused_before_anything_happens(pair, make, remedy):
    argument, state = make(pair[0]), torch.get_rng_state()
    with pytest.raises(TypeError, match=f"argument 0 is in argnums.*{remedy}"):
        estimated(pytest.fail)(argument)
    assert torch.equal(torch.get_rng_state(), state)
    with torch.no_grad():
        assert estimated(lambda _: torch.ones(()))(argument) == 1


@pytest.mark.parametrize("argnums", [0, (0, 1)])
def test_time_is_linear_in_the_length_of_a_list(argnums):
    x, f = torch.ones(1, requires_grad=True), zogx.zero_order(argnums=argnums)(lambda x, _: x[0])

    def seconds(length):
        numbers, start = [float(i) for i in range(length)], time.process_time()
        f(x, numbers).backward()
        return time.process_time() - start

    # Ten times the length takes about ten times as long, and a hundred if time is quadratic.
    assert min(seconds(300_000) for _ in range(2)) < 35 * min(seconds(30_000) for _ in range(3))


def test_an_absurd_number_of_evaluations_gives_a_warning_at_once(recwarn):
    zogx.zero_order(num_samples=2**24, chunk_size=2**20)
    assert not recwarn
    with pytest.warns(RuntimeWarning, match=r"num_samples is 1000000000.*lower it"):
        zogx.zero_order(num_samples=10**9)
