"""Fine-tunes a language model with forward passes only, in the memory that inference takes."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import io
import os
import pickle
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from zogx.cli import folders, runs
from zogx.cli.runs import UsageError
from zogx.language.command import progress, rewards, settings, stored, task
from zogx.language.command.divergence import DivergedError
from zogx.language.command.progress import Progress
from zogx.language.command.settings import Settings


def add_to(parser: argparse.ArgumentParser) -> None:
    settings.add_to(parser)
    runs.add_shared_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    out = options.out or Path("out", "finetune")
    quiet = contextlib.nullcontext() if runs.leads() else contextlib.redirect_stdout(io.StringIO())
    with folders.locked(out), quiet:
        saved = stored.record(out) if options.resume else _unfinished(out, options)
        chosen = settings.chosen(options, saved)
        runs.require("finetune", "transformers", "accelerate", "peft", "matplotlib")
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
    if not any(any(out.glob(name)) for name in (stored.RECORD, stored.MODEL, "checkpoint*")):
        return {}
    if not (out / stored.RECORD).exists():
        raise UsageError(
            f"{out} holds a model or a checkpoint, but no run.json; give another --out"
        )
    saved, chosen = stored.record(out), settings.chosen(options, {})
    if saved["settings"] != dataclasses.asdict(chosen) or stored.has_finished(out, chosen.steps):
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
    done, checkpoint = stored.last_checkpoint(out, is_sealed=not is_old)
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
    from zogx.language.command import training

    reward = rewards.function_named(chosen.reward) if chosen.reward else None
    training.check_logger(chosen.report_to)
    job = task.load(chosen, saved)
    print(f"{len(job.training):,} rows to train on, and {len(job.held_out):,} held out")
    record, done, checkpoint = _progress(chosen, job, saved, out)
    if checkpoint and (extra := next(checkpoint.glob("*/adapter_*"), None)):  # PEFT would load it
        raise UsageError(f"{extra.parent} is no part of a checkpoint of zogx's; delete it")
    if dist.is_initialized():  # all have read the folder before any writes to it
        dist.barrier()
    # A reward may depend on any file, and release 0.2 encoded some rows in another way.
    if record.best and (reward or saved["rows"][:2] != record.rows[:2]):
        training.measure_again(record, chosen, job, reward, out, device)

    trainer = training.trainer_for(chosen, job, reward, out, device)
    watcher = training.Watcher(record, trainer, job)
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
            f" {out / stored.MODEL}. Start again with {advice}."
        ) from None
    finally:
        if runs.leads() and record.best and record.curve:
            _report(chosen.model, record, out, trainer.evaluations, job.trained_on)
    if not record.best["step"]:
        advice = (
            "give partial credit" if trainer.has_only_tied else "try more --steps, or more data"
        )
        print(f"training did not improve on the model; {advice}")
    print(f"best, of step {record.best['step']}: {progress.described(record.best)}")
    print(f"model: {out / stored.MODEL}")
    print(f"to use it: zogx predict {out} --data FILE")


def _report(title: str, record: Progress, out: Path, evaluations: float, trained_on: int) -> None:
    def figures(point: progress.Metrics) -> progress.Metrics:
        return {name: point[name] for name in ("loss", "accuracy", "reward") if name in point}

    metrics = {"before": figures(record.curve[0]), "after": figures(record.best)}
    more = {"evaluations": evaluations, "best_step": record.best["step"], "curve": record.curve}
    more["held_out_rows_trained_on"] = trained_on
    shown = "reward" if "reward" in record.best else "loss"
    curve = [(point["step"], point[shown]) for point in record.curve]
    labels = {"xlabel": "step", "ylabel": f"held-out {shown}", "title": title}
    folders.report(out, {**metrics, **more}, curve, **labels)
