"""Trains a policy by evolution strategies, on a simulator or a Gymnasium environment."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from zogx._utils.torch_private import pytree
from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.control import Rollouts, command_log
from zogx.control.command_setup import (
    Settings,
    add_settings,
    given_settings,
    policy_for,
    title,
    with_defaults,
)
from zogx.control.command_source import Source, file_and_name, first_start

_CUDA = 2  # DLPack's number for a CUDA device
_SECONDS_BETWEEN_CHECKPOINTS = 5
_MOST_EPISODES, _AT_ONCE = 5000, 250  # held-out episodes in a score, and in one batch
_CHEAPER = 10  # a kernel plays this many times the steps, for a smaller standard error
# The first held-out episode on which the best policy is chosen. The reported ones come before it.
_FOR_CHOOSING = 500_000
# The policy is compared with the best one when the steps pass one of these times a power of ten.
_MARKS = 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 5, 6, 7, 8, 9
CHECKPOINT, POLICY = "checkpoint.pt", "policy.pt"
FORMAT = 4  # the first has no number
_FILES = CHECKPOINT, POLICY, "metrics.json", "curve.png", command_log.FOLDER


def add_to(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    runs.add_shared_options(parser)
    parser.add_argument(
        "--no-compile",
        dest="compile",
        action="store_false",
        help="run a simulator's step as plain torch, as a debugger needs, and not in a kernel",
    )
    parser.add_argument(
        "--report-to",
        choices=("tensorboard", "none"),
        help="log the returns, the lengths and the step's extras in --out",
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
    out = options.out or Path("out", f"{title(options.env)}-{options.seed or 0}")
    if options.resume and (out / command_log.FOLDER).is_dir():
        options.report_to = options.report_to or "tensorboard"
    if options.report_to == "tensorboard":
        runs.require("tensorboard", "tensorboard")
    with contextlib.nullcontext() if options.play else runs.locked(out):
        _run(options, out, load_checkpoint(out, options.play) if reads else None)
    return 0


def _run(options: argparse.Namespace, out: Path, saved: dict[str, Any] | None) -> None:
    given = given_settings(options, saved["settings"] if saved else {})
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares a GPU with torch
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
            restore(best_of(saved, policy, rollouts), policy, rollouts)
            seed = settings.seed if options.seed is None else options.seed
            print(f"held-out return: {reported(rollouts, seed, options.episodes)}")
            if options.onnx:
                _write_onnx(source, rollouts, device, options.onnx)
            if options.video:
                _record(source, policy, rollouts, settings, options.video)
        else:
            with runs.processes(device) as group:
                log = None
                if options.report_to == "tensorboard" and runs.leads():
                    log = stack.enter_context(contextlib.closing(command_log.Log(out)))
                Training(settings, policy, rollouts, saved, out, group, log).run()


def _prepared(
    source: Source, given: dict[str, Any], device: torch.device, compile: bool
) -> tuple[Settings, nn.Module, Rollouts]:
    """Sets up the run. The defaults depend on whether a kernel compiles, whose steps are cheap."""
    compile = compile and source.may_compile
    settings = with_defaults(given, source, compile)
    policy = policy_for(source, settings, device)
    rollouts = source.rollouts(policy, settings, compile)
    if not compile:
        if not source.is_mujoco:  # whose physics gets torch's number of threads
            torch.set_num_threads(1)  # the policies are tiny
        return settings, policy, rollouts
    for _ in range(2):  # a step that fills a cache is only compiled at the second call
        rollouts.play()
    if rollouts.compiled:
        return settings, policy, rollouts
    return _prepared(source, given, device, compile=False)


def _gains_from_a_gpu(source: Source) -> bool:
    """Returns False for an environment on the host, which would copy both ways at every step."""
    if (source.is_simulator and not source.is_stateful) or not torch.cuda.is_available():
        return source.is_simulator
    if source.is_stateful:
        arrays = pytree.tree_leaves(first_start(source.first, 2, torch.device("cpu"))[1])
    else:
        arrays = pytree.tree_leaves(source.first.reset()[0])
    return any(x.__dlpack_device__()[0] == _CUDA for x in arrays if hasattr(x, "__dlpack_device__"))


@contextlib.contextmanager
def _as_usage_errors(env: str) -> Iterator[None]:
    """Turns bad input into a `UsageError`, which names the line in the user's file."""
    try:
        with runs.naming_lines_of((file_and_name(env) or ("",))[0]):
            yield
    except Exception as error:
        gymnasium = sys.modules.get("gymnasium")
        gym_error = gymnasium.error.Error if gymnasium else ()
        if isinstance(error, (ValueError, TypeError, ImportError, gym_error)):
            raise UsageError(str(error)) from None
        raise


def _write_onnx(source: Source, rollouts: Rollouts, device: torch.device, path: Path) -> None:
    if source.is_simulator:
        observation = first_start(source.first, 2, device)[1]
    else:
        observation = source.spaces[0].sample()
    with tempfile.TemporaryDirectory() as scratch:
        rollouts.export().to_onnx(whole := Path(scratch, "policy.onnx"), observation)
        runs.write(path, lambda file: file.write(whole.read_bytes()))
    print(f"ONNX: {path}")


def _record(
    source: Source, policy: nn.Module, trained: Rollouts, settings: Settings, path: Path
) -> None:
    if source.is_simulator or source.rows or not (make := source.make):
        raise UsageError("--video needs an id, or a function that makes one Gymnasium environment")
    if path.suffix.lower() != ".mp4":
        raise UsageError(f"--video is {path}; give a name that ends in .mp4")
    runs.require("control", "moviepy")
    from gymnasium.wrappers import RecordVideo

    from zogx.control.environments import simulator_for

    with tempfile.TemporaryDirectory() as scratch:

        def recorded() -> Any:
            env = make(render_mode="rgb_array")
            return RecordVideo(env, f"{scratch}/video", lambda _: True, disable_logger=True)

        try:
            filmed = Rollouts(simulator_for(recorded), policy, max_steps=settings.max_steps)
            with contextlib.closing(filmed):
                filmed.load_state_dict(trained.state_dict())
                filmed.evaluate(episodes=1)
            video = max(Path(scratch).glob("video/*.mp4"))  # loading began an episode too
        except Exception as error:  # each renderer raises other errors
            raise UsageError(
                f"{settings.env} could not be filmed ({error}). Without a display, MuJoCo needs"
                " MUJOCO_GL=egl or osmesa."
            ) from None
        with open(video, "rb") as film:
            runs.write(path, lambda file: shutil.copyfileobj(film, file))
    print(f"video: {path}")


class Training:
    """Runs the generations of a run. Only rank 0 plays held-out episodes and writes files."""

    def __init__(
        self,
        settings: Settings,
        policy: nn.Module,
        rollouts: Rollouts,
        saved: dict[str, Any] | None,
        out: Path,
        group: Any,
        log: command_log.Log | None = None,
    ) -> None:
        """Takes the untrained policy, which it scores before it loads `saved`."""
        self._settings, self._out, self._log = settings, out, log
        self._policy, self._rollouts = policy, rollouts
        self._optimizer = settings.optimizer(policy.parameters(), group)
        self._is_main = group is None or group.rank() == 0
        self._is_new = not saved
        self._curve: list[tuple[int, float]] = saved["curve"] if saved else []
        self._best: dict[str, Any] | None = None
        self._failed = 0  # members
        self._failures_in_a_row = 0  # counts generations with no finite mean
        if self._is_main:
            self._before = reported(rollouts, settings.seed)
            self._best = best_of(saved, policy, rollouts) if saved else None
        if saved:
            restore(saved, policy, rollouts)
            self._optimizer.load_state_dict(saved["optimizer"])

    def run(self) -> None:
        from tqdm import tqdm

        total, rollouts = self._settings.steps, self._rollouts
        done, saved_at = min(rollouts.steps, total), -float("inf")
        shown: dict[str, Any] = {"unit_scale": True, "disable": not self._is_main}
        shown["mininterval"] = 0.1 if sys.stderr.isatty() else 10  # a log gets each redraw
        with tqdm(total=total, initial=done, **shown) as progress:
            while rollouts.steps < total:
                self._generation()
                if self._best:  # the members' returns vary too much with their starts
                    best = f"best held-out return {self._best['rank'][1]:.4g}"
                    progress.set_postfix_str(best, refresh=False)
                progress.update(min(rollouts.steps, total) - progress.n)
                if self._is_main and time.monotonic() > saved_at + _SECONDS_BETWEEN_CHECKPOINTS:
                    self._save()
                    saved_at = time.monotonic()
        if self._is_main:
            chosen = self._compare_with_best()
            self._save()
            self._report(chosen)

    def _generation(self) -> None:
        settings, rollouts, optimizer = self._settings, self._rollouts, self._optimizer
        if "lr" in optimizer.param_groups[0]:
            optimizer.param_groups[0]["lr"] = settings.rate(rollouts.steps)
        steps, population = rollouts.steps, optimizer.ask()
        returns = rollouts(population)
        self._failed += int(returns.isnan().sum())
        mean = optimizer.tell(returns).item()
        if math.isfinite(mean):  # members that start alike may all fail at once
            length = (rollouts.steps - steps) / (len(population) * settings.episodes)
            self._curve.append((rollouts.steps, mean + settings.alive_bonus * length))
            if self._log and rollouts.last:
                figures = command_log.means_of(rollouts.last)
                self._log.add(rollouts.steps, {"train/return": self._curve[-1][1], **figures})
        self._failures_in_a_row = 0 if math.isfinite(mean) else self._failures_in_a_row + 1
        if self._failures_in_a_row == 20:
            raise UsageError(
                "for 20 generations, each member had a reward or an observation that is not finite;"
                " mend the environment, or lower --sigma"
            )
        if self._is_main and is_due(steps, rollouts.steps):
            self._compare_with_best()

    def _compare_with_best(self) -> dict[str, Any]:
        self._best = better(self._best, self._policy, self._rollouts)
        if self._log:
            self._log.add(self._rollouts.steps, {"held_out/best_return": self._best["rank"][1]})
        return self._best

    def _save(self) -> None:
        state = {
            "format": FORMAT,
            "settings": dataclasses.asdict(self._settings),
            "policy": [param.detach() for param in self._policy.parameters()],
            "optimizer": self._optimizer.state_dict(),
            "rollouts": self._rollouts.state_dict(),
            "best": self._best and {name: self._best[name] for name in ("policy", "rollouts")},
            "curve": self._curve,
        }
        # An earlier run's files are only renamed once the new checkpoint is on the disk.
        before_saving = set_aside if self._is_new else None
        runs.save(self._out / CHECKPOINT, state, before_saving)
        self._is_new = False
        if self._log:
            self._log.write()

    def _report(self, best: dict[str, Any]) -> None:
        policy, rollouts, steps = self._policy, self._rollouts, self._rollouts.steps
        restore(best, policy, rollouts)
        runs.save(self._out / POLICY, rollouts.export().cpu())
        before, after = self._before, reported(rollouts, self._settings.seed)
        print(f"held-out return: {after}, {before.number(before.mean)} before")
        print(f"policy: {self._out / POLICY} (the best, from step {rollouts.steps})")
        if self._failed:
            print(f"{self._failed} member(s) met a value that is not finite, and ranked worst")
        metrics = {"before": before.metrics(), "after": after.metrics()}
        metrics |= {"evaluations": steps, "best_at": rollouts.steps}  # type: ignore[dict-item]
        labels = {"xlabel": "steps", "ylabel": "the members' mean return"}
        runs.report(self._out, metrics, self._curve, title=title(self._settings.env), **labels)


class Score(NamedTuple):
    """A policy's mean return on held-out episodes."""

    mean: float
    standard_error: float
    episodes: int
    failed: int  # further episodes, in which a reward or an observation was not finite

    def number(self, value: float) -> str:
        return f"{value:.{1 if abs(self.mean) >= 5 else 3}f}"

    def __str__(self) -> str:
        error, left_out = self.number(self.standard_error), f", and {self.failed} not finite"
        details = f"standard error {error}, {self.episodes} episodes{left_out * bool(self.failed)}"
        return f"{self.number(self.mean)} ({details})"

    def metrics(self) -> dict[str, Any]:
        mean, *others = self
        return {"return": mean, **dict(zip(self._fields[1:], others))}


def _score(rollouts: Rollouts, first: int, least: int, most: int, steps: int) -> Score:
    """Plays `least` to `most` episodes, until they add up to `steps`: short ones are noisy."""
    returns: list[float] = []
    steps *= _CHEAPER if rollouts.compiled else 1
    taken, count = 0, least
    while count > 0:
        new, lengths = rollouts.play(min(count, _AT_ONCE), first + len(returns))
        returns += new.tolist()
        taken += int(lengths.sum())
        count = min(max(least, steps * len(returns) // taken), most) - len(returns)
    finite = torch.tensor([x for x in returns if math.isfinite(x)], dtype=torch.float64)
    error = finite.std().item() / len(finite) ** 0.5 if len(finite) > 1 else 0.0
    return Score(finite.mean().item(), error, len(finite), len(returns) - len(finite))


def reported(rollouts: Rollouts, seed: int, episodes: int | None = None) -> Score:
    """Returns the score that is printed, from other episodes than those that choose the best."""
    first = seed * _MOST_EPISODES % (_FOR_CHOOSING - _MOST_EPISODES)
    score = _score(rollouts, first, episodes or 20, episodes or _MOST_EPISODES, 20_000)
    if not score.episodes:
        raise UsageError(
            "each held-out episode had a reward or an observation that is not finite; mend the"
            " environment"
        )
    return score


def is_due(before: int, after: int) -> bool:
    """Returns whether the steps passed a mark. A resumed run has the marks of a whole one."""
    marks = (mark * 10**power for power in range(len(str(after))) for mark in _MARKS)
    return any(before < mark <= after for mark in marks)


def better(best: dict[str, Any] | None, policy: nn.Module, rollouts: Rollouts) -> dict[str, Any]:
    """Returns the better of `best` and the present policy, with its normaliser and its rank."""
    score = _score(rollouts, _FOR_CHOOSING, 10, _MOST_EPISODES, 5_000)
    rank = [score.episodes / (score.episodes + score.failed), score.mean if score.episodes else 0]
    if best and best["rank"] > rank:
        return best
    weights = [param.detach().to("cpu", copy=True) for param in policy.parameters()]
    return {"rank": rank, "policy": weights, "rollouts": rollouts.state_dict()}


def best_of(saved: dict[str, Any], policy: nn.Module, rollouts: Rollouts) -> dict[str, Any]:
    """Scores a checkpoint's candidates again, since the environment may have been edited."""
    best = None
    for candidate in saved["candidates"]:
        restore(candidate, policy, rollouts)
        best = better(best, policy, rollouts)
    assert best
    return best


def load_checkpoint(folder: Path, to_play: bool) -> dict[str, Any]:
    """Reads a checkpoint into the present format. "format" keeps the number that it had."""
    path = folder / CHECKPOINT
    if not path.exists():
        raise UsageError(
            f"there is no checkpoint in {folder}; this needs the run's {CHECKPOINT}, so train"
            " first, or give its --out"
        )
    try:
        runs.check_archive(path)
        saved = dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception:  # damaged bytes raise nearly anything
        saved = {}
    if (number := saved.setdefault("format", 1)) > FORMAT:
        raise UsageError(f"a newer release wrote the checkpoint in {folder}; upgrade zogx")
    entries = ("rollouts", "best", "settings") if number >= 3 else ("sums", "normalize")
    if not {"policy", "optimizer", "curve", *entries} <= set(saved):
        raise UsageError(f"{path} is damaged, or no checkpoint of `zogx control`")
    if number == 1:
        saved["settings"] = _settings_of_format_1(saved)
    if number < 3:
        saved["rollouts"] = {name: saved.pop(name) for name in ("sums", "normalize")}
        saved["settings"] |= {"affine": False, "vectorize": False}
        saved["settings"]["shared_starts"] = saved["settings"]["algorithm"] != "ars"
    # The policies that may be the best. Before format 4, "best" left the last one out. So does a
    # stopped run's, but a resume leaves it out too, so as to choose as a whole run would.
    saved["candidates"] = [saved["best"]] if saved.get("best") else []
    is_stopped = number >= 4 and saved["rollouts"]["steps"] < saved["settings"]["steps"]
    if number < 4 or not saved["candidates"] or (to_play and is_stopped):
        saved["candidates"].append(saved)
    return saved


def _settings_of_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    header, group = saved["optimizer"]["zogx"], saved["optimizer"]["param_groups"][0]
    return {
        "algorithm": "ars",
        "hidden": [weight.shape[1] for weight in saved["policy"][:-1:2]],
        "normalize": saved["normalize"],
        "seed": header["seed"],
        "alive_bonus": 0.0,
        "episodes": 1,
        "pairs": header["options"]["num_samples"],
        "top": header["options"]["top"],
        "sigma": group["sigma"],
    }


def restore(saved: dict[str, Any], policy: nn.Module, rollouts: Rollouts) -> None:
    """Loads the weights and the normaliser of a checkpoint, or of one of its candidates."""
    rollouts.load_state_dict(saved["rollouts"])
    params = list(policy.parameters())
    if [param.shape for param in params] != [weight.shape for weight in saved["policy"]]:
        raise UsageError("the checkpoint's policy is for another environment; check --out")
    for param, weight in zip(params, saved["policy"]):
        param.detach().copy_(weight)


def set_aside(folder: Path) -> None:
    """Gives an earlier run's files one number, so that none stays beside the new run's.

    The checkpoint goes last. Until then a run that is killed can still be resumed.
    """
    present = [folder / name for name in reversed(_FILES) if (folder / name).exists()]

    def numbered(path: Path, number: int) -> Path:
        return path.with_stem(f"{path.stem}-{number}")

    taken = (
        any(numbered(folder / name, n).exists() for name in _FILES) for n in itertools.count(1)
    )
    number = next(n for n, is_taken in enumerate(taken, 1) if not is_taken)
    for path in present:
        try:
            path.rename(numbered(path, number))
        except OSError as error:
            raise UsageError(f"cannot rename {path} ({error}); change --out") from None
    if present:
        names = ", ".join(numbered(path, number).name for path in reversed(present))
        print(f"an earlier run's files in {folder} are now {names}")
