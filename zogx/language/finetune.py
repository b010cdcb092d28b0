"""`zogx finetune`: trains, evaluates on held-out rows, and keeps the best model."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import io
import math
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn

from zogx._utils import shards
from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.language import run_folder
from zogx.language.command_trainers import Rewarded, Supervised
from zogx.language.losses import Scorer
from zogx.language.reward_files import load_rewards
from zogx.language.run_folder import MODEL, Metrics, Progress, described
from zogx.language.scoring import SAMPLES
from zogx.language.settings import Settings, settings_from
from zogx.language.task import Task, load_task
from zogx.population.sharded import reshard


def run(options: argparse.Namespace) -> int:
    out = options.out or Path("out", "finetune")
    quiet = contextlib.nullcontext() if runs.leads() else contextlib.redirect_stdout(io.StringIO())
    with runs.locked(out), quiet:
        if options.resume:
            saved = run_folder.read_record(out)
        else:
            saved = run_folder.unfinished_record(out, settings_from(options, {}))
        settings = settings_from(options, saved)
        device = runs.device_named(options.device)
        if device.index and "LOCAL_RANK" not in os.environ:  # the Trainer always takes the first
            raise UsageError(
                f"for --device {device}, set CUDA_VISIBLE_DEVICES={device.index} instead"
            )
        with runs.processes(device) as group:
            if settings.fsdp and group is None:
                raise UsageError("--fsdp needs several processes; launch with torchrun -m zogx")
            _train(settings, saved, out, device)
    return 0


def _train(settings: Settings, saved: dict[str, Any], out: Path, device: torch.device) -> None:
    """Trains to the last step. `saved` is the record of the run to resume, if there is one."""
    reward = load_rewards(settings.reward) if settings.reward else None
    _check_logger(settings.report_to)
    task = load_task(settings, saved)
    held_out = len(task.held_out) + len(task.test)
    print(f"{len(task.training):,} rows to train on, and {held_out:,} held out")
    progress = Progress(out, settings, task)
    done, checkpoint = progress.resume(saved) if saved else (0, None)
    if dist.is_initialized():  # all have read the folder before any writes to it
        dist.barrier()
    make_trainer = functools.partial(_make_trainer, task, reward, out, device)
    # A reward may depend on any file, and release 0.2 encoded some rows in another way.
    if progress.best and (reward or saved["rows"][:2] != progress.checksums[:2]):
        _measure_again(progress, settings, task, make_trainer, out / MODEL)

    trainer = make_trainer(settings)  # raises if the base model is another
    progress.renew_card()
    watcher = Watcher(progress, trainer, task)
    try:
        if not progress.curve:
            watcher.evaluate(0)
        if done < settings.steps:
            progress.write()
            trainer.train(checkpoint and str(checkpoint))
    except pickle.UnpicklingError:
        raise UsageError(
            f"{checkpoint} holds a pickle that could run code, and zogx does not write such files;"
            " restore it from a copy, or start a run with another --out"
        ) from None
    except DivergedError as error:
        if not progress.best:
            raise UsageError(f"the model fails before any training: {error}") from None
        fix = "a lower --lr, or none" if settings.lr else "a low --lr of your own, and its --method"
        raise UsageError(
            f"the run diverged: {error}. The best model, of step {progress.best['step']}, is in"
            f" {out / MODEL}. Start again with {fix}."
        ) from None
    finally:
        if runs.leads() and progress.best and progress.curve:
            progress.report(watcher.evaluations)
    if not progress.best["step"]:
        has_tied = reward and trainer.has_only_tied()
        advice = "give partial credit" if has_tied else "try more --steps, or more data"
        print(f"training did not improve on the model; {advice}")
    print(f"best, of step {progress.best['step']}: {described(progress.best)}")
    print(progress.summary())
    print(f"model: {out / MODEL}")
    print(f"to use it: zogx predict {out} --data FILE")


def _check_logger(name: str | None) -> None:
    names = [] if name in (None, "none") else [name]
    try:
        for logger in transformers.integrations.get_reporting_integration_callbacks(names):
            logger()
    except (ValueError, RuntimeError, ImportError) as error:
        raise UsageError(f"--report-to {name}: {error}") from None


def _measure_again(
    progress: Progress, settings: Settings, task: Task, make_trainer: Any, best_model: Path
) -> None:
    """Scores the best model and the first one again, and clears the curve if either differs."""

    def again(point: Metrics, tuned: Path | None) -> Metrics:
        trainer = make_trainer(dataclasses.replace(settings, report_to=None), tuned)
        trainer.state.global_step = point["step"]  # a reward may read it
        kept = {name: point[name] for name in ("step", "evaluations")}
        return kept | trainer.measure(task.held_out) | _tested(trainer, task)

    best = again(progress.best, best_model)
    if best != progress.best or any(again(first, None) != first for first in progress.curve[:1]):
        print(
            "the held-out figures have changed, so the baseline is measured again; a copy of the"
            f" best model so far is in {progress.start_anew(best)}"
        )


def _tested(trainer: Any, task: Task) -> Metrics:
    return {"test": trainer.measure(task.test, is_test=True)} if task.test else {}


def _make_trainer(
    task: Task,
    reward: Any,
    out: Path,
    device: torch.device,
    settings: Settings,
    tuned: Path | None = None,
) -> Any:
    """Loads the model, from the folder `tuned` if that is given, and returns its trainer."""
    keywords: dict[str, Any] = {"num_samples": settings.pairs} if settings.pairs else {}
    if settings.lr:
        is_guided = settings.method == "guided"
        keywords |= {"lr": settings.lr} if is_guided else {"sigma": settings.sigma or 1e-3}
    trained, plain = task.model.loaded(device, tuned)
    args = _arguments(settings, out, device)
    args.use_cache = getattr(plain.config, "use_cache", False)  # the Trainer writes it to the model
    shared = {"model": trained, "args": args, "train_dataset": task.training, "zogx_args": keywords}
    trainer: Any
    if reward:
        shared["processing_class"] = task.model.encoder.tokenizer
        shared |= {"max_new_tokens": settings.new_tokens, "stop_strings": settings.stop}
        shared |= {"reward_weights": settings.reward_weights, "anchor": settings.anchor}
        trainer = Rewarded(reward_funcs=reward, **shared)
        trainer.reward_names = settings.reward
        if task.layout.is_of_release_0_3:  # its recorded rewards depend on the batches' rounding
            trainer.generator.reuses_cache = False
        else:
            trainer.args.per_device_eval_batch_size *= SAMPLES
        trainer.state.max_steps = settings.steps  # for a reward that reads it before training
    else:
        scorer = Scorer(plain, task.choices, task.model.encoder.longest)
        trainer = Supervised(data_collator=scorer.collate, method=settings.method, **shared)
        trainer.scorer = scorer
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _arguments(settings: Settings, out: Path, device: torch.device) -> OnOneDevice:
    """Returns the Trainer's arguments. Without --lr, the rate decays to 0 over the last half."""
    schedule: dict[str, Any] = {"learning_rate": settings.lr, "lr_scheduler_type": "constant"}
    if not settings.lr:
        decay = {"num_decay_steps": settings.steps // 2, "decay_type": "linear"}
        schedule = {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": decay}
    return OnOneDevice(
        str(out),
        max_steps=settings.steps,
        per_device_train_batch_size=settings.batch,
        per_device_eval_batch_size=settings.batch,
        gradient_accumulation_steps=settings.accumulate,
        seed=settings.seed,
        use_cpu=device.type == "cpu",
        remove_unused_columns=False,
        max_grad_norm=0,
        logging_strategy="steps" if settings.report_to else "no",
        logging_steps=1,
        save_strategy="no",
        report_to=settings.report_to or "none",
        disable_tqdm=True,
        **schedule,
    )


class OnOneDevice(transformers.TrainingArguments):
    """Keeps transformers from spreading a batch over all GPUs. Checkpoints name this class."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


class Watcher(transformers.TrainerCallback):
    """Counts the passes, and ten times in a run evaluates and asks for a checkpoint."""

    def __init__(self, progress: Progress, trainer: Any, task: Task) -> None:
        self._progress, self._trainer, self._task = progress, trainer, task
        self.evaluations = progress.curve[-1]["evaluations"] if progress.curve else 0
        trainer.on_passes = self._count
        trainer.add_callback(self)
        some = task.training[:: len(task.training) // 32 + 1]
        loss = None if isinstance(trainer, Rewarded) else lambda: trainer.measure(some)["loss"]
        self._check_divergence = DivergenceCheck(trainer.model, loss)

    def _count(self, passes: int) -> None:
        self.evaluations += passes
        if not self._trainer.state.global_step:
            runs.print_progress("forward passes before the first step", self.evaluations)

    def evaluate(self, step: int) -> None:
        trainer = self._trainer
        metrics = trainer.measure(self._task.held_out)
        print(f"held out, step {step}: {described(metrics)}")
        if trainer.args.report_to and not isinstance(trainer, Rewarded):  # evaluate() has logged
            trainer.log({f"eval_{name}": value for name, value in metrics.items()})
        self._check_divergence(next(iter(self._progress.curve), metrics), metrics)
        point = {"step": step, "evaluations": self.evaluations, **metrics}
        if not self._progress.curve or self._progress.is_best(point):
            point |= _tested(trainer, self._task)
        self._progress.add(point, trainer.model)
        if isinstance(trainer, Rewarded):
            self._progress.keep_completions(step, trainer.show())

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step > self._progress.curve[-1]["step"]:  # its figures have been dropped
            self.evaluate(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, steps = state.global_step, state.max_steps
        runs.print_progress("step", step, steps)
        if step % max(math.ceil(steps / 10), 5) == 0 or step == steps:
            should_log = control.should_log  # logging the held-out figures clears this
            self.evaluate(step)
            control.should_log, control.should_save = should_log, True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.accelerator.wait_for_everyone()
        self._progress.keep_only(state.global_step)


class DivergedError(Exception):
    """Training has diverged. The message says which figure shows it."""


def _is_far_above(first: float, loss: float) -> bool:
    return not loss <= 1.25 * first + 0.2


class DivergenceCheck:
    """Compares the losses and the size of the weights with what they were before training.

    A held-out loss that rises alone only shows overfitting. So `training_loss` returns the loss on
    some fixed training rows, if the task has one.
    """

    def __init__(self, model: nn.Module, training_loss: Callable[[], float] | None) -> None:
        reshard(model.modules())
        # Not detached: a kept view of a parameter makes memory="inference" check every operator.
        self._params = [param for param in model.parameters() if param.requires_grad]
        self._training_loss = training_loss
        self._first_size = self._size()
        self._first_loss = training_loss() if training_loss else 0.0

    @torch.no_grad()
    def _size(self) -> float:
        """Returns the root mean square of the trained weights."""
        norms = (shards.whole(torch.linalg.vector_norm(param)).item() for param in self._params)
        return math.hypot(*norms) / math.sqrt(sum(param.numel() for param in self._params))

    def __call__(self, first: Metrics, now: Metrics) -> None:
        """Raises if the run has diverged, given the first and the latest held-out metrics."""
        change = f"the held-out loss went from {first['loss']:.3g} to {now['loss']:.3g}"
        if not math.isfinite(now["loss"]):
            raise DivergedError(change)
        if self._training_loss and _is_far_above(first["loss"], now["loss"]):  # noqa: SIM102
            if _is_far_above(self._first_loss, self._training_loss()):
                raise DivergedError(change)
        # A ruined model may guess evenly, which can score as well as it did before training.
        if not (size := self._size()) <= 3 * self._first_size + 1:
            raise DivergedError(f"the weights grew from about {self._first_size:.2g} to {size:.2g}")
