"""The trainers of `zogx finetune`, which also measure the held-out rows."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.language.encoding import UNSCORED
from zogx.language.losses import Scorer, mean_of, with_fewer_targets
from zogx.language.reward_files import reward_errors
from zogx.language.reward_trainer import RewardTrainer
from zogx.language.run_folder import Metrics
from zogx.language.trainer import Part, Trainer

# A loss that is not finite skips its step, and the next evaluation says if the run is lost.
_SKIP = {"nonfinite": "skip"}
_NOISE = {"distribution": "rademacher", **_SKIP}
_SHOWN = 3  # completions at each evaluation of a reward


class _ReportsFullDisk(Trainer):
    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with runs.writing(Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")):
            super()._save_checkpoint(*args, **kwargs)


class Supervised(_ReportsFullDisk):
    """Trains on the loss of a `Scorer`."""

    _DEFAULTS: Mapping[str, Any] = {**Trainer._DEFAULTS, **_NOISE}
    _GUIDED_DEFAULTS = _SKIP
    scorer: Scorer

    def _guided_optimizer(self) -> Any:
        try:
            return super()._guided_optimizer()
        except ValueError as error:
            raise UsageError(f"--method guided does not suit this model: {error}") from None

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        return self.scorer.loss(inputs, for_guided="for_guided" in inputs) * inputs["weight"]

    def get_batch_samples(self, *args: Any) -> tuple[list[Any], None]:
        """Weighs the micro-batches, so that each token of a step counts alike."""
        batches, _ = super().get_batch_samples(*args)
        total = sum(len(batch["places"]) for batch in batches)
        return [{**b, "weight": len(batches) * len(b["places"]) / total} for b in batches], None

    def _guided_part(self, model: Any, inputs: Any, items: Any, parts: int) -> Part:
        """Scores only as many tokens as the step can use, since each costs a row of logits."""
        most = max(self._max_positions // (parts * self.args.world_size), 1)
        batch = with_fewer_targets(inputs, most, self.args.seed + self.state.global_step)
        loss = self._loss(model, {**batch, "for_guided": True}, items, parts)
        return loss, batch["targets"] != UNSCORED

    def measure(self, rows: list[Tensor], is_test: bool = False) -> Metrics:
        return self.scorer.evaluate(rows, self.args.per_device_eval_batch_size, errors=is_test)


class Rewarded(_ReportsFullDisk, RewardTrainer):
    """Trains on the functions that --reward names."""

    _DEFAULTS: Mapping[str, Any] = {**RewardTrainer._DEFAULTS, **_NOISE}
    reward_names: list[str]
    _log: Mapping[str, float] = {}  # the figures of the last evaluation
    _tied: tuple[bool, ...] = ()  # for each prompt or pair in training since then
    _shown: Any = None  # the completions to show, while `measure` collects them

    def _begin(self) -> None:
        try:
            super()._begin()
        except ValueError as error:
            raise UsageError(str(error)) from None

    def has_only_tied(self) -> bool:
        return bool(self._tied_steps)

    def _rewards_of(self, rows: list[Any], completions: list[list[int]]) -> Tensor:
        runs.print_progress("generating for step", self.state.global_step + 1)
        with reward_errors(self.reward_names):
            rewards = super()._rewards_of(rows, completions)
        if self._shown == []:
            texts = self.processing_class.batch_decode(
                completions[:_SHOWN], skip_special_tokens=True
            )
            scores = [None if math.isnan(reward) else reward for reward in rewards.tolist()]
            self._shown = [
                {"prompt": row["prompt"], "completion": text, "reward": score}
                for row, text, score in zip(rows, texts, scores)
            ]
        return rewards

    def _note_ties(self, are_tied: list[bool], is_flat: bool) -> None:
        self._tied += tuple(are_tied)
        super()._note_ties(are_tied, is_flat)

    def measure(self, rows: list[Any], is_test: bool = False) -> Metrics:
        if is_test:
            self.evaluate(rows, metric_key_prefix="test")
        else:
            self._shown = []
            self._log = self.evaluate(rows)
        rewards = torch.cat(self._evaluated).cpu()
        if not len(rewards := rewards[~rewards.isnan()]):
            return {"reward": 0.0, "loss": 0.0, "unscored": True}
        figures = mean_of("reward", rewards + 0.0, torch.ones_like(rewards), is_test)  # never -0.0
        return {**figures, "loss": 0.0 - figures["reward"]}

    def show(self) -> list[dict[str, Any]]:
        """Prints the last evaluation's log and its first completions, and returns those."""
        log = {name.removeprefix("eval_"): value for name, value in self._log.items()}
        means = [f"{k.split('/')[1]} {v:.4g}" for k, v in log.items() if k.startswith("rewards/")]
        parts = means if len(self.reward_names) > 1 else []
        parts.append(f"{log['completions/mean_length']:.3g} tokens on average")
        parts.append(f"{log['completions/clipped_ratio']:.0%} cut off")
        if self._tied:
            parts.append(f"{statistics.fmean(self._tied):.0%} tied in training")
        print("  " + ", ".join(parts))
        self._tied = ()
        for one in self._shown:
            asked = (
                one["prompt"] if isinstance(one["prompt"], str) else one["prompt"][-1]["content"]
            )
            reward = "no reward" if one["reward"] is None else f"{one['reward']:.4g}"
            print(f"  | {asked[-60:]!r} -> {one['completion'][:200]!r}: {reward}")
        return self._shown
