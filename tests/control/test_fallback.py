"""What no kernel can play runs eagerly, with the eager results and one warning that says why."""

import functools
import inspect
import itertools
import random
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from tests.control import common
from tests.control.common import Recording, Recurrent, make, perceptron
from tests.helpers import assert_bits
from zogx.control import Rollouts
from zogx.control.kernel import rules

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def eager_run(make_policy, make_simulator, reason):
    """Plays two generations and some held-out episodes both ways, and returns the warning."""
    found = []
    for compile in (False, True):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        rollouts, optimizer, _ = make(make_policy(), make_simulator(), compile=compile)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found.append([rollouts(optimizer.ask()), rollouts(optimizer.ask()), *rollouts.play(3)])
    assert_bits(*found)
    (warning,) = (w for w in caught if w.category is RuntimeWarning)
    assert str(warning.message).startswith("compile=True is ignored") and not rollouts.compiled
    assert reason in str(warning.message) and warning.filename == __file__
    return str(warning.message)


def line_of(function, marker="# here"):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if marker in line)} "


def branches(x, y):
    if x.isfinite().all(0):  # here
        x = x + 1
    return (x, y), x


def centres(x, y):
    y = y + torch.rand_like(y)
    return (x, y), y - y.mean(0)  # here


def rolls(x, y):
    y = y + torch.rand_like(y)
    return (x, y), y.roll(1, 0)  # here


def counts_rows(x, y):
    return (x, y), x.clamp(max=len(x))  # here


def goes_to_numpy(x, y):
    return (x, y), torch.from_numpy(np.sin(x.numpy()))  # here


def goes_to_a_list(x, y):
    return (x + 1, y), torch.tensor(x.tolist())  # here


def selects(x, y):
    return (x, y), x + x[x > 0].sum()  # here


def draws_a_gamma(x, y):
    return (x, y), torch.distributions.Gamma(x, 1.0).sample()  # here


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (branches, "mixes the rows"),
        (centres, "mixes the rows"),
        (rolls, "mixes the rows"),
        (counts_rows, "depends on the number of rows"),
        (goes_to_numpy, "takes values out of torch"),
        (goes_to_a_list, "takes values out of torch"),
        (selects, "torch.where"),
        (draws_a_gamma, "a draw that rows cannot share"),
    ],
)
def test_the_warning_names_the_line(step, reason):
    message = eager_run(lambda: nn.Linear(1, 1), lambda: common.two_numbers(step, 4), reason)
    assert line_of(step) in message


class Effects:
    def __init__(self):
        self.calls, self.log, self.count, self.clock = 0, [], itertools.count(), torch.zeros(())
        self.array, self.generator = np.zeros(1), np.random.default_rng(0)
        self.own, self.torchs = random.Random(0), torch.Generator().manual_seed(0)

    def counter(self, x, y):
        x = x + 1
        self.calls += 1  # here
        return (x, y), x

    def late_counter(self, x, y):
        self.calls += 1  # here
        return (x, y), x * (self.calls > 30)

    def logs(self, x, y):
        self.log.append(x)  # here
        return (x, y), x

    def counts_in_c(self, x, y):
        return (x, y), x * (next(self.count) > 30)  # here

    def counts_in_a_tensor(self, x, y):
        self.clock += 1  # here
        return (x, y), x * self.clock

    def counts_in_an_array(self, x, y):
        self.array += 1  # here
        return (x, y), x * float(self.array[0] > 30)

    def pythons_draw(self, x, y):
        return (x, y), x * random.uniform(1, 2)  # here

    def rare_draw(self, x, y):
        return (x, y), x * (random.random() < 0.02)  # here

    def numpys_draw(self, x, y):
        return (x, y), x * np.random.randn()  # here

    def own_draw(self, x, y):
        return (x, y), x * self.own.random()  # here

    def own_numpy_draw(self, x, y):
        return (x, y), x * self.generator.normal()  # here

    def own_torch_draw(self, x, y):
        return (x, y), torch.randn(x.shape, generator=self.torchs)  # here


@pytest.mark.parametrize("name", [name for name in vars(Effects) if name[0] != "_"])
def test_a_step_with_side_effects_is_called_as_the_eager_loop_calls_it(name):
    made = []

    def simulator():
        made.append(Effects())
        return common.two_numbers(getattr(made[-1], name), 40)

    message = eager_run(lambda: nn.Linear(1, 1), simulator, "changes something")
    assert line_of(getattr(Effects, name)) in message
    assert len({(own.calls, len(own.log), float(own.clock)) for own in made}) == 1
    assert made[1].calls + len(made[1].log) in (0, 3 * 40)


@pytest.mark.parametrize("name", ["late_counter", "logs", "rare_draw"])
def test_a_side_effect_that_is_switched_on_later_is_followed(name):
    def step(x, y):
        return getattr(effects, name)(x, y) if is_on else ((x, y), x * False)

    effects, is_on = Effects(), False
    rollouts, optimizer, _ = make(nn.Linear(1, 1), common.two_numbers(step, 400), compile=True)
    assert not rollouts(optimizer.ask()).any() and rollouts.compiled
    is_on = True
    random.seed(0)
    with pytest.warns(RuntimeWarning, match="changes something") as caught:
        assert rollouts(optimizer.ask()).all()
    assert line_of(getattr(Effects, name)) in str(caught[0].message)


def test_an_iterator_that_reset_makes_is_followed():
    class Gusts:
        def reset(self, count):
            self.wind = itertools.chain([0.0] * 5, itertools.repeat(1.0))
            return common.reset(count)

        def step(self, state, action):
            return common.step(state, action + next(self.wind))

    eager_run(perceptron, lambda: Recording((g := Gusts()).reset, g.step), "changes something")


def test_a_generator_that_the_step_makes_is_not_built_in():
    with pytest.warns(RuntimeWarning, match="changes something"):
        common.returns_of(lambda x, y: ((x, y), x * (np.random.default_rng().random() < 1e-9)), 3)


def test_a_branch_on_the_number_of_rows_is_followed():
    def step(x, y):
        return (x, y), x if len(x) > 1 else -x

    rollouts = Rollouts(common.two_numbers(step, 3), nn.Linear(1, 1), compile=True)
    assert rollouts.evaluate() == 3
    with pytest.warns(RuntimeWarning, match="number of rows"):
        assert rollouts.evaluate(1) == -3


def test_a_reward_of_pythons_uniform_adds_up_to_its_mean():
    with pytest.warns(RuntimeWarning, match="eagerly"):
        returns = common.returns_of(lambda x, y: ((x, y), x * random.uniform(1, 2)), 40)
    assert (returns - 60).abs().max() < 5 * (40 / 12) ** 0.5


def test_a_clock_is_not_built_in():
    def step(x, y):
        return (x, y), x * (time.perf_counter() % 1)  # here

    with pytest.warns(RuntimeWarning, match="other numbers at each step") as caught:
        common.returns_of(step, 3)
    assert line_of(step) in str(caught[0].message)


def test_a_cache_that_is_filled_once_is_no_side_effect():
    class Lazy:
        gravity = None

        def step(self, x, y):
            if self.gravity is None:
                self.gravity = torch.tensor(9.0)
            return (x, y), x * self.gravity + mass()

    mass = functools.cache(lambda: torch.tensor(1.0))
    simulator = common.two_numbers(Lazy().step, 3)
    rollouts, optimizer, _ = make(nn.Linear(1, 1), simulator, compile=True)
    assert [rollouts(optimizer.ask()).tolist() for _ in range(2)] == [[30] * 6] * 2
    assert rollouts.compiled


def test_a_flag_that_reset_sets_for_the_first_step_is_followed():
    class Kick:
        def reset(self, count):
            self.is_first = True
            return common.reset(count)

        def step(self, state, action):
            action, self.is_first = action + self.is_first, False  # here
            return common.step(state, action)

    message = eager_run(perceptron, lambda: Recording((k := Kick()).reset, k.step), "changes")
    assert line_of(Kick.step) in message


def test_a_goal_for_each_row_that_reset_keeps_is_followed():
    class Goals:
        def reset(self, count):
            self.goal = torch.ones(6, 2)
            return common.reset(count)

        def step(self, state, action):
            return common.step(state, action + self.goal[: len(action)])

    eager_run(perceptron, lambda: Recording((g := Goals()).reset, g.step), "rows of its own")


def test_a_write_to_a_tensor_that_the_state_holds_twice_is_followed():
    def step(x, y):
        x[x > 5] = 0  # which only happens after the steps that are compared
        new = y + 1
        return (new, new), new

    eager_run(lambda: nn.Linear(1, 1), lambda: common.two_numbers(step, 9), "shares memory")


def test_a_state_that_keeps_growing_is_followed():
    def step(x, y):
        return (x, torch.cat([y.view(len(y), -1), x[:, None]], 1)), x

    eager_run(lambda: nn.Linear(1, 1), lambda: common.two_numbers(step, 5), "its shape or dtype")


class Remembering(Recurrent):
    def reset(self):
        self.state = None

    def forward(self, x):
        action, self.state = super().forward(x, self.state)
        return action


class Peeking(nn.Linear):
    def forward(self, x):
        self.seen = x
        return super().forward(x)


def convolution():
    return nn.Sequential(nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 1, 2), nn.Flatten())


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (Remembering, "keeps its state to itself"),
        (lambda: Peeking(3, 2), "changes something"),
        (convolution, "conv"),
        (lambda: nn.Linear(3, 2).bfloat16(), "bfloat16"),
    ],
)
def test_a_policy_may_be_the_reason(policy, reason):
    eager_run(policy, Recording, reason)


def test_a_step_that_is_too_large_is_not_compiled():
    def step(x, y):
        for i in range(7000):
            x = x + y * i
        return (x, y), x

    with pytest.warns(RuntimeWarning, match=r"[\d,]+ operations"):
        assert common.returns_of(step, 1).tolist() == [1] * 6


def test_a_kernel_that_differs_from_the_eager_loop_is_not_used(monkeypatch):
    monkeypatch.setitem(rules.RULES, "tanh", lambda call: call.operand(0).call("tanh") * 1.02)

    def policy():  # whose own weights would hide the difference
        nn.init.zeros_((made := perceptron())[-1].weight)
        return made

    eager_run(policy, Recording, "differs from the eager loop")


@pytest.mark.parametrize(("compiler", "reason"), [("no-such-c++", "CXX"), ("false", "failed")])
def test_it_runs_without_a_compiler(monkeypatch, compiler, reason):
    monkeypatch.setenv("CXX", compiler)
    eager_run(perceptron, Recording, reason)


def raises_at_once(x, y):
    return (x, y), x.no_such_method()


def indexes_too_far(x, y):
    return (x + 1, y), torch.arange(20.0)[x.long()]


def samples_badly(x, y):
    return (x + 1, y), torch.distributions.Normal(y, 9 - x, validate_args=True).sample()


@pytest.mark.parametrize(
    ("step", "error"),
    [(raises_at_once, AttributeError), (indexes_too_far, IndexError), (samples_badly, ValueError)],
)
def test_a_step_that_raises_gives_the_users_own_traceback(step, error):
    rollouts, optimizer, _ = make(nn.Linear(1, 1), common.two_numbers(step, 30), compile=True)
    with pytest.raises(error) as raised:
        rollouts(optimizer.ask())
    assert step.__name__ in [entry.name for entry in raised.traceback]
    assert raised.value.__context__ is None and rollouts.steps == 0


def test_a_row_that_has_ended_may_index_anywhere():
    def step(state, action):
        state, observation, _, done = common.step(state, action)
        return state, observation, torch.arange(12.0)[state["left"] * (1 + 99 * done)], done

    rollouts = Rollouts(Recording(step=step), perceptron(), compile=True)
    returns, lengths = rollouts.play()
    assert returns.tolist() == (lengths * (lengths - 1) / 2).tolist()
