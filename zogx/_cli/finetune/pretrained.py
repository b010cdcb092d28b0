"""Loads a model and its tokenizer, or says in one line why they cannot be used."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from zogx._cli.finetune.encoding import Encoder
from zogx._cli.finetune.settings import Settings
from zogx.cli.runs import UsageError


def _load(kind: Any, name: str, **keywords: Any) -> Any:
    try:
        return kind.from_pretrained(name, **keywords)
    except Exception as error:  # each file format has errors of its own
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        raise UsageError(f"the model {name} cannot be loaded ({cause}); check its files") from None


class Pretrained:
    """All of a model but its weights, so that a mistake shows before those are fetched."""

    def __init__(self, settings: Settings, tokenizer_from: Path | None = None) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        name, self._settings = settings.model, settings
        if Path(name, "adapter_config.json").exists():
            raise UsageError(f"{name} holds adapters; merge them first, by merge_and_unload()")
        config = _load(transformers.AutoConfig, name)
        if getattr(config, "is_encoder_decoder", False):
            raise UsageError(f"{name} is an encoder-decoder; use zogx's Trainer from Python")
        tokenizer = _load(transformers.AutoTokenizer, str(tokenizer_from or name))
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise UsageError(f"the model {name} has no tokenizer files; copy them into its folder")
        self.is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        self.is_masked &= not getattr(config, "is_decoder", False)
        self._config = config.get_text_config()
        positions = getattr(self._config, "max_position_embeddings", None)
        self.limit = min(positions or 2**31, tokenizer.model_max_length)
        if settings.max_length and not 8 <= settings.max_length <= self.limit:
            raise UsageError(
                f"--max-length is {settings.max_length}; the model takes 8 to {self.limit}"
            )
        longest = settings.max_length or min(self.limit, 1024)
        self.encoder = Encoder(tokenizer, longest, self.is_masked)

    def check_tokens(self, tokens: Iterable[int]) -> None:
        if (largest := max(tokens)) >= (size := self._config.vocab_size):
            raise UsageError(
                f"the tokenizer of {self._settings.model} gives token {largest}, but the model has"
                f" only {size}; use the model's own tokenizer, or call resize_token_embeddings()"
            )

    def weights(self) -> Any:
        import transformers

        kind = (
            transformers.AutoModelForMaskedLM
            if self.is_masked
            else transformers.AutoModelForCausalLM
        )
        dtype = torch.bfloat16 if self._settings.bf16 else torch.float32
        return _load(kind, self._settings.model, dtype=dtype).eval()

    def for_training(self, device: torch.device) -> tuple[Any, Any]:
        """The model to train and save, and transformers' own, which differ only with LoRA."""
        import transformers

        settings = self._settings
        trained = plain = self.weights()
        if settings.lora:
            import peft

            torch.manual_seed(settings.seed)
            config = peft.LoraConfig(
                r=settings.lora,
                lora_alpha=2 * settings.lora,
                target_modules="all-linear",
                fan_in_fan_out=any(isinstance(m, transformers.Conv1D) for m in plain.modules()),
                task_type=None if self.is_masked else "CAUSAL_LM",
            )
            trained = peft.get_peft_model(plain, config)
        if settings.fsdp:
            from zogx.integrations import _sharding

            try:
                _sharding.shard(trained, device)
            except ValueError as error:
                raise UsageError(f"--fsdp: {error}") from None
        return trained.to(device).eval(), plain
