"""Trains a policy for a Gymnasium environment by evolution strategies."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import itertools
import math
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from zogx._cli import control_settings, runs
from zogx._cli.control_settings import Settings
from zogx._cli.runs import UsageError
from zogx.integrations.gymnasium import Rollouts

_SECONDS_BETWEEN_CHECKPOINTS = 5
_FORMAT = 2  # examples/control.py of release 0.1 wrote the first, which has no number


def add_to(parser: argparse.ArgumentParser) -> None:
    control_settings.add_to(parser)
    runs.add_shared_options(parser)
    parser.add_argument("--play", action="store_true", help="run the policy that is saved in --out")
    parser.add_argument("--video", type=Path, help="with --play, record an episode to this .mp4")
    parser.set_defaults(run=run)


def _perceptron(sizes: list[int]) -> nn.Module:
    """Its last layer has no bias, and starts at zero. As a graph, it is saved with its own code."""
    graph = fx.Graph()
    params: dict[str, Tensor] = {}

    def parameter(value: Tensor) -> fx.Proxy:
        params[name := f"weight_{len(params)}"] = nn.Parameter(value)
        return fx.Proxy(graph.get_attr(name), x.tracer)

    x: Any = fx.Proxy(graph.placeholder("x"))
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        x = x @ parameter(torch.randn(inputs, outputs) / inputs**0.5)
        x = (x + parameter(torch.zeros(1, outputs))).tanh()
    graph.output((x @ parameter(torch.zeros(sizes[-2:]))).node)
    return fx.GraphModule(params, graph, "Perceptron")


@contextlib.contextmanager
def _as_usage_errors() -> Iterator[None]:
    import gymnasium

    try:
        yield
    except (gymnasium.error.Error, ValueError, TypeError, ImportError) as error:
        raise UsageError(str(error)) from None


def _policy(settings: Settings) -> nn.Module:
    import gymnasium

    from zogx.integrations import _spaces

    with gymnasium.make(settings.env) as env:
        shape = _spaces.observation_shape(env.observation_space)
        outputs = _spaces.output_size(env.action_space)
    if len(shape) != 1:
        raise UsageError(
            f"{settings.env} has observations of shape {list(shape)}, and this command takes"
            " vectors; use zogx.integrations.gymnasium.Rollouts with a policy of your own"
        )
    torch.manual_seed(settings.seed)
    return _perceptron([*shape, *settings.hidden, outputs])


def _saved_settings(saved: dict[str, Any], folder: Path) -> dict[str, Any]:
    if saved.get("format", 1) > _FORMAT:
        raise UsageError(f"a newer release wrote the checkpoint in {folder}; upgrade zogx")
    if not {"policy", "optimizer", "curve", "sums", "normalize"} <= set(saved):
        raise UsageError(f"the checkpoint in {folder} is not one of `zogx control`")
    if "settings" in saved:
        return saved["settings"]
    header, group = saved["optimizer"]["zogx"], saved["optimizer"]["param_groups"][0]
    return {
        "algorithm": "ars",
        "hidden": [weight.shape[1] for weight in saved["policy"][:-1:2]],
        "normalize": saved["normalize"],
        "seed": header["seed"],
        "alive_bonus": 0.0,
        "pairs": header["options"]["num_samples"],
        "top": header["options"]["top"],
        "sigma": group["sigma"],
    }


def _restore(saved: dict[str, Any], policy: nn.Module, rollouts: Rollouts) -> None:
    rollouts.load_state_dict({name: saved[name] for name in ("sums", "normalize")})
    params = list(policy.parameters())
    if [param.shape for param in params] != [weight.shape for weight in saved["policy"]]:
        raise UsageError("the checkpoint's policy is for another environment; check --out")
    for param, weight in zip(params, saved["policy"]):
        param.detach().copy_(weight)


def run(options: argparse.Namespace) -> int:
    runs.require("control", "gymnasium", "matplotlib", "tqdm")
    if options.video and not options.play:
        raise UsageError("--video records a saved policy; add --play")
    out = options.out or Path("out", f"{options.env}-{options.seed or 0}")
    saved = runs.load(out) if options.resume or options.play else None
    settings = control_settings.chosen(options, saved and _saved_settings(saved, out))
    device = runs.device_named(options.device)
    torch.set_num_threads(1)  # the policies are tiny
    with _as_usage_errors():
        policy = _policy(settings).to(device)
        rollouts = Rollouts(
            settings.env,
            policy,
            normalize=settings.normalize,
            episodes=settings.episodes,
            alive_bonus=settings.alive_bonus,
            shared_starts=settings.algorithm != "ars",  # ranks compare all members, not pairs
        )
        if saved:
            _restore(saved, policy, rollouts)
    with contextlib.closing(rollouts):
        if options.play:
            print(f"held-out return: {rollouts.evaluate():.1f}")
            if options.video:
                _record(settings.env, policy, rollouts, options.video)
        else:
            with runs.processes(device) as group:
                _train(settings, policy, rollouts, saved, out, group)
    return 0


def _train(
    settings: Settings,
    policy: nn.Module,
    rollouts: Rollouts,
    saved: dict[str, Any] | None,
    out: Path,
    group: Any,
) -> None:
    from tqdm import tqdm

    with _as_usage_errors():
        optimizer = settings.optimizer(policy.parameters(), group)
        if saved:
            optimizer.load_state_dict(saved["optimizer"])
    leads = group is None or group.rank() == 0
    curve = saved["curve"] if saved else []
    before = saved.get("before", math.nan) if saved else math.nan
    if leads and math.isnan(before):
        before = Rollouts(settings.env, _policy(settings)).evaluate()

    def checkpoint() -> dict[str, Any]:
        state = {"format": _FORMAT, "settings": dataclasses.asdict(settings), "before": before}
        state |= {"policy": [param.detach() for param in policy.parameters()], "curve": curve}
        return state | {"optimizer": optimizer.state_dict(), **rollouts.state_dict()}

    if leads and not saved:
        runs.set_aside(out)
        runs.save(out / runs.CHECKPOINT, checkpoint())
    done, saved_at = min(rollouts.steps, settings.steps), time.monotonic()
    with tqdm(total=settings.steps, initial=done, unit_scale=True, disable=not leads) as progress:
        while rollouts.steps < settings.steps:
            if "lr" in optimizer.param_groups[0]:
                optimizer.param_groups[0]["lr"] = settings.rate(rollouts.steps)
            steps, population = rollouts.steps, optimizer.ask()
            mean = optimizer.tell(rollouts(population)).item()
            length = (rollouts.steps - steps) / (len(population) * settings.episodes)
            curve.append((rollouts.steps, mean + settings.alive_bonus * length))
            progress.set_postfix_str(f"mean return {curve[-1][1]:.1f}", refresh=False)
            progress.update(min(rollouts.steps, settings.steps) - progress.n)
            if leads and time.monotonic() > saved_at + _SECONDS_BETWEEN_CHECKPOINTS:
                runs.save(out / runs.CHECKPOINT, checkpoint())
                saved_at = time.monotonic()
    if not leads:
        return
    runs.save(out / runs.CHECKPOINT, checkpoint())
    runs.save(out / "policy.pt", rollouts.export().cpu())
    after = rollouts.evaluate()
    print(f"held-out return: {after:.1f} ({before:.1f} before), {rollouts.steps} steps")
    print(f"policy: {out / 'policy.pt'}")
    metrics = {"before": {"return": before}, "after": {"return": after}}
    labels = {"xlabel": "steps", "ylabel": "the members' mean return", "title": settings.env}
    runs.report(out, {**metrics, "evaluations": rollouts.steps}, curve, **labels)


def _record(name: str, policy: nn.Module, trained: Rollouts, path: Path) -> None:
    import gymnasium

    runs.require("control", "moviepy")
    if path.suffix.lower() != ".mp4":
        raise UsageError(f"--video is {path}; give a name that ends in .mp4")

    def make(folder: str) -> Any:
        env = gymnasium.make(name, render_mode="rgb_array")
        return gymnasium.wrappers.RecordVideo(env, folder, lambda _: True, disable_logger=True)

    with tempfile.TemporaryDirectory() as scratch:
        try:
            filmed = Rollouts(functools.partial(make, f"{scratch}/video"), policy)
            filmed.load_state_dict(trained.state_dict())
            filmed.evaluate(episodes=1)
            filmed.close()
            (video,) = Path(scratch).glob("video/*.mp4")
        except Exception as error:  # each renderer has errors of its own
            raise UsageError(
                f"{name} could not be filmed ({error}). Without a display, MuJoCo needs"
                " MUJOCO_GL=egl or osmesa."
            ) from None
        with open(video, "rb") as source:
            runs.write(path, lambda file: shutil.copyfileobj(source, file))
    print(f"video: {path}")
