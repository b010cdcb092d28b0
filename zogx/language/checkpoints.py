"""The Trainer's checkpoints, where transformers' own do not serve: for shards, and after a kill."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from zogx.language import sharding


def last_whole(folder: str | Path) -> tuple[int, Path | None]:
    """Returns the step and the folder of the last complete checkpoint.

    Its step and its folder. The Trainer writes its own state last, so that shows a whole one.
    """
    found: list[tuple[int, Path | None]] = [(0, None)]
    for state in Path(folder).glob("checkpoint-*/trainer_state.json"):
        try:
            found.append((json.loads(state.read_bytes())["global_step"], state.parent))
        except ValueError:
            continue
    return max(found, key=lambda pair: pair[0])


class ShardedCheckpoints(transformers.Trainer):
    """Shards are saved by torch.distributed.checkpoint, and load on any number of ranks."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not sharding.is_sharded(self.model):
            return super().save_model(output_dir, _internal_call)
        if _internal_call and self.is_in_train and not self.args.save_only_model:
            return None  # the weights are saved with the optimizer
        sharding.save_pretrained(self.model, folder := output_dir or self.args.output_dir)
        if self.processing_class is not None and self.args.should_save:
            self.processing_class.save_pretrained(folder)
        return self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not sharding.is_sharded(self.model):
            return super()._save_optimizer_and_scheduler(output_dir)
        sharding.save_checkpoint(self.model, self.optimizer.state_dict(), output_dir)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, "scheduler.pt"))
        return None

    def _issue_warnings_after_load(self, result: Any) -> None:
        """Loads the weights that transformers saves under other names, such as those of experts."""
        model = self.model
        if not (result.unexpected_keys and isinstance(model, transformers.PreTrainedModel)):
            return super()._issue_warnings_after_load(result)
        saved = type(model).from_pretrained(self._loading, dtype=model.dtype)
        return super()._issue_warnings_after_load(model.load_state_dict(saved.state_dict(), False))

    def _load_from_checkpoint(self, folder: str, model: Any = None) -> None:
        self._loading = folder
        if sharding.has_shards(folder):
            return sharding.load_weights(self.model, folder)
        if sharding.is_sharded(self.model):
            raise ValueError(
                f"{folder} has no shards; resume it without FSDP, or start from its model"
            )
        return super()._load_from_checkpoint(folder, model)

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if not (folder and sharding.has_shards(folder)):
            return super()._load_optimizer_and_scheduler(folder)
        sharding.load_optimizer(self.optimizer, folder)
        schedule = torch.load(Path(folder, "scheduler.pt"), weights_only=True)
        return self.lr_scheduler.load_state_dict(schedule)

    def _load_best_model(self) -> None:
        self._loading = self.state.best_model_checkpoint
        if not sharding.is_sharded(self.model):
            return super()._load_best_model()
        return self._load_from_checkpoint(self.state.best_model_checkpoint)
