"""`zogx finetune`: trains, evaluates on held-out rows, and keeps the best model."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import io
import math
import os
import pickle
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

from zogx._utils import shards
from zogx.cli import folders, runs
from zogx.cli.runs import UsageError
from zogx.language import run_folder, settings, task
from zogx.language.encoding import UNSCORED
from zogx.language.rewards import RewardTrainer
from zogx.language.run_folder import Metrics, Progress, described
from zogx.language.settings import Settings
from zogx.language.task import Scorer, Task, as_usage_errors, new_tokens, with_fewer_targets
from zogx.language.trainer import Trainer
from zogx.population.sharded import reshard


class DivergedError(Exception):
    """Training has diverged. The message says which figure shows it."""


def _is_far_above(first: float, loss: float) -> bool:
    return not loss <= 1.25 * first + 0.2


class DivergenceCheck:
    """Compares the losses and the size of the weights with what they were before training.

    `training_loss` returns the loss on some fixed training rows, if the task has one.
    """

    def __init__(self, model: nn.Module, training_loss: Callable[[], float] | None) -> None:
        reshard(model.modules())
        # Not detached: a kept view of a parameter makes memory="inference" check every operator.
        self._params = [param for param in model.parameters() if param.requires_grad]
        self._training_loss = training_loss
        self._first_size, self._first_loss = self._size(), training_loss() if training_loss else 0.0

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
        with as_usage_errors(self.reward_name):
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
        trainer = _Rewarded(reward_funcs=reward, max_new_tokens=new_tokens(settings), **shared)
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

    best = again(progress.best, out / run_folder.MODEL)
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


def run(options: argparse.Namespace) -> int:
    out = options.out or Path("out", "finetune")
    quiet = contextlib.nullcontext() if runs.leads() else contextlib.redirect_stdout(io.StringIO())
    with folders.locked(out), quiet:
        saved = run_folder.record(out) if options.resume else _unfinished(out, options)
        chosen = settings.chosen(options, saved)
        device = runs.device_named(options.device)
        if device.index and "LOCAL_RANK" not in os.environ:  # the Trainer always takes the first
            raise UsageError(
                f"for --device {device}, set CUDA_VISIBLE_DEVICES={device.index} instead"
            )
        with runs.processes(device) as group:
            if chosen.fsdp and group is None:
                raise UsageError("--fsdp needs several processes; launch with torchrun -m zogx")
            _run(chosen, saved, out, device)
    return 0


def _unfinished(out: Path, options: argparse.Namespace) -> dict[str, Any]:
    """Returns the record of a run that this very command began and did not finish, or else {}."""
    if not any(
        any(out.glob(name)) for name in (run_folder.RECORD, run_folder.MODEL, "checkpoint*")
    ):
        return {}
    if not (out / run_folder.RECORD).exists():
        raise UsageError(
            f"{out} holds a model or a checkpoint, but no run.json; give another --out"
        )
    saved, chosen = run_folder.record(out), settings.chosen(options, {})
    if saved["settings"] != dataclasses.asdict(chosen) or run_folder.has_finished(
        out, chosen.steps
    ):
        raise UsageError(f"{out} holds a run already; pass --resume, or another --out")
    print(f"resuming the unfinished run in {out}")
    return saved


def _checksum(rows: list[Any]) -> int:
    total = 0
    for row in rows:
        data = row.numpy().tobytes() if torch.is_tensor(row) else ascii(row).encode()
        total = zlib.crc32(data, total)
    return total


def _progress(
    chosen: Settings, job: task.Task, saved: dict[str, Any], out: Path
) -> tuple[Progress, int, Path | None]:
    """Returns the run's progress, with the step and the folder of the checkpoint to go on from."""
    rows = [_checksum(job.training), _checksum(job.held_out), _checksum([job.words])]
    record = Progress(out, chosen, job, rows)
    if not saved:
        return record, 0, None
    is_old = saved["format"] == 1
    done, checkpoint = run_folder.last_checkpoint(out, is_sealed=not is_old)
    if not (done or (saved["best"] or {}).get("step")):  # it has learnt nothing yet
        return record, 0, None
    has_changed = saved["rows"][:3] != rows[: 2 if is_old else 3]
    has_moved = any(
        saved["settings"][name] != getattr(chosen, name) for name in ("data", "eval_data")
    )
    if has_changed and (has_moved or not is_old):
        raise UsageError(
            f"the data has changed since the run in {out} began, or this release reads it in"
            " another way; use another --out"
        )
    if chosen.steps < done:
        raise UsageError(
            f"--steps is {chosen.steps}, but the run in {out} has taken {done} already"
        )
    record.resume(saved, done, checkpoint)
    return record, done, checkpoint


def _run(chosen: Settings, saved: dict[str, Any], out: Path, device: torch.device) -> None:
    reward = task.function_named(chosen.reward) if chosen.reward else None
    check_logger(chosen.report_to)
    job = task.load(chosen, saved)
    print(f"{len(job.training):,} rows to train on, and {len(job.held_out):,} held out")
    record, done, checkpoint = _progress(chosen, job, saved, out)
    if checkpoint and (extra := next(checkpoint.glob("*/adapter_*"), None)):  # PEFT would load it
        raise UsageError(f"{extra.parent} is no part of a checkpoint of zogx's; delete it")
    if dist.is_initialized():  # all have read the folder before any writes to it
        dist.barrier()
    # A reward may depend on any file, and release 0.2 encoded some rows in another way.
    if record.best and (reward or saved["rows"][:2] != record.rows[:2]):
        measure_again(record, chosen, job, reward, out, device)

    trainer = trainer_for(chosen, job, reward, out, device)
    watcher = Watcher(record, trainer, job)
    try:
        if not record.curve:
            watcher.look(0)
        if done < chosen.steps:
            record.write()
            trainer.train(checkpoint and str(checkpoint))
    except pickle.UnpicklingError:
        raise UsageError(
            f"{checkpoint} holds a pickle that could run code, and zogx does not write such files;"
            " restore it from a copy, or start a run with another --out"
        ) from None
    except DivergedError as error:
        if not record.best:
            raise UsageError(f"the model fails before any training: {error}") from None
        advice = (
            "a lower --lr, or none" if chosen.lr else "a low --lr of your own, and its --method"
        )
        raise UsageError(
            f"the run diverged: {error}. The best model, of step {record.best['step']}, is in"
            f" {out / run_folder.MODEL}. Start again with {advice}."
        ) from None
    finally:
        if runs.leads() and record.best and record.curve:
            _report(chosen.model, record, out, trainer.evaluations, job.trained_on)
    if not record.best["step"]:
        advice = (
            "give partial credit" if trainer.has_only_tied else "try more --steps, or more data"
        )
        print(f"training did not improve on the model; {advice}")
    print(f"best, of step {record.best['step']}: {run_folder.described(record.best)}")
    print(f"model: {out / run_folder.MODEL}")
    print(f"to use it: zogx predict {out} --data FILE")


def _report(title: str, record: Progress, out: Path, evaluations: float, trained_on: int) -> None:
    def figures(point: run_folder.Metrics) -> run_folder.Metrics:
        return {name: point[name] for name in ("loss", "accuracy", "reward") if name in point}

    metrics = {"before": figures(record.curve[0]), "after": figures(record.best)}
    more = {"evaluations": evaluations, "best_step": record.best["step"], "curve": record.curve}
    more["held_out_rows_trained_on"] = trained_on
    shown = "reward" if "reward" in record.best else "loss"
    curve = [(point["step"], point[shown]) for point in record.curve]
    labels = {"xlabel": "step", "ylabel": f"held-out {shown}", "title": title}
    folders.report(out, {**metrics, **more}, curve, **labels)
