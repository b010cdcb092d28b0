"""A whole generation in one `jax.jit`: ask, every episode by `lax.scan`, and tell."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench.harness import Run

SIGMA, RATE = 0.1, 0.01
Layers = list[tuple[Any, Any]]  # each one's matrix of [inputs, outputs], and its bias


class Job(NamedTuple):
    simulator: Callable[[Any], tuple[Any, Any]]  # from the array library to (start, step)
    draws: int  # normal numbers that a start takes
    widths: tuple[int, ...]
    starts: int
    steps: int
    activation: str = "tanh"


def _first_weights(job: Job) -> Layers:
    chooser = np.random.default_rng(0)
    return [
        (chooser.standard_normal((n, m), np.float32) / (3 * n) ** 0.5, np.zeros(m, np.float32))
        for n, m in itertools.pairwise(job.widths)
    ]


def _play(job: Job, population: Any, key: Any, scaling: Any = None) -> tuple[Any, Any]:
    """Returns the members' returns, and the sums of their observations' powers 0, 1 and 2.

    All members share their starts. `scaling` is a mean and a deviation for the observations.
    Without it, there are no sums either.
    """
    import jax
    import jax.numpy as jnp

    start, step = job.simulator(jnp)
    draws = jax.random.normal(key, (job.draws, job.starts))

    def of_member(layers: Layers) -> Any:
        def advance(carry: Any, _: None) -> Any:
            state, x, alive, total, sums = carry
            if scaling:
                powers = alive[:, None], jnp.where(alive[:, None], x, 0)
                sums = tuple(map(jnp.add, sums, (*powers, powers[1] ** 2)))
                x = (x - scaling[0]) / scaling[1]
            for matrix, bias in layers[:-1]:
                x = getattr(jax.nn, job.activation)(x @ matrix + bias)
            state, x, reward, done = step(state, x @ layers[-1][0] + layers[-1][1])
            return (state, x, alive & ~done, total + jnp.where(alive, reward, 0), sums), None

        state, x = start(draws)
        zeros = (jnp.zeros_like(x[:, :1]), jnp.zeros_like(x), jnp.zeros_like(x)) if scaling else ()
        carry = state, x, jnp.ones(job.starts, bool), jnp.zeros(job.starts), zeros
        *_, total, sums = jax.lax.scan(advance, carry, length=job.steps)[0]
        return total.mean(), sums

    returns, sums = jax.vmap(of_member)(population)
    return returns, [part.sum((0, 1)) for part in sums]


def repeated(generation: Callable[..., Any], state: Any) -> Run:
    import jax

    carry, jitted = (state, jax.random.key(0)), jax.jit(generation)

    def run() -> None:
        nonlocal carry
        carry = jax.block_until_ready(jitted(*carry))

    return run


def _scaling(sums: Any) -> Any:
    if not sums:
        return None
    count, total, squares = sums
    return total / count, (squares / count - (total / count) ** 2) ** 0.5


def _open_es(
    job: Job, first: Layers, members: int, sigma: float, rate: Any, normalize: bool
) -> tuple[Any, Any, Any]:
    """Returns a generation, its first state, and what reads the policy from a state."""
    import jax
    import optax
    from evosax.algorithms import Open_ES

    # If a weak type in the state changed, the generation would be compiled twice.
    schedule = optax.constant_schedule(np.float32(sigma))
    strategy = Open_ES(members, first, optimizer=optax.adam(rate), std_schedule=schedule)
    settings = strategy.default_params
    state = jax.tree.map(np.asarray, strategy.init(jax.random.key(0), first, settings))
    ones = np.ones(job.widths[0], np.float32)
    sums = [ones[:1], 0 * ones, ones] if normalize else []

    def generation(carry: Any, key: Any) -> Any:
        state, sums = carry
        key, asking, playing, telling = jax.random.split(key, 4)
        population, state = strategy.ask(asking, state, settings)
        returns, more = _play(job, population, playing, _scaling(sums))
        state = strategy.tell(telling, population, -returns, state, settings)[0]
        return (state, [old + new for old, new in zip(sums, more)]), key

    return generation, (state, sums), lambda at: (strategy.get_mean(at[0]), _scaling(at[1]))


def evosax(job: Job, members: int) -> Run:
    return repeated(*_open_es(job, _first_weights(job), members, SIGMA, RATE, normalize=False)[:2])


def evosax_training(
    job: Job, first: Layers, members: int, sigma: float, rate: Any, seed: int
) -> Iterator[Any]:
    """After each generation, yields a function that gives the layers and their input's scaling."""
    import jax

    generation, state, policy_of = _open_es(job, first, members, sigma, rate, normalize=True)
    generation, key = jax.jit(generation), jax.random.key(seed)
    while True:
        state, key = jax.block_until_ready(generation(state, key))
        yield partial(policy_of, state)


def plain_jax(job: Job, members: int) -> Run:
    """The same with mirrored noise, centred ranks and Adam written out, where evosax is missing."""
    import jax
    import jax.numpy as jnp
    from jax.flatten_util import ravel_pytree

    centre, unravel = ravel_pytree(_first_weights(job))

    def generation(state: Any, key: Any) -> Any:
        centre, mean, square, count = state
        key, asking, playing = jax.random.split(key, 3)
        half = jax.random.normal(asking, (members // 2, len(centre)))
        noise = jnp.concatenate([half, -half])
        found = _play(job, jax.vmap(unravel)(centre + SIGMA * noise), playing)[0]
        gradient = (found.argsort().argsort() / (members - 1) - 0.5) @ noise / (members * SIGMA)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        change = mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
        return (centre + RATE * change, mean, square, count + 1), key

    return repeated(generation, (centre, 0 * centre, 0 * centre, jnp.ones((), centre.dtype)))
