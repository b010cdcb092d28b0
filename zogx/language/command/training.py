"""The command's trainers. Unlike its other modules, this one imports transformers at once."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from zogx.cli import folders, runs
from zogx.cli.runs import UsageError
from zogx.integrations.transformers import RewardTrainer, Trainer
from zogx.language.command import rewards, stored
from zogx.language.command.batches import with_fewer_targets
from zogx.language.command.divergence import DivergenceCheck
from zogx.language.command.labels import UNSCORED
from zogx.language.command.progress import Metrics, Progress, described
from zogx.language.command.scoring import Scorer
from zogx.language.command.settings import Settings
from zogx.language.command.task import Task

_NOISE = {"distribution": "rademacher", "nonfinite": "skip"}


class OnOneDevice(transformers.TrainingArguments):
    """transformers would spread each batch over all GPUs."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


class _Counting(Trainer):
    """An evaluation is one batch under one set of weights, whether scored or completed."""

    evaluations: float = 0
    has_only_tied = False
    # A loss that is not finite skips its step, and the next evaluation says if the run is lost.
    _GUIDED_DEFAULTS: Mapping[str, Any] = {"nonfinite": "skip"}

    def _count(self) -> None:
        self.evaluations += 1
        if not self.state.global_step:
            runs.tick("forward passes before the first step", self.evaluations)

    def _calibrate_on(self, loss: Callable[[], Any], **keywords: Any) -> Any:
        def counted() -> Any:
            self._count()
            return loss()

        print("calibrating the noise, which takes some dozens of forward passes")
        return super()._calibrate_on(counted, **keywords)

    def _guided_optimizer(self) -> Any:
        try:
            return super()._guided_optimizer()
        except ValueError as error:
            raise UsageError(f"--method guided does not suit this model: {error}") from None

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with folders.writing(Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")):
            super()._save_checkpoint(*args, **kwargs)

    def _member_losses(self, population: Any, *args: Any) -> Tensor:
        self.evaluations += len(population)
        return super()._member_losses(population, *args)


class _Supervised(_Counting):
    scorer: Scorer
    _DEFAULTS: Mapping[str, Any] = {**Trainer._DEFAULTS, **_NOISE}

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        return self.scorer.loss(inputs) * inputs["weight"]

    def get_batch_samples(self, *args: Any) -> tuple[list[Any], None]:
        """Weighs the micro-batches, so that each token of a step counts alike."""
        batches, _ = super().get_batch_samples(*args)
        total = sum(len(batch["places"]) for batch in batches)
        return [{**b, "weight": len(batches) * len(b["places"]) / total} for b in batches], None

    def _guided_part(self, model: Any, inputs: Any, items: Any, parts: int) -> tuple[Any, Tensor]:
        """Scores only as many tokens as the step can use, since each costs a row of logits."""
        most = max(self._max_positions // (parts * self.args.world_size), 1)
        batch = with_fewer_targets(inputs, most, self.args.seed + self.state.global_step)

        def loss() -> Tensor:
            self._count()
            return self.scorer.loss(batch, for_guided=True) * (inputs["weight"] / parts)

        return loss, batch["targets"] != UNSCORED

    def measure(self, rows: list[Tensor]) -> Metrics:
        return self.scorer.evaluate(rows, self.args.per_device_eval_batch_size)


class _Rewarded(_Counting, RewardTrainer):
    _DEFAULTS: Mapping[str, Any] = {**RewardTrainer._DEFAULTS, **_NOISE}

    reward_name: str

    @property
    def has_only_tied(self) -> bool:  # type: ignore[override]
        return bool(self._tied_steps)

    def _rewards_of(self, rows: list[Any], completions: list[list[int]]) -> Tensor:
        runs.tick("generating for step", self.state.global_step + 1)
        with rewards.as_usage_errors(self.reward_name):
            return super()._rewards_of(rows, completions)

    def measure(self, rows: list[Any]) -> Metrics:
        reward = self.evaluate(rows)["eval_reward"]
        if math.isnan(reward):
            return {"reward": 0.0, "loss": 0.0, "unscored": True}
        return {"reward": reward + 0.0, "loss": 0.0 - reward}  # never -0.0


def check_logger(name: str | None) -> None:
    try:
        for kind in transformers.integrations.get_reporting_integration_callbacks(
            [] if name in (None, "none") else [name]
        ):
            kind()
    except (ValueError, RuntimeError, ImportError) as error:
        raise UsageError(f"--report-to {name}: {error}") from None


def _arguments(settings: Settings, out: Path, device: torch.device) -> OnOneDevice:
    """A measured rate holds for half of the run, and then falls to zero."""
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


def trainer_for(
    settings: Settings,
    task: Task,
    reward: Any,
    out: Path,
    device: torch.device,
    tuned: Path | None = None,
) -> Any:
    keywords: dict[str, Any] = {"num_samples": settings.pairs} if settings.pairs else {}
    if settings.lr:
        is_guided = settings.method == "guided"
        keywords |= {"lr": settings.lr} if is_guided else {"sigma": settings.sigma or 1e-3}
    trained, plain = task.model.loaded(device, tuned)
    shared: dict[str, Any] = {"args": _arguments(settings, out, device), "zogx_args": keywords}
    shared |= {"model": trained, "train_dataset": task.training}
    shared["args"].use_cache = getattr(plain.config, "use_cache", False)  # it goes to the model
    trainer: Any
    if reward:
        shared["processing_class"] = task.model.encoder.tokenizer
        trainer = _Rewarded(
            reward_funcs=reward, max_new_tokens=rewards.new_tokens(settings), **shared
        )
        trainer.reward_name = settings.reward
    else:
        scorer = Scorer(plain, task.choices, task.model.encoder.longest)
        trainer = _Supervised(data_collator=scorer.collate, method=settings.method, **shared)
        trainer.scorer = scorer
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def measure_again(
    progress: Progress, settings: Settings, task: Task, reward: Any, out: Path, device: torch.device
) -> None:
    """Scores the best model and the first one again. If either differs, the figures start anew."""
    quiet = dataclasses.replace(settings, report_to=None)

    def again(point: Metrics, tuned: Path | None) -> Metrics:
        trainer = trainer_for(quiet, task, reward, out, device, tuned)
        if point["step"]:  # a reward may read these
            trainer.state.global_step = point["step"]
            trainer.state.max_steps = settings.steps
        kept = {name: point[name] for name in ("step", "evaluations")}
        return kept | trainer.measure(task.held_out)

    best = again(progress.best, out / stored.MODEL)
    if best != progress.best or any(again(first, None) != first for first in progress.curve[:1]):
        print(
            "the held-out figures have changed, so the baseline is measured again; a copy of the"
            f" best model so far is in {progress.start_anew(best)}"
        )


class Watcher(transformers.TrainerCallback):
    """Ten times in a run, it evaluates, keeps the best model, and asks for a checkpoint."""

    def __init__(self, progress: Progress, trainer: Any, task: Task) -> None:
        self._progress, self._trainer, self._task = progress, trainer, task
        trainer.evaluations = progress.curve[-1]["evaluations"] if progress.curve else 0
        trainer.add_callback(self)
        some = task.training[:: len(task.training) // 32 + 1]
        loss = None if isinstance(trainer, _Rewarded) else lambda: trainer.measure(some)["loss"]
        self._check = DivergenceCheck(trainer.model, loss)

    def look(self, step: int) -> None:
        trainer = self._trainer
        metrics = trainer.measure(self._task.held_out)
        print(f"held out, step {step}: {described(metrics)}")
        if trainer.args.report_to and not isinstance(trainer, _Rewarded):  # which logs its own
            trainer.log({f"eval_{name}": value for name, value in metrics.items()})
        self._check(next(iter(self._progress.curve), metrics), metrics)
        self._progress.add(
            {"step": step, "evaluations": trainer.evaluations, **metrics}, trainer.model
        )

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step > self._progress.curve[-1]["step"]:  # its figures have been dropped
            self.look(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, steps = state.global_step, state.max_steps
        runs.tick("step", step, steps)
        if step % max(-(-steps // 10), 5) == 0 or step == steps:
            should_log = control.should_log  # which the held-out figures' own log clears
            self.look(step)
            control.should_log, control.should_save = should_log, True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.accelerator.wait_for_everyone()
        self._progress.keep_only(state.global_step)
