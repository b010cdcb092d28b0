"""The command's trainers. Unlike its other modules, this one imports transformers at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from zogx._cli.finetune import rewards
from zogx._cli.finetune.divergence import DivergenceCheck
from zogx._cli.finetune.encoding import UNSCORED, with_fewer_targets
from zogx._cli.finetune.progress import Metrics, Progress, described
from zogx._cli.finetune.scoring import Scorer
from zogx._cli.finetune.settings import Settings
from zogx._cli.finetune.task import Task, new_tokens
from zogx._cli.runs import UsageError
from zogx.integrations.transformers import RewardTrainer, Trainer

_NOISE = {"distribution": "rademacher", "nonfinite": "skip"}


class OnOneDevice(transformers.TrainingArguments):
    """transformers would spread each batch over all GPUs."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


class _Counting(Trainer):
    """An evaluation is one batch under one set of weights, whether scored or completed."""

    evaluations: float = 0
    # A loss that is not finite skips its step, and the next evaluation says if the run is lost.
    _GUIDED_DEFAULTS: Mapping[str, Any] = {"nonfinite": "skip"}

    def _calibrate_on(self, loss: Callable[[], Any], **keywords: Any) -> Any:
        def counted() -> Any:
            self.evaluations += 1
            return loss()

        return super()._calibrate_on(counted, **keywords)

    def _member_losses(self, population: Any, *args: Any) -> Tensor:
        self.evaluations += len(population)
        return super()._member_losses(population, *args)


class _Supervised(_Counting):
    scorer: Scorer
    _DEFAULTS: Mapping[str, Any] = {**Trainer._DEFAULTS, **_NOISE}

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        return self.scorer.loss(inputs)

    def _guided_part(self, model: Any, inputs: Any, items: Any, parts: int) -> tuple[Any, Tensor]:
        """Scores only as many tokens as the step can use, since each costs a row of logits."""
        most = max(self._max_positions // (parts * self.args.world_size), 1)
        batch = with_fewer_targets(inputs, most, self.args.seed + self.state.global_step)

        def loss() -> Tensor:
            self.evaluations += 1
            return self.scorer.loss(batch, for_guided=True) / parts

        return loss, batch["targets"] != UNSCORED

    def measure(self, rows: list[Tensor]) -> Metrics:
        return self.scorer.evaluate(rows, self.args.per_device_eval_batch_size)


class _Rewarded(_Counting, RewardTrainer):
    _DEFAULTS: Mapping[str, Any] = {**RewardTrainer._DEFAULTS, **_NOISE}

    def _mean_rewards(self, *args: Any) -> Tensor:
        try:
            return super()._mean_rewards(*args)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"the reward failed: {error!r}. It is called as f(prompts, completions, **columns)."
            ) from None

    def measure(self, rows: list[Any]) -> Metrics:
        reward = self.evaluate(rows)["eval_reward"]
        return {"reward": reward + 0.0, "loss": 0.0 - reward}  # never -0.0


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
        seed=settings.seed,
        use_cpu=device.type == "cpu",
        remove_unused_columns=False,
        max_grad_norm=0,
        logging_strategy="no",
        save_strategy="no",
        save_total_limit=1,
        report_to="none",
        disable_tqdm=True,
        **schedule,
    )


def trainer_for(
    settings: Settings, task: Task, models: tuple[Any, Any], out: Path, device: torch.device
) -> Any:
    keywords: dict[str, Any] = {}
    if settings.lr:
        is_guided = settings.method == "guided"
        keywords = {"lr": settings.lr} if is_guided else {"sigma": settings.sigma or 1e-3}
    shared: dict[str, Any] = {"args": _arguments(settings, out, device), "zogx_args": keywords}
    shared |= {"model": models[0], "train_dataset": task.training}
    trainer: Any
    shared["args"].use_cache = getattr(models[1].config, "use_cache", False)  # it goes to the model
    if settings.reward:
        trainer = _Rewarded(
            reward_funcs=rewards.function_named(settings.reward),
            max_new_tokens=new_tokens(settings),
            processing_class=task.tokenizer,
            **shared,
        )
    else:
        scorer = Scorer(models[1], task.choices, task.longest)
        trainer = _Supervised(data_collator=scorer.collate, method=settings.method, **shared)
        trainer.scorer = scorer
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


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
        metrics = self._trainer.measure(self._task.held_out)
        tqdm.write(f"held out, step {step}: {described(metrics)}")
        self._check(next(iter(self._progress.curve), metrics), metrics)
        point = {"step": step, "evaluations": self._trainer.evaluations, **metrics}
        self._progress.add(point, self._trainer.model, self._task.tokenizer)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        quiet = None if state.is_world_process_zero else True
        self._bar = tqdm(total=state.max_steps, initial=state.global_step, disable=quiet)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()
        step, steps = state.global_step, state.max_steps
        if step % max(-(-steps // 10), 5) == 0 or step == steps:
            self.look(step)
            control.should_save = True

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()
