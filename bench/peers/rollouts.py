"""A whole generation in one `jax.jit`: ask, every episode by `lax.scan`, and tell."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench.harness import Run

SIGMA, RATE = 0.1, 0.01


class Job(NamedTuple):
    simulator: Callable[[Any], tuple[Any, Any]]  # from the array library to (start, step)
    draws: int  # normal numbers that a start takes
    widths: tuple[int, ...]
    starts: int
    steps: int
    activation: str = "tanh"
    last_scale: float = 1.0  # multiplies the last layer's first weights


def _returns_of(job: Job, seed: int = 0) -> tuple[Any, Callable[..., Any]]:
    """The first weights, and what gives a population's returns. All members share their starts."""
    import jax
    import jax.numpy as jnp

    start, step = job.simulator(jnp)
    sizes = list(zip(job.widths, job.widths[1:]))
    chooser = np.random.default_rng(seed)  # JAX would compile a draw for each shape
    scales = [*[1.0] * (len(sizes) - 1), job.last_scale]
    first = [
        (np.float32(chooser.normal(0, scale / (3 * n) ** 0.5, (n, m))), np.zeros(m, np.float32))
        for (n, m), scale in zip(sizes, scales)
    ]

    def of_member(layers: Any, draws: Any) -> Any:
        def advance(carry: Any, _: None) -> Any:
            state, x, alive, total = carry
            for matrix, bias in layers[:-1]:
                x = getattr(jax.nn, job.activation)(x @ matrix + bias)
            state, x, reward, done = step(state, x @ layers[-1][0] + layers[-1][1])
            return (state, x, alive & ~done, total + jnp.where(alive, reward, 0)), None

        carry = *start(draws), jnp.ones(job.starts, bool), jnp.zeros(job.starts)
        return jax.lax.scan(advance, carry, length=job.steps)[0][3].mean()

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


def _open_es(job: Job, members: int, sigma: float, rate: Any, seed: int) -> tuple[Any, Any, Any]:
    """Returns a generation, its first state, and what reads the weights from a state."""
    import jax
    import optax
    from evosax.algorithms import Open_ES

    first, returns = _returns_of(job, seed)
    schedule = optax.constant_schedule(np.float32(sigma))
    strategy = Open_ES(members, first, optimizer=optax.adam(rate), std_schedule=schedule)
    settings = strategy.default_params

    def generation(state: Any, key: Any) -> Any:
        key, asking, playing, telling = jax.random.split(key, 4)
        population, state = strategy.ask(asking, state, settings)
        losses = -returns(population, playing)
        return strategy.tell(telling, population, losses, state, settings)[0], key

    # Some of its numbers begin with weak types, for which a generation would be compiled twice.
    state = jax.tree.map(np.asarray, strategy.init(jax.random.key(seed), first, settings))
    return generation, state, strategy.get_mean


def evosax(job: Job, members: int) -> Run:
    return repeated(*_open_es(job, members, SIGMA, RATE, 0)[:2])


def evosax_training(job: Job, members: int, sigma: float, rate: Any, seed: int) -> Iterator[Any]:
    """After each generation, yields a function that gives each layer's matrix and bias."""
    import jax

    generation, state, weights_of = _open_es(job, members, sigma, rate, seed)
    generation, key = jax.jit(generation), jax.random.key(seed)
    while True:
        state, key = jax.block_until_ready(generation(state, key))
        yield partial(weights_of, state)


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
