"""Rollouts on simulators, against episodes that are played by hand."""

import collections
import dataclasses
import io

import numpy as np
import pytest
import torch
from torch import nn

import zogx
from tests.control import common
from tests.control.common import Recording, Recurrent, assert_plays_as_by_hand, make, perceptron
from tests.helpers import assert_bits, python, torchrun
from zogx.control import Rollouts, Simulator

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("policy", [perceptron, Recurrent])
@pytest.mark.parametrize("keywords", [{}, {"episodes": 3, "max_steps": 5}])
def test_each_member_gets_its_own_return(device, policy, keywords):
    assert_plays_as_by_hand(policy().to(device), **keywords)


@pytest.mark.parametrize(("shared", "distinct"), [(False, 12), (True, 4)])
def test_reset_gives_the_distinct_starts_from_the_steps_seed(shared, distinct):
    counts = []
    simulator = Recording(lambda count: counts.append(count) or common.reset(count))
    rollouts, optimizer, _ = make(perceptron(), simulator, episodes=4, shared_starts=shared)
    generator = torch.get_rng_state()
    rollouts(optimizer.ask())
    optimizer.tell(rollouts(optimizer.ask()))
    rollouts(optimizer.ask())
    first, again, later = (state["x"].view(3, 2, 4, 2) for state in simulator.firsts)
    assert counts == [distinct] * 3 and len(first[..., 0].unique()) == distinct
    assert torch.equal(first[:, 0], first[:, 1]) and torch.equal(first, again)
    assert not torch.isin(later, first).any() and torch.equal(generator, torch.get_rng_state())


def test_held_out_episodes_use_the_policys_own_weights_and_change_nothing(device):
    rollouts, _, simulator = make(policy := perceptron().to(device), alive_bonus=5.0)
    before, (returns, lengths) = rollouts.state_dict(), rollouts.play(4)
    first = simulator.firsts[-1]
    played = [common.one_episode(policy, {k: v[[i]] for k, v in first.items()}) for i in range(4)]
    np.testing.assert_allclose(returns.cpu(), [total for total, _ in played], atol=1e-5)
    assert lengths.tolist() == first["left"].tolist()
    assert rollouts.evaluate(4) == returns.mean().item() != rollouts.play(4, 4)[0].mean().item()
    assert_same(rollouts.state_dict(), before)


def test_a_resumed_run_has_the_bits_of_a_whole_one(device):
    def run(generations, saved=None):
        rollouts, optimizer, _ = make(policy := perceptron().to(device), episodes=2)
        for part, state in zip((policy, rollouts, optimizer), saved or ()):
            part.load_state_dict(state)
        for _ in range(generations):
            optimizer.tell(rollouts(optimizer.ask()))
        torch.save(
            [part.state_dict() for part in (policy, rollouts, optimizer)], file := io.BytesIO()
        )
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    start = run(0)
    assert_same(run(2, run(2, start))[:2], run(4, start)[:2])


RANKS = """
import sys, torch, torch.distributed as dist, zogx
from tests.control.common import Recording, perceptron
if dist.is_torchelastic_launched():
    dist.init_process_group("gloo")
group = dist.group.WORLD
found = []
for pairs in (4, 1):  # one pair leaves a rank without any
    torch.manual_seed(0)
    policy = perceptron()
    rollouts = zogx.control.Rollouts(Recording(), policy, episodes=3)
    optimizer = zogx.optim.SGD(policy.parameters(), 0.001, sigma=0.2, num_samples=pairs,
                               maximize=True, seed=1, process_group=group)
    for _ in range(3):
        optimizer.tell(rollouts(optimizer.ask()))
    found += [policy.state_dict(), rollouts.state_dict()]
torch.save(found, f"{sys.argv[1]}-{group.rank() if group else 'alone'}")
if group:
    del optimizer, group
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_give_the_bits_of_one_process(tmp_path):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    python(script, tmp_path / "run"), torchrun(3, script, tmp_path / "run")
    for rank in "012":
        assert_same(torch.load(tmp_path / f"run-{rank}"), torch.load(tmp_path / "run-alone"))


def constant(observe, reward=lambda x, action: -(action - x).abs()[:, 0]):
    """Three steps on one number, which `observe` shows."""

    def step(x, action):
        x = x.roll(1, 1)
        return x, observe(x), reward(x, action), torch.zeros_like(x[:, 0], dtype=torch.bool)

    return Simulator(lambda n: (x := torch.rand(n, 3).double(), observe(x)), step, max_steps=3)


class Spy(nn.Module):
    def __init__(self, read=lambda x: x):
        super().__init__()
        self.layer, self.read = nn.Linear(3, 1), read

    def forward(self, x):
        self.seen = x
        return self.layer(self.read(x))


@pytest.mark.parametrize("units", [lambda x: x * 1e-4, lambda x: x + 1e9, lambda x: x * 1e7])
def test_the_policy_sees_the_same_in_any_units(units):
    seen = []
    for observe in (lambda x: x, units):
        rollouts, optimizer, _ = make(policy := Spy(), constant(observe))
        rollouts(optimizer.ask()), rollouts(optimizer.ask()), rollouts.evaluate()
        seen.append(policy.seen)
    assert 0.7 < seen[0].std() < 1.5
    torch.testing.assert_close(*seen, rtol=0, atol=1e-5)


def test_only_real_numbers_that_are_no_image_are_normalised(device):
    def observe(x):
        image = x.new_full((len(x), 2, 2, 3), 200)
        return {"x": x + 5, "pixels": (image.byte(), image), "index": x.argmax(1)}

    rollouts, optimizer, _ = make(policy := Spy(lambda x: x["x"]).to(device), constant(observe))
    rollouts(optimizer.ask()), rollouts.evaluate()
    (pixels, real), index = policy.seen["pixels"], policy.seen["index"]
    assert (pixels.dtype, real.dtype, index.dtype) == (torch.uint8, torch.float32, torch.int64)
    assert (pixels == 200).all() and (real == 200).all() and set(index.tolist()) == {0, 1, 2}
    assert policy.seen["x"].min() < 0

    exported, expected = rollouts.export(), policy(policy.seen)
    state, _ = rollouts._simulator.start(None, torch.arange(20), slice(0, 20), device)
    reordered = dict(reversed(observe(state.roll(2, 1)).items()))
    torch.testing.assert_close(exported.act(reordered), expected)


def test_the_export_remembers_and_needs_no_zogx(tmp_path):
    policy = nn.Sequential(nn.Linear(3, 2))
    rollouts, optimizer, _ = make(policy)
    rollouts(optimizer.ask())
    torch.save(exported := rollouts.export(), tmp_path / "a.pt")
    code = "import sys, torch; sys.modules['zogx'] = None\n"
    code += "torch.save(torch.load('a.pt', weights_only=False), 'b.pt')\n"
    code += "print(torch.load('b.pt', weights_only=False).act(torch.ones(1, 3)).tolist())"
    assert python("-c", code, cwd=tmp_path).stdout == f"{exported(torch.ones(1, 3)).tolist()}\n"

    exported, x = make(policy := Recurrent())[0].export(), torch.ones(1, 3)
    first, state = policy(x)
    assert_bits([exported.act(x), exported.act(x)], [first, policy(x, state)[0]])
    exported.reset()
    assert_bits(exported.act(x), first)


def spoilt(what, value):
    """The first row's second step."""

    def step(state, action):
        t = state["t"] + 1
        state, observation, reward, done = common.step(state, action)
        bad = (t == 1) & (torch.arange(len(done), device=done.device) == 0)
        observation = observation.masked_fill(bad[:, None] & (what == "observation"), value)
        return (
            {**state, "t": t},
            observation,
            reward.masked_fill(bad & (what == "reward"), value),
            done,
        )

    def reset(count):
        state, observation = common.reset(count)
        return {**state, "t": torch.tensor(0)}, observation

    return Simulator(reset, step)


@pytest.mark.parametrize("what", ["reward", "observation"])
@pytest.mark.parametrize(("value", "normalize"), [(torch.nan, True), (torch.inf, False)])
def test_a_value_that_is_not_finite_follows_nonfinite(device, what, value, normalize):
    policy = perceptron().to(device)
    rollouts, optimizer, _ = make(policy, spoilt(what, value), normalize=normalize)
    before = rollouts.state_dict(), zogx.get_flat_params(policy).clone()
    with pytest.raises(ValueError, match="1 of 6 losses are not finite: member 0"):
        optimizer.tell(rollouts(optimizer.ask()))
    assert_same((rollouts.state_dict(), zogx.get_flat_params(policy)), before)

    rollouts, optimizer, _ = make(policy, spoilt(what, value), "worst")
    returns, clean = rollouts(optimizer.ask()), make(policy)
    expected = clean[0](population := clean[1].ask())
    assert returns[0].isnan() and torch.equal(returns[1:], expected[1:])
    first = clean[2].firsts[-1]
    others = common.by_hand(population, policy, first)[1][first["left"][0] :]
    moments = rollouts.state_dict()["moments"][0]
    np.testing.assert_allclose(moments["mean"], np.mean(others, 0), atol=1e-5)
    np.testing.assert_allclose(moments["squares"] / len(others), np.var(others, 0), rtol=1e-4)


def changed_step(change):
    return Simulator(common.reset, lambda *arguments: change(*common.step(*arguments)))


def on_axis_1(count):
    return torch.zeros(6, count), torch.zeros(count, 3)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("simulator", "episodes", "message"),
    [
        (Simulator(on_axis_1, common.step), 1, r"shape \[6, 3\] as state; .* 3 rows on axis 0"),
        (Simulator(on_axis_1, common.step), 2, r"reset\(5\) .* shape \[6, 5\] as state"),
        (Simulator(lambda n: torch.zeros(n, 3), common.step), 1, r"return \(state, observation\)"),
        (Simulator(lambda n: (None, np.zeros((n, 3))), common.step), 1, "must be a tensor"),
        (changed_step(lambda s, o, r, d: (s, o, r[:, None], d)), 1, r"\[6, 1\] as reward.*\[6\]"),
        (changed_step(lambda s, o, r, d: (s, o, r, False)), 1, r"False \(bool\) as done"),
        (changed_step(lambda s, o, r, d: (s, o, r)), 1, "step returned 3 values"),
        (changed_step(lambda s, o, r, d: (s, o[:, :1], r, d)), 1, "let both return the same"),
        (changed_step(lambda s, o, r, d: ({**s, "x": s["x"].T}, o, r, d)), 1, r"state\['x'\]"),
    ],
)
def test_a_wrong_shape_is_named_and_changes_nothing(simulator, episodes, message, compile):
    rollouts, optimizer, _ = make(nn.Linear(3, 2), simulator, episodes=episodes, compile=compile)
    with pytest.raises((TypeError, ValueError), match=message):
        rollouts(optimizer.ask())
    assert rollouts.steps == 0


def test_a_minimising_optimizer_is_refused():
    rollouts, _, _ = make(policy := perceptron())
    with pytest.raises(ValueError, match="maximize=True"):
        rollouts(zogx.optim.SNES(policy.parameters(), sigma=0.1).ask())


def test_a_long_episode_is_whole_and_an_endless_one_an_error():
    def counting(end):
        def step(t, _):
            return t + 1, t[:, None], torch.ones_like(t), t + 1 >= end

        return Simulator(lambda n: (torch.zeros(n), torch.zeros(n, 1)), step)

    assert Rollouts(counting(1500), nn.Identity()).evaluate(1) == 1500
    assert Rollouts(counting(torch.inf), nn.Identity(), max_steps=37).evaluate(1) == 37
    with pytest.raises(ValueError, match=r"10,000 steps.*max_steps"):
        Rollouts(counting(torch.inf), nn.Identity()).evaluate(1)


def test_the_host_looks_at_the_rows_only_now_and_then():
    class Looks(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func in (torch.Tensor.__bool__, torch.Tensor.item, torch.Tensor.tolist)
            return func(*args, **(kwargs or {}))

    rollouts, optimizer, _ = make(Spy(), constant(lambda x: x), max_steps=160)
    rollouts(population := optimizer.ask())
    with Looks() as looks:
        rollouts(population)
    assert 0 < looks.count <= 12


class Leaky(nn.Linear):
    h = 0

    def forward(self, x):
        self.h = 0.9 * self.h + super().forward(x)
        return self.h


class Late(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (self.calls > 5)


@pytest.mark.parametrize("kind", [Leaky, Late])
@pytest.mark.parametrize("trains", [False, True])
def test_state_that_outlives_an_episode_is_refused(kind, trains):
    rollouts, optimizer, _ = make(kind(3, 2))
    with pytest.raises(ValueError, match=r"Give it a reset\(\)"):
        rollouts(optimizer.ask()) if trains else rollouts.evaluate()
    assert rollouts.steps == 0


class Window(nn.Linear):
    """From its fourth step on, it applies the layer to its last observations, time first."""

    def reset(self):
        self.last = collections.deque(maxlen=4)

    def forward(self, x):
        self.last.append(x)
        if len(self.last) < 4:
            return super().forward(x)
        return super().forward(torch.cat(list(self.last))).view(4, len(x), -1).mean(0)


def test_a_policy_that_changes_its_path_later_gets_each_members_return():
    rollouts, optimizer, simulator = make(policy := Window(3, 2))
    with pytest.warns(RuntimeWarning, match="one at a time"):
        returns = rollouts(population := optimizer.ask())
    expected, seen = common.by_hand(population, policy, simulator.firsts[0])
    np.testing.assert_allclose(returns, expected, atol=1e-5)
    assert rollouts.steps == len(seen)


class ThroughNumPy(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.kept = self.bias.detach().numpy()

    def forward(self, x):
        return x @ self.weight.T + torch.tensor(self.kept.tolist())


class Mixing(nn.Linear):
    def __init__(self, mix):
        super().__init__(3, 2)
        self.mix = mix

    def forward(self, x):
        return super().forward(self.mix(x))


@pytest.mark.parametrize("mix", [None, lambda x: x / x.norm(), lambda x: 2 * x - x.mean(0)])
def test_a_policy_that_is_wrong_in_a_batch_without_a_leak_of_weights_plays_alone(mix):
    rollouts, optimizer, simulator = make(policy := Mixing(mix) if mix else ThroughNumPy())
    with pytest.warns(RuntimeWarning) as caught:  # NumPy's view gets a warning of its own
        returns = rollouts(population := optimizer.ask())
    assert "depends on the other rows" in str(caught[-1].message)
    expected, _ = common.by_hand(population, policy, simulator.firsts[0])
    np.testing.assert_allclose(returns, expected, atol=1e-4)


def test_two_heads_are_not_taken_for_a_state():
    class Heads(nn.Linear):
        def forward(self, x):
            return super().forward(x), x.sum(1)

    with pytest.raises(TypeError, match=r"pair, which is read as \(outputs, state\)"):
        make(Heads(3, 2))[0].evaluate()


def test_a_policy_that_samples_never_sees_the_nan_of_an_ended_row():
    class Sampling(nn.Sequential):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 0.1).sample()

    rollouts, optimizer, _ = make(Sampling(nn.Linear(3, 2)), normalize=False)
    first = rollouts(optimizer.ask())
    assert first.isfinite().all() and torch.equal(first, rollouts(optimizer.ask()))


def test_swingup_keeps_its_energy_without_a_force():
    """That of a cart and a uniform rod, up to the integrator's error."""
    simulator, energies = zogx.control.swingup(), []
    state, _ = simulator.reset(1)
    zero, angle = torch.zeros(1), torch.tensor([2.0])
    state = zero, zero, angle, zero, angle.sin(), angle.cos()
    for _ in range(240):
        state, observation, _, _ = simulator.step(state, torch.zeros(1, 1))
        _, speed, _, cos, spin = observation[0].tolist()
        moving = 1.1 * speed**2 / 2 + 0.05 * speed * spin * cos + 0.1 * spin**2 / 6
        energies.append(moving + 0.05 * 9.81 * (cos + 1))
    assert np.mean(energies) == pytest.approx(0.05 * 9.81 * (np.cos(2) + 1), rel=0.03)


def test_a_state_may_hold_slices_side_by_side_but_not_with_their_whole():
    def holding(*parts):
        def reset(count):
            whole = torch.zeros(count, 4)
            return [whole[:, part] for part in parts], whole

        return Simulator(reset, lambda s, a: (s, a, a[:, 0], a[:, 0] == 0))

    assert Rollouts(holding(slice(2), 2, 3), nn.Identity()).evaluate() == 0
    with pytest.raises(ValueError, match="a view of it"):
        Rollouts(holding(slice(None), slice(2, 4)), nn.Identity()).evaluate()


def test_state_that_zero_weights_hid_is_refused_later():
    rollouts, _, _ = make(policy := Leaky(3, 2))
    zogx.set_flat_params(policy, torch.zeros(8))
    rollouts.evaluate()
    nn.init.ones_(policy.bias)
    with pytest.raises(ValueError, match=r"Give it a reset\(\)"):
        rollouts.evaluate()


def test_a_simulator_that_reads_the_weights_gets_each_members_own():
    policy = nn.Linear(3, 1)
    simulator = constant(lambda x: x, lambda x, _: policy.weight.sum().expand(len(x)))
    rollouts, optimizer, _ = make(policy, simulator)
    with pytest.warns(RuntimeWarning, match="one at a time"):
        returns = rollouts(population := optimizer.ask())
    torch.testing.assert_close(returns.float(), 3 * population.stack()[0].sum((1, 2)))


def test_a_named_pair_is_outputs_and_state():
    pair = collections.namedtuple("Pair", "outputs state")

    class Named(Recurrent):
        def forward(self, x, state=None):
            return pair(*super().forward(x, state))

    assert_plays_as_by_hand(Named(), generations=1)


@pytest.mark.parametrize("compile", [False, True])
def test_max_steps_can_be_assigned(compile):
    simulator = Simulator(common.reset, lambda x, _: (x, common.observed(x), *[x["left"] < 0] * 2))
    rollouts, optimizer, _ = make(perceptron(), simulator, max_steps=3, compile=compile)
    simulator.max_steps = 9
    for given, expected in ((3, 3), (50, 50), (2, 2), (None, 9)):
        rollouts.max_steps, before = given, rollouts.steps
        rollouts(optimizer.ask())
        assert rollouts.max_steps == expected == (rollouts.steps - before) / 6
        assert rollouts.play(2)[1].tolist() == [expected] * 2
    with pytest.raises(ValueError, match="max_steps is 0"):
        rollouts.max_steps = 0
    with pytest.raises(ValueError, match="episodes = 8 would have no effect"):
        rollouts.episodes = 8
    type("Mine", (Rollouts,), {})(simulator, perceptron()).episodes = 8


def test_an_export_takes_and_gives_numpy_and_scores_as_its_rollouts_do():
    rollouts = Rollouts(simulator := zogx.control.swingup(), policy := torch.nn.Linear(5, 1))
    rollouts(zogx.optim.SGD(policy.parameters(), 0.1, sigma=0.1, maximize=True).ask())
    export, observations = rollouts.export(), simulator.reset(3)[1]
    for given in (observations, observations[0]):
        action = export.act(given.double().numpy())
        assert not isinstance(action, torch.Tensor)
        torch.testing.assert_close(torch.from_numpy(action), export.act(given))
    with pytest.raises(ValueError, match="is nan"):
        export.act(torch.full((5,), torch.nan).numpy())
    with pytest.raises(TypeError, match="give tensors or NumPy arrays"):
        export.act([0.0] * 5)
    again = Rollouts(simulator, export, normalize=False, max_steps=20)
    rollouts.max_steps = 20
    assert again.evaluate() == pytest.approx(rollouts.evaluate(), rel=1e-4)


def test_a_dataclass_as_the_state_is_refused_with_a_remedy_that_works():
    @dataclasses.dataclass
    class Car:
        x: torch.Tensor

    def step(car, action):
        return Car(car.x + 1), car.x, car.x[:, 0], car.x[:, 0] < 0

    simulator = Simulator(lambda n: (Car(torch.ones(n, 1)), torch.ones(n, 1)), step, max_steps=3)
    with pytest.raises(TypeError, match=r"call torch.export.register_dataclass\(Car\)$"):
        Rollouts(simulator, torch.nn.Linear(1, 1)).evaluate()
    torch.export.register_dataclass(Car)
    assert Rollouts(simulator, torch.nn.Linear(1, 1)).evaluate() == 1 + 2 + 3
