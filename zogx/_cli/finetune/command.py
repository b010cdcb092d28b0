"""Fine-tunes a language model with forward passes only, in the memory that inference takes."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import io
import os
import zlib
from pathlib import Path
from typing import Any

import torch

from zogx._cli import runs
from zogx._cli.finetune import progress, settings, task
from zogx._cli.finetune.divergence import DivergedError
from zogx._cli.finetune.progress import Progress
from zogx._cli.runs import UsageError


def add_to(parser: argparse.ArgumentParser) -> None:
    settings.add_to(parser)
    runs.add_shared_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    out = options.out or Path("out", "finetune")
    saved = progress.read(out) if options.resume else {}
    chosen = settings.chosen(options, saved.get("settings"))
    if not saved and any(
        any(out.glob(n)) for n in (progress.RECORD, progress.MODEL, "checkpoint*")
    ):
        raise UsageError(f"{out} holds a run already; pass --resume, or another --out")
    runs.require("finetune", "transformers", "accelerate", "datasets", "peft", "matplotlib")
    device = runs.device_named(options.device)
    if device.index and "LOCAL_RANK" not in os.environ:  # the Trainer always takes the first
        raise UsageError(f"for --device {device}, set CUDA_VISIBLE_DEVICES={device.index} instead")
    with runs.processes(device) as group:
        if chosen.fsdp and group is None:
            raise UsageError("--fsdp needs several processes; launch with torchrun -m zogx")
        leads = group is None or group.rank() == 0
        with contextlib.nullcontext() if leads else contextlib.redirect_stdout(io.StringIO()):
            _run(chosen, saved, out, device, leads)
    return 0


def _checksum(rows: list[Any]) -> int:
    total = 0
    for row in rows:
        data = row.numpy().tobytes() if torch.is_tensor(row) else repr(row).encode()
        total = zlib.crc32(data, total)
    return total


def _run(
    chosen: settings.Settings, saved: dict[str, Any], out: Path, device: torch.device, leads: bool
) -> None:
    import transformers

    from zogx._cli.finetune import training
    from zogx.integrations._checkpoints import last_whole

    transformers.logging.disable_progress_bar()
    job = task.load(chosen)
    print(f"{len(job.training):,} rows to train on, and {len(job.held_out):,} held out")
    rows = [_checksum(job.training), _checksum(job.held_out)]
    if saved and saved["rows"] != rows:
        raise UsageError(f"the data has changed since the run in {out} began; use another --out")
    done, checkpoint = last_whole(out)
    if chosen.steps < done:
        raise UsageError(
            f"--steps is {chosen.steps}, but the run in {out} has taken {done} already"
        )
    record = Progress(out, {**saved, "settings": dataclasses.asdict(chosen), "rows": rows}, leads)
    record.go_back_to(done)

    models = task.models(chosen, job.is_masked, device)
    trainer = training.trainer_for(chosen, job, models, out, device)
    watcher = training.Watcher(record, trainer, job)
    try:
        if not record.curve:
            watcher.look(0)
        if done < chosen.steps:
            trainer.train(checkpoint and str(checkpoint))
    except ValueError as error:
        if chosen.method != "guided" or trainer.state.global_step:
            raise
        raise UsageError(f"--method guided does not suit {chosen.model}: {error}") from None
    except DivergedError as error:
        if not record.best:
            raise UsageError(f"the model fails before any training: {error}") from None
        advice = (
            "a lower --lr, or none"
            if chosen.lr
            else "a rate of your own: --method guided --lr 0.003, or --lr 1e-6 for noise"
        )
        raise UsageError(
            f"the run diverged: {error}. The best model, of step {record.best['step']}, is in"
            f" {out / progress.MODEL}. Start again with {advice}."
        ) from None
    finally:
        if leads and record.best:
            _report(chosen.model, record, out, trainer.evaluations)
    if not record.best["step"]:
        print("training did not improve on the model; try more --steps, or more data")
    print(f"best, of step {record.best['step']}: {progress.described(record.best)}")
    print(f"model: {out / progress.MODEL}")


def _report(title: str, record: Progress, out: Path, evaluations: float) -> None:
    def figures(point: progress.Metrics) -> progress.Metrics:
        return {name: point[name] for name in ("loss", "accuracy", "reward") if name in point}

    metrics = {"before": figures(record.curve[0]), "after": figures(record.best)}
    more = {"evaluations": evaluations, "best_step": record.best["step"], "curve": record.curve}
    shown = "reward" if "reward" in record.best else "loss"
    curve = [(point["step"], point[shown]) for point in record.curve]
    runs.report(
        out, {**metrics, **more}, curve, xlabel="step", ylabel=f"held-out {shown}", title=title
    )
