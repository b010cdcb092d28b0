"""Loads a model and its tokenizer, or says in one line why they cannot be used."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from zogx.cli.runs import UsageError
from zogx.language.command.encoding import Encoder
from zogx.language.command.settings import Settings


def _load(kind: Any, name: str, **keywords: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **keywords)
    except Exception as error:  # each file format has errors of its own
        if "trust_remote_code" in str(error):
            raise UsageError(
                f"the model {name} brings its own Python, which the commands do not run; load it"
                " yourself, and use zogx's Trainer"
            ) from None
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        raise UsageError(f"the model {name} cannot be loaded ({cause}); check its files") from None


def _fingerprint(model: torch.nn.Module) -> int:
    """Adds up the weights' checksums, so that their names, order and files do not matter."""
    weights = (param.detach().flatten().view(torch.uint8) for param in model.parameters())
    return sum(zlib.crc32(weight.numpy().data) for weight in weights)


class Pretrained:
    """All of a model but its weights, so that a mistake shows before those are fetched.

    `base` is the fingerprint of the weights under the adapters. If it is None, loading sets it.
    """

    def __init__(
        self, settings: Settings, tokenizer_from: Path | None = None, base: int | None = None
    ) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        name, self._settings, self.base = settings.model, settings, base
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

    def weights(self, tuned: Path | None = None) -> Any:
        """Loads transformers' model, from the folder `tuned` if that is given."""
        import transformers

        kind = (
            transformers.AutoModelForMaskedLM
            if self.is_masked
            else transformers.AutoModelForCausalLM
        )
        dtype = torch.bfloat16 if self._settings.bf16 else torch.float32
        return _load(kind, str(tuned or self._settings.model), dtype=dtype).eval()

    def _with_adapters(self, rank: int, tuned: Path | None) -> Any:
        """Builds the adapters' configuration anew, since a stored one can name a module to run."""
        import peft
        import transformers

        model = self.weights()
        if self.base not in (None, found := _fingerprint(model)):
            raise UsageError(
                f"{self._settings.model} has other weights than the base on which this run's"
                " adapters were trained; give that base as --model"
            )
        self.base = found
        torch.manual_seed(self._settings.seed)
        config = peft.LoraConfig(
            r=rank,
            lora_alpha=2 * rank,
            target_modules="all-linear",
            fan_in_fan_out=any(isinstance(m, transformers.Conv1D) for m in model.modules()),
            task_type=None if self.is_masked else "CAUSAL_LM",
        )
        model = peft.get_peft_model(model, config)
        if tuned:
            model.load_adapter(str(tuned), "default", is_trainable=True, torch_device="cpu")
        return model

    def loaded(self, device: torch.device, tuned: Path | None = None) -> tuple[Any, Any]:
        """Returns the model to train and save, and transformers' own, which differ only with LoRA.

        `tuned` is a folder in which the run has saved its weights or adapters.
        """
        settings = self._settings
        trained = (
            self._with_adapters(settings.lora, tuned) if settings.lora else self.weights(tuned)
        )
        plain = trained.get_base_model() if settings.lora else trained
        if settings.fsdp:
            from zogx.language import sharding

            try:
                sharding.shard(trained, device)
            except ValueError as error:
                raise UsageError(f"--fsdp: {error}") from None
        return trained.to(device).eval(), plain
