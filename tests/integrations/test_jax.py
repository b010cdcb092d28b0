"""JAX's simulators, against a plain loop over each library's own interface, member by member."""

import collections
import copy
import functools
import importlib
import pickle
import signal
import subprocess
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import zogx
from zogx.control import Rollouts
from zogx.control.simulator import seed_of_draws
from zogx.integrations.jax import is_environment, simulator

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error:the (policy cannot|members play):RuntimeWarning")


@pytest.fixture(autouse=True)
def libraries(request):
    global jax, jnp, gymnax
    if request.node.get_closest_marker("slow"):
        import gymnax
        import jax
        import jax.numpy as jnp

        jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of the time
        request.addfinalizer(lambda: jax.config.update("jax_disable_most_optimizations", False))


@pytest.fixture
def compilations(monkeypatch):
    """Gets an entry whenever a loop is traced for compilation."""
    from zogx.integrations.jax.loop import Loop

    calls, run = [], Loop._run
    monkeypatch.setattr(Loop, "_run", lambda *args: calls.append(None) or run(*args))
    return calls


def reset(key):
    x, left = jax.random.normal(key, (2,)), jax.random.randint(key, (), 2, 12)
    return {"x": x, "left": left, "spent": 0}, jnp.append(x, left)


def step(key, state, action):
    """It is noisy, its state's 0 becomes a real number, and all after a row's end is NaN."""
    x = 0.8 * state["x"] + 0.3 * action + 0.1 * jax.random.normal(key, (2,))
    x, left = jnp.where(state["left"] > 0, x, jnp.nan), state["left"] - 1
    state = {"x": x, "left": left, "spent": state["spent"] + jnp.abs(action).sum()}
    extras = {"x": x, "spent": state["spent"]}
    return state, jnp.append(x, left), 1 - x @ x, left == 0, extras


@functools.cache
def drift():
    return simulator((reset, step))


@functools.cache
def jitted(function):
    return jax.jit(function)


def key_of(seed, start, number):
    key = jax.random.PRNGKey(0)
    for word in (*divmod(seed_of_draws(seed), 2**32), start, number):
        key = jax.random.fold_in(key, np.uint32(word))
    return key


def plain_episode(functions, pilot, seed, start, limit):
    """Returns the observations, the rewards and the extras of one episode of an exported policy."""
    reset, step = map(jitted, functions)
    state, observation = reset(key_of(seed, start, 0))
    pilot.reset()
    log = []
    for number in range(1, limit + 1):
        seen, action = observation, pilot.act(observation)
        state, observation, reward, done, extras = step(key_of(seed, start, number), state, action)
        log.append((seen, float(reward), extras))
        if done:
            break
    return tuple(zip(*log))


def check_episode(last, place, rewards, extras, tolerance=1e-4):
    close = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    assert last.lengths[place] == len(rewards)
    close(last.returns[place], sum(rewards))
    for key in last.sums:
        close(last.sums[key][place], sum(np.asarray(x[key], float) for x in extras))
        close(last.final[key][place], extras[-1][key])


def check_generation(rollouts, policy, functions, episodes=1, shared=False, tolerance=1e-4):
    """Plays a generation, checks each member's episodes, and returns all their observations."""
    optimizer = zogx.optim.PGPE(policy.parameters(), 0.1, sigma=0.2, num_samples=2, maximize=True)
    population, seen = optimizer.ask(), []
    before = rollouts.export() if rollouts.steps else None
    returns, pilots = rollouts(population), []
    for member in range(len(population)):
        with population.member(member):
            pilots.append(pilot := rollouts.export())
        for name, buffer in pilot.named_buffers(
            recurse=False
        ):  # the normaliser that they played with
            buffer.copy_(before.get_buffer(name) if before else float(name.startswith("scale")))
    assert returns.dtype == torch.float64 and returns.equal(rollouts.last.returns.mean(1))
    for member, episode in np.ndindex(len(population), episodes):
        start = (0 if shared else member // 2) * episodes + episode
        limit = rollouts.max_steps or 99
        observations, *rest = plain_episode(
            functions, pilots[member], population.seed, start, limit
        )
        check_episode(rollouts.last, (member, episode), *rest, tolerance)
        seen += observations
    optimizer.tell(returns)
    return seen


def perceptron(inputs=3, outputs=2):
    return nn.Sequential(nn.Linear(inputs, 20), nn.Tanh(), nn.Linear(20, outputs))


def of_gymnax(env, params):
    def step(key, state, action):
        observation, state, reward, terminated, truncated, info = env.step(
            key, state, action, params
        )
        return state, observation, reward, terminated | truncated, info

    return lambda key: env.reset(key, params)[::-1], step


def of_brax(env):
    def reset(key):
        return (state := env.reset(key)), state.obs

    def step(key, state, action):
        state = env.step(state, action)
        return state, state.obs, state.reward, state.done, state.metrics

    return reset, step


@slow
@pytest.mark.parametrize("shared", [False, True])
def test_a_pair_gives_what_a_plain_loop_gives(shared, compilations):
    policy = perceptron()
    rollouts = Rollouts(drift(), policy, episodes=3, shared_starts=shared)
    seen = []
    for rollouts.max_steps in (None, 5, 7):
        seen += check_generation(rollouts, policy, (reset, step), 3, shared)
    assert (
        rollouts.compiled and len(compilations) == 1 and set(rollouts.last.sums) == {"x", "spent"}
    )
    assert rollouts.steps == len(seen)
    pilot, seen = rollouts.export(), np.array(seen, float)
    np.testing.assert_allclose(pilot.shift, seen.mean(0), atol=1e-5)
    np.testing.assert_allclose(pilot.scale, 1 / seen.std(0), rtol=1e-4)
    assert not jax.config.jax_enable_x64


@slow
def test_held_out_episodes_do_not_depend_on_their_number_and_are_recorded():
    rollouts = Rollouts(drift(), perceptron())
    returns, lengths = rollouts.play(5)
    for episode in range(5):
        _, *rest = plain_episode((reset, step), rollouts.export(), None, episode, 99)
        check_episode(rollouts.last, (0, episode), *rest)
    trajectory = rollouts.record(2, first=3)
    assert trajectory.lengths.equal(lengths[3:]) and rollouts.compiled
    torch.testing.assert_close(trajectory.rewards.sum(1), returns[3:].float())
    assert trajectory.extras["x"].shape == (2, lengths[3:].max(), 2)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(4, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64, 3)
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x.permute(0, 3, 1, 2))


@slow
@pytest.mark.parametrize(
    ("name", "make", "options"),
    [
        ("CartPole-v1", lambda: perceptron(4, 2), {"extras": ["discount", "terminated"]}),
        ("Pendulum-v1", lambda: perceptron(3, 1), {"max_steps": 21}),
        ("Breakout-MinAtar", Convolutional, {"max_steps": 30}),
        ("FrozenLake-misc", lambda: nn.Linear(16, 4), {}),
        ("FrozenLake-misc", lambda: nn.Embedding(16, 4), {"flatten": False, "wrapped": True}),
    ],
)
def test_gymnax_gives_what_its_own_loop_gives(name, make, options):
    from gymnax.wrappers.purerl import StickyActionWrapper

    env, params = gymnax.make(name)
    env = StickyActionWrapper(env, 0.3) if options.pop("wrapped", False) else env
    policy, made = make(), simulator((env, params), **options)
    assert made.max_steps == options.get("max_steps", params.max_steps_in_episode)
    rollouts, functions = Rollouts(made, policy, episodes=2), of_gymnax(env, params)
    for _ in range(2):
        check_generation(rollouts, policy, functions, 2)
    assert rollouts.compiled and set(rollouts.last.sums) == set(options.get("extras", ()))
    assert made.actions == env.num_actions


@slow
def test_playground_gives_what_its_own_loop_gives():
    from mujoco_playground import registry

    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    traces, inner = [], env.step
    env.step = lambda *args: traces.append(None) or inner(*args)
    made, policy = simulator(env, extras=["reward/upright"]), perceptron(5, 1)
    assert (made.actions, made.max_steps) == (1, 1000)
    rollouts = Rollouts(made, policy, max_steps=15)
    check_generation(rollouts, policy, of_brax(env))
    assert rollouts.compiled and rollouts.last.sums["reward/upright"].all()
    assert len(traces) == 2  # one is the plain loop's


@slow
def test_brax_gives_what_its_own_loop_gives():
    try:
        from brax import envs

        env = envs.create("inverted_pendulum", episode_length=20, backend="positional")
        jax.eval_shape(env.reset, jax.random.PRNGKey(0))
    except (AttributeError, ImportError, TypeError) as error:
        pytest.skip(f"Brax's environments cannot be made with this MuJoCo: {error}")
    made, policy = simulator(env), perceptron(4, 1)
    assert (made.actions, made.max_steps, simulator(env.unwrapped).max_steps) == (1, 20, 1000)
    rollouts = Rollouts(made, policy)
    check_generation(rollouts, policy, of_brax(env), tolerance=1e-3)
    assert rollouts.compiled
    with pytest.raises(ValueError, match="batched by a VmapWrapper"):
        simulator(envs.create("inverted_pendulum", batch_size=2, backend="positional"))


def privileged():
    """Has the interface of Playground's robots, and is paid its clipped action."""
    from mujoco_playground import State

    def reset(key):
        x = jax.random.normal(key, (3,))
        return State(None, {"state": x, "privileged_state": jnp.ones(4)}, 0.0, 0.0, {}, {})

    def step(state, action):
        return state.replace(reward=action.sum())

    return types.SimpleNamespace(reset=reset, step=step, action_size=2, observation_size=None)


@slow
def test_privileged_observations_reach_the_policy_only_if_named():
    env, policy = privileged(), nn.Linear(3, 2)
    nn.init.constant_(policy.bias, 99)
    rollouts = Rollouts(simulator(env, max_steps=3), policy)
    assert rollouts.evaluate(2) == 6 and rollouts.compiled
    assert rollouts.export().act(env.reset(key_of(0, 0, 0)).obs).tolist() == [1, 1]
    both = simulator(env, max_steps=3, observations=["state", "privileged_state"])
    assert Rollouts(both, nn.Linear(7, 2)).record().observations[0, 0, :4].tolist() == [1] * 4


class Recurrent(nn.Module):
    """It reads a dict, and its first state is None."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(12, 2), nn.LayerNorm(5)
        self.cell, self.head = nn.LSTMCell(4, 5), nn.Linear(5, 2)

    def forward(self, x, state):
        inputs = torch.cat([x["x"], self.table(x["left"].clamp(0))], 1)
        state = self.cell(inputs if state else 2 * inputs, state)
        return self.head(self.norm(state[0])), state


def with_dicts():
    def observed(result):
        return result[0], {key: result[0][key] for key in ("x", "left")}, *result[2:]

    return lambda key: observed(reset(key)), lambda *args: observed(step(*args))


@slow
def test_a_recurrent_policy_on_dicts_in_several_parts(monkeypatch, compilations):
    policy, functions = Recurrent(), with_dicts()
    size = sum(param.nbytes for param in policy.parameters())
    monkeypatch.setattr("zogx.integrations.jax.scan._MOST_WEIGHT_BYTES", 3 * size)
    monkeypatch.setattr("zogx.integrations.jax.loop._SECONDS_PER_LAUNCH", 0)
    rollouts = Rollouts(simulator(functions), policy, episodes=2, normalize=["x"])
    check_generation(rollouts, policy, functions, 2)
    assert rollouts.compiled


@slow
def test_the_commands_policy_is_translated():
    importlib.import_module("zogx.cli")  # which has to come before a command's own modules
    from zogx.control.command_setup import policy_for

    made = simulator(gymnax.make("Pendulum-v1"), max_steps=9)
    source = types.SimpleNamespace(is_simulator=True, first=made, action_size=lambda _: 1)
    settings = types.SimpleNamespace(affine=True, hidden=[8, 8], seed=0)
    policy = policy_for(source, settings, torch.device("cpu"))
    rollouts = Rollouts(made, policy)
    check_generation(rollouts, policy, of_gymnax(*gymnax.make("Pendulum-v1")))
    assert rollouts.compiled


@slow
def test_a_matrix_varies_frozen_weights_too_and_fills_several_batches():
    policy = perceptron()
    policy[0].requires_grad_(False)
    rollouts = Rollouts(simulator((reset, step), capacity=6), policy, episodes=2)
    weights = 0.3 * torch.randn(6, len(zogx.get_flat_params(policy)))
    returns = rollouts(weights.numpy(), seed=1)
    assert isinstance(returns, np.ndarray) and rollouts.compiled and rollouts.steps == 0
    seed = zogx.kernels.step_seeds(1, 0, 0)[0]
    for member, episode in np.ndindex(6, 2):
        pilot = rollouts.export()
        nn.utils.vector_to_parameters(weights[member], pilot.parameters())
        _, *rest = plain_episode((reset, step), pilot, seed, episode, 99)
        check_episode(rollouts.last, (member, episode), *rest)


def counting(key):
    return jnp.zeros(()), jnp.zeros(1)


@slow
@pytest.mark.parametrize("normalize", [False, True])
def test_only_a_live_episodes_nan_counts(normalize):
    def step(key, t, action):
        """The action's two numbers say at which step the observation and the reward diverge."""
        t += 1
        observation = jnp.where(t == action[0], jnp.inf, t)[None]
        return t, observation, jnp.where(t == action[1], jnp.nan, 1), t == 3

    rollouts = Rollouts(simulator((counting, step)), nn.Linear(1, 2), normalize=normalize)
    weights = torch.tensor([[0, 0, a, b] for a, b in ((0, 0), (2, 0), (3, 0), (0, 3), (4, 4))])
    np.testing.assert_equal(rollouts(weights.float()).numpy(), [3, np.nan, 3, np.nan, 3])
    rollouts.max_steps = 2
    np.testing.assert_equal(rollouts(weights.float()).numpy(), [2] * 5)
    assert rollouts.compiled


@slow
def test_returns_have_64_bits_and_the_simulator_keeps_its_32():
    def step(key, t, action):
        assert jnp.zeros(()).dtype == action.dtype == np.float32
        return t + 1, t[None], jnp.where(t == 0, 2.0**30, 1.0), False

    rollouts = Rollouts(simulator((counting, step)), nn.Linear(1, 1).double(), max_steps=11)
    assert rollouts.evaluate(1) == 2**30 + 10 and rollouts.compiled
    rollouts.max_steps = None
    with pytest.raises(ValueError, match="has not ended after 10,000 steps"):
        rollouts.evaluate(1)


@slow
def test_the_loop_stops_once_all_episodes_have_ended():
    calls = []

    def step(key, t, action):
        jax.debug.callback(lambda: calls.append(None))
        return t + 1, t[None], 1, t == 5

    assert Rollouts(simulator((counting, step)), nn.Linear(1, 1), max_steps=999).evaluate(1) == 6
    assert len(calls) == 8


@slow
def test_ctrl_c_is_seen_between_launches_and_changes_nothing():
    def step(key, t, action):
        jax.debug.callback(lambda t: t == 5 and signal.raise_signal(signal.SIGINT), t)
        return t + 1, t[None], 1, False

    policy = nn.Linear(1, 1)
    rollouts = Rollouts(simulator((counting, step), max_steps=2**30), policy)
    with pytest.raises(KeyboardInterrupt):
        rollouts.evaluate(1)
    rollouts.max_steps = 3
    assert rollouts.evaluate(1) == 3 and rollouts.compiled and rollouts.steps == 0


@slow
def test_a_member_can_be_evaluated_and_bfloat16_compiles_once(compilations):
    policy = nn.Linear(3, 2).bfloat16()
    rollouts = Rollouts(drift(), policy)
    population = zogx.optim.SNES(policy.parameters(), sigma=1.0, maximize=True).ask()
    with population.member(1):
        returns = rollouts.play(2)[0]
        expected = rollouts.record(2).rewards.sum(1).double()
    torch.testing.assert_close(returns, expected, rtol=0.05, atol=0.05)
    assert not rollouts.play(2)[0].allclose(expected, 0.05, 0.05)
    assert rollouts.compiled and len(compilations) == 1


@slow
def test_rows_that_start_alike_share_one_reset():
    keys = []

    def noting(key):
        jax.debug.callback(keys.append, key)
        return reset(key)

    starts = torch.tensor([5, 2, 5, 5, 2])
    _, observation = simulator((noting, step)).start(0, starts, slice(0, 5), torch.device("cpu"))
    assert len(keys) == 2
    expected = [jitted(reset)(key_of(0, start, 0))[1] for start in starts.tolist()]
    np.testing.assert_allclose(observation, expected, rtol=1e-5)


class Adjustable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain, self.squashes = nn.Linear(3, 2), 0.5, False
        self.frozen = nn.Parameter(torch.ones(2), requires_grad=False)
        self.register_buffer("offset", torch.zeros(2))

    def forward(self, x):
        x = self.layer(x) * self.gain * self.frozen + self.offset
        return x.tanh() if self.squashes else x


@slow
def test_changes_to_the_policy_are_picked_up_with_few_compilations(compilations):
    policy = Adjustable()
    rollouts = Rollouts(drift(), policy)
    for change, expected in [
        (lambda: None, 1),
        (lambda: policy.offset.add_(0.5), 1),
        (lambda: policy.frozen.data.mul_(-1), 1),
        (lambda: setattr(policy, "offset", torch.ones(2)), 1),
        (lambda: setattr(policy, "gain", 0.7), 2),
        (lambda: setattr(policy, "gain", 0.1), 2),
        (lambda: setattr(policy, "squashes", True), 3),
    ]:
        change()
        check_generation(rollouts, policy, (reset, step))
        assert rollouts.compiled and len(compilations) == expected


class Odd(nn.Linear):
    def __init__(self, function):
        super().__init__(3, 2)
        self.function, self.calls = function, []

    def forward(self, x):
        return self.function(self, super().forward(x))


class Remembering(nn.Linear):
    def reset(self):
        self.total = 0

    def forward(self, x):
        self.total = self.total + super().forward(x) / 9
        return self.total


class Counting(nn.Linear):
    def forward(self, x, count):
        return super().forward(x) / (count or 1), (count or 1) + 1


@slow
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Odd(lambda _, y: y + 0 * torch.randn_like(y)), "it samples"),
        (lambda: Odd(lambda _, y: y if y.sum() < 1e9 else -y), "branches on values at .*test_jax"),
        (lambda: Odd(lambda _, y: torch.tensor(y.tolist())), "value|tracing it raises"),
        (
            lambda: Odd(lambda self, y: self.calls.append(1) or y),
            "test_jax.py:.* changes something",
        ),
        (lambda: Odd(lambda self, y: y * self.bias.tolist()[0]), "other outputs than torch"),
        (lambda: Remembering(3, 2), "keeps its state to itself"),
        (lambda: Counting(3, 2), "Python number that changes"),
    ],
)
def test_a_policy_that_cannot_be_translated_runs_eagerly_with_one_warning(make, reason):
    policy = make()
    rollouts = Rollouts(drift(), policy, max_steps=4)
    with pytest.warns(RuntimeWarning, match=f"episodes run eagerly: .*({reason})"):
        rollouts.play(4)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the members play one at a time")
        check_generation(rollouts, policy, (reset, step))
    assert not rollouts.compiled


@slow
def test_a_policy_that_mixes_rows_mixes_only_one_members():
    policy = Odd(lambda _, y: y - y.mean(0))
    rollouts = Rollouts(drift(), policy, episodes=2, max_steps=2)
    weights = torch.randn(3, 8)
    together = rollouts(weights, seed=0)
    assert rollouts.compiled
    rollouts._compiled = None
    with pytest.warns(RuntimeWarning, match="one at a time"):
        torch.testing.assert_close(together, rollouts(weights, seed=0), rtol=1e-5, atol=1e-5)


@slow
def test_an_index_out_of_range_is_torchs_error():
    def step(key, t, action):
        return t + 1, t + 1, 1, False

    made = simulator((lambda key: (0, 0), step), max_steps=6)
    rollouts = Rollouts(made, nn.Embedding(6, 1))
    assert rollouts.evaluate(1) == 6 and rollouts.compiled
    rollouts.max_steps = 7
    with pytest.raises(IndexError):
        rollouts.evaluate(1)


@slow
def test_rollouts_and_exports_can_be_pickled_and_written_as_onnx(tmp_path):
    import onnxruntime

    env, params = gymnax.make("CartPole-v1")
    rollouts = Rollouts(simulator(env, max_steps=30), nn.Linear(4, 2))
    returns = rollouts.play(3)[0]
    copied = pickle.loads(pickle.dumps(copy.deepcopy(rollouts)))
    assert copied.play(3)[0].equal(returns) and copied.compiled

    pilot, keys = rollouts.export(), jax.random.split(jax.random.key(0), 9)
    observations = 30 * jax.vmap(env.reset)(keys)[0]
    action = pilot.act(observations[0])
    assert isinstance(action, jax.Array) and env.action_space(params).contains(action)
    pilot.to_onnx(tmp_path / "policy.onnx", observations[0])
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (actions,) = session.run(["action"], {"observation": np.asarray(observations)})
    assert actions.tolist() == pilot.act(observations).tolist()

    torch.save(pilot, tmp_path / "policy.pt")
    code = (
        "import sys, numpy, torch; sys.modules['zogx'] = sys.modules['jax'] = None;"
        "pilot = torch.load('policy.pt', weights_only=False);"
        f"print(pilot.act(numpy.float32({observations.tolist()})).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.strip() == str(actions.tolist())


@slow
def test_bad_input_gets_a_clear_error():
    cartpole = gymnax.make("CartPole-v1")

    def evaluate(env, **options):
        Rollouts(simulator(env, max_steps=2, **options), nn.Linear(4, 2)).evaluate(1)

    def returning(*result):
        return lambda key: (0, jnp.zeros(4)), lambda *_: result

    for error, message, call in [
        (TypeError, "pass an environment of gymnax", lambda: simulator("CartPole-v1")),
        (TypeError, "only gymnax's", lambda: simulator((reset, step), cartpole[1])),
        (TypeError, "pass a list of keys", lambda: simulator(cartpole, extras="discount")),
        (TypeError, "knows its own", lambda: simulator(cartpole, actions=2)),
        (ValueError, "after 500 steps", lambda: simulator(cartpole, max_steps=501)),
        (ValueError, "is no dict", lambda: simulator(cartpole, observations=["state"])),
        (ValueError, r"name some of \['left'", lambda: simulator(with_dicts(), observations=["y"])),
        (ValueError, r"'x'.*among \['discount'", lambda: evaluate(cartpole, extras=["x"])),
        (
            ValueError,
            "needs 2 number",
            lambda: Rollouts(simulator(cartpole), nn.Linear(4, 3)).play(),
        ),
        (TypeError, r"return \(state, obs", lambda: evaluate(returning(0, 0, 0))),
        (ValueError, "let both return the same", lambda: evaluate(returning(0, 0, 0, 0))),
        (ValueError, "as reward", lambda: evaluate(returning(0, jnp.ones(4), jnp.ones(2), 0))),
        (TypeError, "fifth value", lambda: evaluate(returning(0, jnp.ones(4), 0, 0, 0))),
    ]:
        with pytest.raises(error, match=message):
            call()


@slow
def test_environments_are_recognised_by_their_interface():
    import gymnasium

    env, params = gymnax.make("CartPole-v1")
    assert all(map(is_environment, [env, (env, params), (reset, step), privileged()]))
    others = type(env), params, reset, (1, 2), gymnasium.make("CartPole-v1"), drift()
    assert not any(map(is_environment, others))


@slow
def test_the_docstrings_example_runs():
    import doctest

    names = {"torch": torch, "zogx": zogx}
    test = doctest.DocTestParser().get_doctest(simulator.__doc__, names, "simulator", None, None)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


def test_without_jax_nothing_is_an_environment_and_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    assert not is_environment((reset, step))
    with pytest.raises(ImportError, match=r"zogx\[jax\]"):
        simulator((reset, step))


def assert_plays_as_it_records(rollouts):
    returns = rollouts.play(3)[0]
    torch.testing.assert_close(rollouts.record(3).rewards.sum(1), returns.float())


@slow
def test_a_policy_may_return_another_of_its_tensors_and_write_to_its_state():
    class Heads(nn.Linear):
        task = 0

        def forward(self, x, state=None):
            state = torch.zeros(len(x), 4) if state is None else state
            state += super().forward(x)
            return state.chunk(2, 1)[self.task], state

    rollouts = Rollouts(drift(), policy := Heads(3, 4))
    rollouts.play(3)
    policy.task = 1
    assert_plays_as_it_records(rollouts)
    assert rollouts.compiled


@slow
def test_a_state_in_an_object_runs_eagerly():
    class Counting(nn.Linear):
        def forward(self, x, state=None):
            state = state or types.SimpleNamespace(time=0)
            state.time += 1
            return super().forward(x) * (state.time < 5), state

    with pytest.warns(RuntimeWarning, match="its state holds a SimpleNamespace"):
        assert_plays_as_it_records(Rollouts(drift(), Counting(3, 2)))


@slow
@pytest.mark.parametrize(
    ("first", "reason", "expected"),
    [
        (collections.OrderedDict(v=2, p=1), "other types or static fields", 7),
        ({"v": 2, "p": 0.5}, "narrows a part of its state from float32 to int32", 6.5),
    ],
)
def test_a_simulator_whose_state_changes_its_form_runs_eagerly(first, reason, expected):
    def changing(key, state, action):
        return {"p": 3, "v": state["v"]}, jnp.ones(1), state["p"], False, {"a": jnp.uint32(1)}

    env = simulator((lambda key: (first, jnp.ones(1)), changing), max_steps=3)
    rollouts = Rollouts(env, nn.Linear(1, 1))
    with pytest.warns(RuntimeWarning, match=reason):
        assert rollouts.evaluate(1) == expected
    assert rollouts.record().extras["a"].tolist() == [[1, 1, 1]]
