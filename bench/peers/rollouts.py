"""A whole generation in one `jax.jit`: ask, every episode by `lax.scan`, and tell."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:  # so that a process that only runs JAX does not import torch
    from bench.harness import Run

SIGMA, RATE = 0.1, 0.01


class Job(NamedTuple):
    simulator: Callable[[Any], tuple[Any, Any]]  # from the array library to (start, step)
    draws: int  # normal numbers that a start takes
    widths: tuple[int, ...]
    starts: int
    ticks: int


def _returns_of(job: Job, seed: int = 0) -> tuple[Any, Callable[..., Any]]:
    """The first weights, and what gives a population's returns. All members share their starts."""
    import jax
    import jax.numpy as jnp

    start, step = job.simulator(jnp)
    sizes = list(zip(job.widths, job.widths[1:]))
    keys = jax.random.split(jax.random.key(seed + 1), len(sizes))
    first = [
        (jax.random.normal(k, s) / (3 * s[0]) ** 0.5, jnp.zeros(s[1])) for k, s in zip(keys, sizes)
    ]

    def of_member(layers: Any, draws: Any) -> Any:
        def tick(carry: Any, _: None) -> Any:
            state, x, alive, total = carry
            for matrix, bias in layers[:-1]:
                x = jnp.tanh(x @ matrix + bias)
            state, x, reward, done = step(state, x @ layers[-1][0] + layers[-1][1])
            return (state, x, alive & ~done, total + jnp.where(alive, reward, 0)), None

        carry = *start(draws), jnp.ones(job.starts, bool), jnp.zeros(job.starts)
        return jax.lax.scan(tick, carry, length=job.ticks)[0][3].mean()

    def returns(population: Any, key: Any) -> Any:
        draws = jax.random.normal(key, (job.draws, job.starts))
        return jax.vmap(of_member, (0, None))(population, draws)

    return first, returns


def repeated(generation: Callable[..., Any], state: Any) -> Run:
    import jax

    carry, jitted = (state, jax.random.key(0)), jax.jit(generation)

    def run() -> None:
        nonlocal carry
        carry = jax.block_until_ready(jitted(*carry))

    return run


def _open_es(job: Job, members: int, sigma: float, rate: float, seed: int) -> tuple[Any, Any, Any]:
    """Returns a generation, its first state, and what reads the weights from a state."""
    import jax
    import optax
    from evosax.algorithms import Open_ES

    first, returns = _returns_of(job, seed)
    schedule = optax.constant_schedule(sigma)
    strategy = Open_ES(members, first, optimizer=optax.adam(rate), std_schedule=schedule)
    settings = strategy.default_params

    def generation(state: Any, key: Any) -> Any:
        key, asking, playing, telling = jax.random.split(key, 4)
        population, state = strategy.ask(asking, state, settings)
        losses = -returns(population, playing)
        return strategy.tell(telling, population, losses, state, settings)[0], key

    return generation, strategy.init(jax.random.key(seed), first, settings), strategy.get_mean


def evosax(job: Job, members: int) -> Run:
    return repeated(*_open_es(job, members, SIGMA, RATE, 0)[:2])


def evosax_trained(
    job: Job, members: int, generations: int, sigma: float, rate: float, seed: int, episodes: int
) -> float:
    """Trains a policy, and returns its mean return in so many new episodes."""
    import jax

    generation, state, weights_of = _open_es(job, members, sigma, rate, seed)
    generation, key = jax.jit(generation), jax.random.key(seed)
    for _ in range(generations):
        state, key = generation(state, key)
    alone = jax.tree.map(lambda weight: weight[None], weights_of(state))
    return float(_returns_of(job._replace(starts=episodes))[1](alone, key)[0])


def plain_jax(job: Job, members: int) -> Run:
    """The same with mirrored noise, centred ranks and Adam written out, where evosax is missing."""
    import jax
    import jax.numpy as jnp
    from jax.flatten_util import ravel_pytree

    first, returns = _returns_of(job)
    centre, unravel = ravel_pytree(first)

    def generation(state: Any, key: Any) -> Any:
        centre, mean, square, count = state
        key, asking, playing = jax.random.split(key, 3)
        half = jax.random.normal(asking, (members // 2, len(centre)))
        noise = jnp.concatenate([half, -half])
        found = returns(jax.vmap(unravel)(centre + SIGMA * noise), playing)
        gradient = (found.argsort().argsort() / (members - 1) - 0.5) @ noise / (members * SIGMA)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        change = mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
        return (centre + RATE * change, mean, square, count + 1), key

    return repeated(generation, (centre, 0 * centre, 0 * centre, jnp.ones((), centre.dtype)))
