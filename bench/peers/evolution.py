"""A generation of other evolution strategies: ask, the population in memory, and tell."""

from __future__ import annotations

import torch
from torch import Tensor

from bench.harness import Run


def evotorch_pgpe(center: Tensor, losses: Tensor, adapts: bool = False) -> Run:
    """Its class, which reuses the population's memory. With Adam and a fixed sigma, or ClipUp."""
    import logging

    import evotorch

    logging.getLogger("evotorch").setLevel(logging.ERROR)
    problem = evotorch.Problem(
        "min", lambda _: losses, solution_length=len(center), initial_bounds=(-1, 1),
        vectorized=True, device=center.device, store_solution_stats=False,
    )  # fmt: skip
    searcher = evotorch.algorithms.PGPE(
        problem, popsize=len(losses), center_learning_rate=0.01, stdev_learning_rate=0.1 * adapts,
        stdev_init=0.1, optimizer="clipup" if adapts else "adam", center_init=center,
    )  # fmt: skip
    searcher.step()  # the first one only asks
    return searcher.step


def evosax(name: str, center: Tensor, losses: Tensor) -> Run:
    import jax
    import optax
    from evosax import algorithms

    mean, fitness = (jax.numpy.asarray(t.cpu().numpy()) for t in (center, losses))
    strategy = getattr(algorithms, name)(len(losses), mean, optimizer=optax.adam(0.01))
    settings, key = strategy.default_params, jax.random.key(0)
    state = strategy.init(key, mean, settings)
    # Apart, or the compiler could drop a population that no objective reads.
    ask, tell = jax.jit(strategy.ask), jax.jit(strategy.tell)

    def run() -> None:
        nonlocal state
        population, state = ask(key, state, settings)
        state, _ = jax.block_until_ready(tell(key, population, fitness, state, settings))

    return run


def plain_generation(center: Tensor, losses: Tensor) -> Run:
    """Mirrored members, centred ranks and torch's Adam, as one would write them."""
    optimizer, members, sigma = torch.optim.Adam([center], 0.01), len(losses), 0.1

    def run() -> Tensor:
        noise = torch.randn(members // 2, len(center), device=center.device)
        population = center.add(torch.cat([noise, -noise]), alpha=sigma)
        plus, minus = (losses.argsort().argsort() / (members - 1) - 0.5).chunk(2)
        center.grad = (plus - minus) @ noise / (members * sigma)
        optimizer.step()
        return population

    return run
