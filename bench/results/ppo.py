"""zogx beside PPO and evosax, on one core: the seconds to the same return, and the last return."""

from __future__ import annotations

import copy
import functools
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import resource
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

import zogx
from bench import simulators
from bench.peers import rollouts as peers
from examples import legged
from zogx.control import Rollouts, Simulator, swingup

CHOSEN = Path(__file__).with_name("ppo.json")  # bench.results.ppo_search writes it
EVOSAX = "evosax"
Settings = dict[str, Any]
Curve = list[tuple[float, float]]  # seconds, and the held-out return
Training = Iterator[Callable[[], nn.Module]]  # after each update, a function that gives the policy


def users(name: str) -> Simulator:
    return importlib.import_module(f"tests.control.users.{name}").simulator


class Task(NamedTuple):
    simulator: Callable[[], Simulator]
    observations: int
    seconds: float  # for which each side trains
    reward_size: float = 1.0  # about what a good policy gets in a step
    options: int | None = None  # of each choice, if the actions are discrete
    held_out: int = 1000  # episodes in a score
    gap: float = 0.05  # the fewest seconds between two scores
    is_mujoco: bool = False
    trials: int = 16  # the search's short runs, for each side
    finalists: int = 3  # how many of their settings get full runs
    for_jax: peers.Job | None = None  # the same physics, for evosax

    @property
    def contenders(self) -> list[str]:
        return [who for who in CONTENDERS if who != EVOSAX or self.for_jax]


JAX_SWINGUP = peers.Job(functools.partial(simulators.swingup, end=2.4), 4, (), 0, steps=240)
TASKS = {
    "swingup": Task(swingup, 5, seconds=20, for_jax=JAX_SWINGUP),
    "quadrotor": Task(functools.partial(users, "quadrotor"), 12, seconds=20),
    "warehouse": Task(functools.partial(users, "inventory"), 22, 20, reward_size=30, options=5),
    "legged": Task(
        legged.simulator,
        legged.OBSERVATIONS,
        seconds=40,
        held_out=20,
        gap=0.5,
        is_mujoco=True,
        trials=8,
        finalists=2,
    ),
}


def new_policy(widths: list[Any], settings: Settings) -> nn.Sequential:
    activation = {"tanh": nn.Tanh, "relu": nn.ReLU}[settings["activation"]]
    layers = [x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), activation())]
    policy = nn.Sequential(*layers[:-1])
    with torch.no_grad():  # as for PPO
        for param in policy[-1].parameters():
            param.mul_(0.01)
    return policy


def ours(task: Task, settings: Settings) -> Training:
    simulator = task.simulator()
    policy = new_policy([task.observations, *settings["hidden"], simulator.actions], settings)
    rollouts = Rollouts(
        simulator,
        policy,
        episodes=settings["episodes"],
        max_steps=settings.get("max_steps"),
        shared_starts=True,
        compile=not task.is_mujoco,
    )
    search = {"sigma": settings["sigma"], "num_samples": settings["pairs"], "shaping": "rank"}
    optimizer = zogx.optim.Adam(policy.parameters(), settings["lr"], maximize=True, **search)
    for generation in itertools.count():
        slowing = 1 + generation / settings["halve_at"]
        optimizer.param_groups[0]["lr"] = settings["lr"] / slowing
        optimizer.tell(rollouts(optimizer.ask()))
        yield lambda: nn.Sequential(rollouts.export())  # the kernel takes no policy with reset()


def environments_for(task: Task, count: int) -> Any:
    from bench.peers import ppo

    if task.is_mujoco:
        return ppo.MuJoCoEnvironments(legged, ("xpos", "xmat", "site_xpos"), count)
    return ppo.TorchEnvironments(task.simulator(), count)


def theirs(task: Task, settings: Settings) -> Training:
    from bench.peers import ppo

    settings = dict(settings)
    environments = environments_for(task, settings.pop("environments"))
    yield from ppo.train(environments, task.options, task.reward_size, task.seconds, **settings)


def evosax(task: Task, settings: Settings) -> Training:
    """Runs the algorithm of `ours`, from its first weights and with a normaliser, in `jax.jit`."""
    assert task.for_jax
    widths: Any = [task.observations, *settings["hidden"], task.simulator().actions]
    policy = new_policy(widths, settings)
    layers: Any = policy[::2]
    first = [(x.weight.T.detach().numpy().copy(), x.bias.detach().numpy().copy()) for x in layers]
    job = task.for_jax._replace(
        widths=widths, starts=settings["episodes"], activation=settings["activation"]
    )

    def rate(generation: Any) -> Any:
        return settings["lr"] / (1 + generation / settings["halve_at"])

    def in_torch(trained: Callable[[], Any]) -> nn.Module:
        arrays, (mean, deviation) = trained()
        (matrix, bias), *others = arrays  # the first layer takes in the scaling
        arrays = [(matrix / deviation[:, None], bias - mean / deviation @ matrix), *others]
        for layer, (matrix, bias) in zip(layers, arrays):
            weights = {"weight": matrix.T, "bias": bias}
            layer.load_state_dict({k: torch.from_dlpack(v) for k, v in weights.items()})
        return policy

    members, seed = 2 * settings["pairs"], torch.initial_seed()
    for trained in peers.evosax_training(job, first, members, settings["sigma"], rate, seed):
        yield functools.partial(in_torch, trained)


CONTENDERS = {"zogx": ours, "PPO": theirs, EVOSAX: evosax}


def cpu_seconds() -> float:
    """Returns the processor time of this process and of its children, such as the compiler."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def copies_on_the_way(
    training: Training, seconds: float, gap: float
) -> list[tuple[float, nn.Module]]:
    """Trains for `seconds`, and copies the policy whenever the time has grown by 3% and by `gap`.

    The clock stops for the copying.
    """
    copies: list[tuple[float, nn.Module]] = []
    spent = due = 0.0
    while spent < seconds:
        start = cpu_seconds()
        policy = next(training)
        spent += cpu_seconds() - start
        if spent >= min(due, seconds):
            copies.append((spent, copy.deepcopy(policy())))
            due = max(1.03 * spent, spent + gap)
    return copies


def scores(task: Task, policies: list[nn.Module]) -> list[float]:
    """Returns the mean held-out return of each of some policies that differ only in their state."""
    player = copy.deepcopy(policies[0])
    rollouts = Rollouts(task.simulator(), player, normalize=False, compile=not task.is_mujoco)
    found = []
    for policy in policies:
        player.load_state_dict(policy.state_dict())
        found.append(rollouts.evaluate(task.held_out))
    return found


def _curve(name: str, who: str, settings: Settings, seed: int, seconds: float) -> Curve:
    warnings.filterwarnings("error", "compile=True is ignored")
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # JAX has no setting for its threads
    if who == EVOSAX:  # this starts JAX's threads, which would not survive a fork
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        importlib.import_module("evosax.algorithms")
    gc.collect()  # a forked process would copy its parent's objects while the clock runs
    torch.manual_seed(seed)
    # A short run is the beginning of a full one, with the same schedule for PPO.
    task = TASKS[name]._replace(seconds=max(seconds, TASKS[name].seconds))
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, ZOGX_CACHE=cache):
        copies = copies_on_the_way(CONTENDERS[who](task, settings), seconds, task.gap)
    times, policies = zip(*copies)
    return list(zip(times, scores(task, list(policies))))


def curve(name: str, who: str, settings: Settings, seed: int, seconds: float) -> Curve:
    """Trains and scores in a new process, which has done the imports and nothing else."""
    context = multiprocessing.get_context("forkserver")
    # torch's optimizers would import its compiler when they are first used.
    context.set_forkserver_preload([__name__, "bench.peers.ppo", "torch._dynamo"])
    with context.Pool(1) as pool:
        return pool.apply(_curve, (name, who, settings, seed, seconds))


def seconds_to(target: float, points: Curve) -> float | None:
    return next((seconds for seconds, value in points if value >= target), None)


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    """ZOGX_RUNS may name some of the tasks, by commas."""
    named = os.environ.get("ZOGX_RUNS", "").split(",")
    chosen = json.loads(CHOSEN.read_text())
    for name in [name for name in TASKS if name in named] or TASKS:
        target, seconds = chosen[name]["target"], scale * TASKS[name].seconds
        for seed, who in itertools.product(seeds, TASKS[name].contenders):
            points = curve(name, who, chosen[name]["settings"][who], seed, seconds)
            yield {
                "task": name,
                "who": who,
                "seed": seed,
                "target": target,
                "seconds to the target": seconds_to(target, points),
                "seconds of the first update": points[0][0],
                "seconds in all": points[-1][0],
                "return at the end": points[-1][1],
                "curve": points,
            }
