"""Trains a policy by evolution strategies, on a simulator or a Gymnasium environment."""

from __future__ import annotations

import argparse
import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zogx._utils.torch_private import pytree
from zogx.cli import folders, runs
from zogx.cli.runs import UsageError
from zogx.control import Rollouts
from zogx.control import gymnasium as adapter
from zogx.control.command import checkpoints, scores
from zogx.control.command import settings as flags
from zogx.control.command.environments import Source
from zogx.control.command.policy import first_start, policy_for
from zogx.control.command.training import Training

_CUDA = 2  # DLPack's number for that kind of device


def add_to(parser: argparse.ArgumentParser) -> None:
    flags.add_to(parser)
    runs.add_shared_options(parser)
    parser.add_argument(
        "--no-compile",
        dest="compile",
        action="store_false",
        help="run a simulator's step as plain torch, as a debugger needs, and not in a kernel",
    )
    parser.add_argument("--play", action="store_true", help="run the policy that is saved in --out")
    parser.add_argument("--video", type=Path, help="with --play, record an episode to this .mp4")
    parser.add_argument("--onnx", type=Path, help="with --play, write the policy to this ONNX file")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    runs.require("control", "matplotlib", "tqdm")
    if (options.video or options.onnx) and not options.play:
        raise UsageError("--video and --onnx are for a saved policy; add --play")
    if options.onnx:
        runs.require("onnx", "onnxscript")
    reads = options.resume or options.play
    if not (options.env or (reads and options.out)):
        raise UsageError("name an environment, such as CartPole-v1, swingup or FILE.py:NAME")
    out = options.out or Path("out", f"{flags.title(options.env)}-{options.seed or 0}")
    with contextlib.nullcontext() if options.play else folders.locked(out):
        _run(options, out, checkpoints.load(out) if reads else None)
    return 0


def _run(options: argparse.Namespace, out: Path, saved: dict[str, Any] | None) -> None:
    given = flags.given(options, saved["settings"] if saved else {})
    device = None if options.device is None else runs.device_named(options.device)
    if device is None:  # it depends on the environment, whose file may make tensors on "cuda"
        runs.prefer_own_gpu()

    with _as_usage_errors(given["env"]), contextlib.ExitStack() as stack:
        source = Source(given["env"], given.get("env_kwargs", {}))
        stack.callback(source.close)
        device = device or runs.device_named(None if _gains_from_a_gpu(source) else "cpu")
        if saved and saved["format"] < 3 and not source.first.spec.max_episode_steps:
            given.setdefault("max_steps", 1000)  # where those releases cut an episode
        settings, policy, rollouts = _prepared(source, given, device, options.compile)
        stack.callback(rollouts.close)
        if saved and options.play:
            checkpoints.restore(scores.best_of(saved, policy, rollouts), policy, rollouts)
            seed = settings.seed if options.seed is None else options.seed
            print(f"held-out return: {scores.reported(rollouts, seed, options.episodes)}")
            if options.onnx:
                _write_onnx(source, rollouts, device, options.onnx)
            if options.video:
                _record(source, policy, rollouts, settings, options.video)
        else:
            with runs.processes(device) as group:
                Training(settings, policy, rollouts, saved, out, group).run()


def _prepared(
    source: Source, given: dict[str, Any], device: torch.device, compile: bool
) -> tuple[flags.Settings, nn.Module, Rollouts]:
    """A kernel's steps are far cheaper, so the defaults depend on whether there can be one."""
    compile = compile and source.is_simulator
    settings = flags.completed(given, source.is_simulator, compile, source.rows)
    policy = policy_for(source, settings, device)
    rollouts = source.rollouts(policy, settings, compile)
    if not compile:
        torch.set_num_threads(1)  # the policies are tiny
        return settings, policy, rollouts
    for _ in range(2):  # a step that fills a cache is only compiled at the second call
        rollouts.play()
    if rollouts.compiled:
        return settings, policy, rollouts
    return _prepared(source, given, device, compile=False)


def _gains_from_a_gpu(source: Source) -> bool:
    """Returns False for an environment on the host, which would copy both ways at every step."""
    if source.is_simulator or not torch.cuda.is_available():
        return source.is_simulator
    arrays = pytree.tree_leaves(source.first.reset()[0])
    return any(x.__dlpack_device__()[0] == _CUDA for x in arrays if hasattr(x, "__dlpack_device__"))


@contextlib.contextmanager
def _as_usage_errors(env: str) -> Iterator[None]:
    """An error in the user's file is named with its line."""
    try:
        with runs.naming_lines_of((flags.file_and_name(env) or ("",))[0]):
            yield
    except Exception as error:
        gymnasium = sys.modules.get("gymnasium")
        theirs = gymnasium.error.Error if gymnasium else ()
        if isinstance(error, (ValueError, TypeError, ImportError, theirs)):
            raise UsageError(str(error)) from None
        raise


def _write_onnx(source: Source, rollouts: Rollouts, device: torch.device, path: Path) -> None:
    if source.is_simulator:
        observation = first_start(source.first, 2, device)[1]
    else:
        observation = source.spaces[0].sample()
    with tempfile.TemporaryDirectory() as scratch:
        rollouts.export().to_onnx(whole := Path(scratch, "policy.onnx"), observation)
        folders.write(path, lambda file: file.write(whole.read_bytes()))
    print(f"ONNX: {path}")


def _record(
    source: Source, policy: nn.Module, trained: Rollouts, settings: flags.Settings, path: Path
) -> None:
    if source.is_simulator or source.rows or not (make := source.make):
        raise UsageError("--video needs an id, or a function that makes one Gymnasium environment")
    if path.suffix.lower() != ".mp4":
        raise UsageError(f"--video is {path}; give a name that ends in .mp4")
    runs.require("control", "moviepy")
    from gymnasium.wrappers import RecordVideo

    with tempfile.TemporaryDirectory() as scratch:

        def recorded() -> Any:
            env = make(render_mode="rgb_array")
            return RecordVideo(env, f"{scratch}/video", lambda _: True, disable_logger=True)

        try:
            filmed = adapter.Rollouts(recorded, policy, max_steps=settings.max_steps)
            with contextlib.closing(filmed):
                filmed.load_state_dict(trained.state_dict())
                filmed.evaluate(episodes=1)
            video = max(Path(scratch).glob("video/*.mp4"))  # loading began an episode too
        except Exception as error:  # each renderer has errors of its own
            raise UsageError(
                f"{settings.env} could not be filmed ({error}). Without a display, MuJoCo needs"
                " MUJOCO_GL=egl or osmesa."
            ) from None
        with open(video, "rb") as film:
            folders.write(path, lambda file: shutil.copyfileobj(film, file))
    print(f"video: {path}")
