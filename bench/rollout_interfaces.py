"""What a matrix of weights, extras and a stateful simulator cost, beside the plainest way."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bench import simulators
from bench.harness import Case, Config, Run, Setup
from bench.peers.rollouts import Job
from bench.rollouts import SWINGUP, learner, scaled_members
from zogx.control import Rollouts, Simulator

POPULATION, OWN_LOOP = "a population", "its own loop"
DRONE = Job(simulators.drone, 6, (6, 64, 64, 2), starts=1, steps=240)


def _playing(job: Job, members: int, compile: bool, way: str) -> Setup:
    """Plays the same members in each way. No episode ends early, so all take the same steps."""

    def setup(config: Config) -> Run:
        start, plain_step = job.simulator(torch)

        def step(state: Any, action: Tensor) -> tuple[Any, ...]:
            state, observation, reward, _ = plain_step(state, action)
            result = state, observation, reward, reward > torch.inf
            if way != "extras":
                return result
            x, position = observation[:, 0], observation[:, :2]
            return *result, {"energy": action.square().sum(1), "x": x, "position": position}

        simulator = Simulator(lambda count: start(torch.randn(job.draws, count)), step)
        torch.manual_seed(0)
        policy, optimizer = learner(job.widths, scaled_members(members, config), config.device)
        options: dict[str, Any] = {"episodes": job.starts, "max_steps": job.steps}
        rollouts = Rollouts(simulator, policy, shared_starts=True, compile=compile, **options)
        rollouts(given := optimizer.ask())
        if way == "matrix":  # in float64 on the host, as pyribs and pycma give it
            given = torch.cat([x.flatten(1) for x in given.stack()], 1).double().numpy(force=True)
        return lambda: rollouts(given)

    return setup


Stateful = tuple[Callable[[int], Any], Callable[[Any, Tensor], Any], tuple[int, ...]]


def _vmas(rows: int, device: torch.device) -> Stateful:
    import vmas

    env = vmas.make_env("navigation", num_envs=rows, n_agents=2, device=device, clamp_actions=True)

    def step(state: None, action: Tensor) -> tuple[Any, ...]:
        observations, rewards, done, _ = env.step(action.unbind(1))
        return None, torch.stack(observations, 1), sum(rewards), done

    def reset(count: int) -> tuple[None, Tensor]:
        return None, torch.stack(env.reset(seed=0), 1)

    return reset, step, (env.observation_space[0].shape[0], 32, 2)


def _held_drone(rows: int, device: torch.device) -> Stateful:
    """A simulator whose step is so cheap that the loop around it shows."""
    start, plain_step = simulators.drone(torch)

    def step(state: Any, action: Tensor) -> tuple[Any, ...]:
        state, observation, reward, _ = plain_step(state, action)
        return state, observation, reward, reward > torch.inf

    return lambda count: start(torch.randn(6, count, device=device)), step, (6, 32, 2)


def _stateful(make: Callable[..., Stateful], members: int, steps: int, by_hand: bool) -> Setup:
    """Both sides run all members as one batch, and keep the observations' mean and deviation."""

    def setup(config: Config) -> Run:
        rows = scaled_members(members, config)
        reset, step, widths = make(rows, config.device)
        policy, optimizer = learner(widths, rows, config.device)
        population = optimizer.ask()
        if not by_hand:
            simulator = Simulator(reset, step, stateful=True, capacity=rows, max_steps=steps)
            rollouts = Rollouts(simulator, policy)
            return lambda: rollouts(population)

        def play(shift: Any = 0, scale: Any = 1) -> tuple[Tensor, Tensor]:
            state, observation = reset(rows)
            alive = torch.ones(rows, dtype=torch.bool, device=config.device)
            returns = count = total = squares = observation.new_zeros(())
            with population.members():
                for _ in range(steps):
                    seen = observation * alive.view(-1, *[1] * (observation.ndim - 1))
                    count, total, squares = count + alive, total + seen, squares + seen * seen
                    action = policy((observation - shift) * scale)
                    state, observation, reward, done = step(state, action)
                    returns, alive = returns + reward * alive, alive & ~done
                    if not alive.any():
                        break
            mean = torch.sum(total, 0) / torch.sum(count)
            return mean, (torch.sum(squares, 0) / torch.sum(count) - mean**2 + 1e-4).rsqrt()

        scaling = play()
        return lambda: play(*scaling)

    return setup


def cases(gpu: bool) -> Iterator[Case]:
    if gpu:
        return
    jobs = ("swing-up", SWINGUP), ("drone", DRONE)
    for way, (label, job), compile in itertools.product(("matrix", "extras"), jobs, (True, False)):
        own, other = (_playing(job, 512, compile, x) for x in (way, "population"))
        name = f"{way}, {label}, 512 members x {job.starts}, {'kernel' if compile else 'eager'}"
        yield Case(name, own, {POPULATION: other}, {POPULATION: 1 / 1.2}, threads=1)
    for label, make, members, steps in (
        ("VMAS navigation", _vmas, 64, 50),
        ("VMAS navigation", _vmas, 1024, 50),
        ("drone", _held_drone, 64, 240),
        ("drone", _held_drone, 4096, 240),
    ):
        own, other = (_stateful(make, members, steps, by_hand) for by_hand in (False, True))
        name = f"stateful, {label} x {members:,}"
        yield Case(name, own, {OWN_LOOP: other}, {OWN_LOOP: 1 / 1.1}, threads=1)
