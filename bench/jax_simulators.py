"""A whole generation on gymnax and on MuJoCo Playground, against evosax in one `jax.jit`.

zogx stops once all episodes have ended, and the peer does not. So these environments never end an
episode early, and a generation of zogx's that takes fewer steps than the peer's is a failure.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

import zogx
from bench.harness import Case, Config, Run, Setup
from bench.peers.rollouts import RATE, SIGMA, repeated
from zogx.control import Rollouts
from zogx.integrations.jax import simulator

EVOSAX, WITH_RESETS = "evosax Open_ES", "evosax, with gymnax's resets"
_TARGET = 0.9


class Job(NamedTuple):
    library: str
    name: str
    hidden: tuple[int, ...]
    members: int
    episodes: int
    steps: int
    channels: int = 0  # of a first 3 x 3 convolution, for an image

    def environment(self) -> Any:
        if self.library == "gymnax":
            import gymnax

            return gymnax.make(self.name)
        from mujoco_playground import registry

        return registry.load(self.name, config_overrides={"impl": "jax"})

    def widths(self, shape: tuple[int, ...], actions: int) -> list[int]:
        """Returns the widths of the linear layers, for observations of this shape."""
        pixels = math.prod(size - 2 for size in shape[:2])
        return [self.channels * pixels or shape[0], *self.hidden, actions]


class _ChannelsFirst(nn.Module):
    def forward(self, x: Any) -> Any:
        return x.permute(0, 3, 1, 2)


def ours(job: Job, **options: Any) -> Setup:
    def setup(config: Config) -> Run:
        env = simulator(job.environment(), max_steps=job.steps)
        shape, layers = env.codec.observations.shape, list[nn.Module]()
        assert env.actions
        if job.channels:
            layers += (
                _ChannelsFirst(),
                nn.Conv2d(shape[2], job.channels, 3),
                nn.Tanh(),
                nn.Flatten(),
            )
        for sizes in itertools.pairwise(job.widths(shape, env.actions)):
            layers += nn.Linear(*sizes), nn.Tanh()
        policy = nn.Sequential(*layers[:-1]).to(config.device)
        rollouts = Rollouts(env, policy, episodes=job.episodes, **options)
        settings: dict[str, Any] = {"sigma": SIGMA, "num_samples": config.size(job.members // 2)}
        optimizer = zogx.optim.Adam(
            policy.parameters(), RATE, maximize=True, shaping="rank", **settings
        )

        def run() -> None:
            optimizer.tell(rollouts(optimizer.ask()))
            if not (
                rollouts.compiled and rollouts.last and rollouts.last.lengths.max() == job.steps
            ):
                raise RuntimeError("the episodes ran eagerly, or all of them ended early")

        return run

    return setup


def _functions(job: Job, resets: bool) -> tuple[Any, Any, int]:
    """Returns `reset` and `step` for one row, as the peer's user would write them, and a width."""
    if job.library == "Playground":
        env = job.environment()

        def reset(key: Any) -> Any:
            state = env.reset(key)
            return state.obs, state

        def step(key: Any, state: Any, outputs: Any) -> Any:
            state = env.step(state, outputs.clip(-1, 1))
            return state.obs, state, state.reward, state.done > 0

        return reset, step, env.action_size

    env, params = job.environment()
    space = env.action_space(params)

    def gymnax_step(key: Any, state: Any, outputs: Any) -> Any:
        action = outputs.argmax() if hasattr(space, "n") else outputs.clip(space.low, space.high)
        return (env.step if resets else env.step_env)(key, state, action, params)[:4]

    return lambda key: env.reset(key, params), gymnax_step, env.num_actions


def evosax(job: Job, resets: bool = False) -> Setup:
    """All members share their keys, as in evosax's own problems, and nothing is normalised.

    Those problems call gymnax's `step`, which also resets. Without `resets`, the peer leaves that
    out, as zogx does.
    """

    def setup(config: Config) -> Run:
        import jax
        import jax.numpy as jnp
        import optax
        from evosax.algorithms import Open_ES

        if config.device.type == "cuda" and jax.default_backend() != "gpu":
            raise ImportError("this JAX does not run on the GPU")
        reset, step, actions = _functions(job, resets)
        shape = jax.eval_shape(reset, jax.random.key(0))[0].shape
        sizes: list[Any] = [(3, 3, shape[2], job.channels)] if job.channels else []
        sizes += itertools.pairwise(job.widths(shape, actions))
        first = [
            (jax.random.normal(key, size) / (3 * math.prod(size[:-1])) ** 0.5, jnp.zeros(size[-1]))
            for key, size in zip(jax.random.split(jax.random.key(1), len(sizes)), sizes)
        ]

        def policy(layers: Any, x: Any) -> Any:
            if job.channels:
                (kernel, bias), *layers = layers
                axes = "NHWC", "HWIO", "NHWC"
                x = jax.lax.conv_general_dilated(x[None], kernel, (1, 1), "VALID", None, None, axes)
                x = jnp.tanh(x + bias).reshape(-1)
            for matrix, bias in layers[:-1]:
                x = jnp.tanh(x @ matrix + bias)
            return x @ layers[-1][0] + layers[-1][1]

        def episode(layers: Any, key: Any) -> Any:
            def one_step(carry: Any, key: Any) -> Any:
                x, state, alive, total = carry
                x, state, reward, done = step(key, state, policy(layers, x))
                return (x, state, alive & ~done, total + jnp.where(alive, reward, 0)), None

            keys = jax.random.split(key, job.steps + 1)
            carry = *reset(keys[0]), jnp.array(True), jnp.zeros(())
            return jax.lax.scan(one_step, carry, keys[1:])[0][3]

        members, schedule = 2 * config.size(job.members // 2), optax.constant_schedule(SIGMA)
        strategy = Open_ES(members, first, optimizer=optax.adam(RATE), std_schedule=schedule)
        settings = strategy.default_params

        def generation(state: Any, key: Any) -> Any:
            key, asking, playing, telling = jax.random.split(key, 4)
            population, state = strategy.ask(asking, state, settings)
            keys = jax.random.split(playing, job.episodes)
            returns = jax.vmap(jax.vmap(episode, (None, 0)), (0, None))(population, keys)
            return strategy.tell(telling, population, -returns.mean(1), state, settings)[0], key

        return repeated(generation, strategy.init(jax.random.key(0), first, settings))

    return setup


JOBS = (
    Job("gymnax", "Pendulum-v1", (32,), members=512, episodes=1, steps=200),
    Job("gymnax", "Pendulum-v1", (32, 32), members=512, episodes=4, steps=200),
    Job("gymnax", "Reacher-misc", (64, 64), members=256, episodes=2, steps=100),
    Job("gymnax", "Freeway-MinAtar", (32,), members=64, episodes=1, steps=100, channels=8),
    Job("Playground", "CartpoleSwingup", (32, 32), members=256, episodes=1, steps=200),
    Job("Playground", "CheetahRun", (64, 64), members=32, episodes=1, steps=50),
    # The same two, with episodes of the length that Playground gives them.
    Job("Playground", "CartpoleSwingup", (32, 32), members=256, episodes=1, steps=1000),
    Job("Playground", "CheetahRun", (64, 64), members=32, episodes=1, steps=1000),
)


def cases(gpu: bool) -> Iterator[Case]:
    for job in JOBS:
        job = job._replace(members=16 * job.members) if gpu else job
        hidden = "-".join(map(str, job.hidden))
        name = f"{job.library}, {job.name}, {hidden}, {job.members:,} members x {job.episodes}"
        name += f", {job.steps:,} steps"
        peers, targets = {EVOSAX: evosax(job)}, {EVOSAX: _TARGET}
        others = {WITH_RESETS: evosax(job, resets=True)} if job.library == "gymnax" else {}
        equal = ours(job, normalize=False, shared_starts=True)
        yield Case(f"{name}, equal work", equal, peers | others, targets, threads=1)
        yield Case(f"{name}, the defaults", ours(job), peers, dict(targets), threads=1)
