"""Reads the options of `RewardTrainer` from its keywords, and from TRL's `GRPOConfig`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import transformers

from zogx._utils import checks
from zogx.language import scoring

_ALWAYS = "max_completion_length", "reward_weights", "chat_template_kwargs"
_SAMPLING = "num_generations", "temperature", "top_k", "top_p", "min_p"
# GRPOConfig fills these in from its other fields.
_DERIVED = "generation_batch_size", "steps_per_generation"


class RewardOptions(NamedTuple):
    """Holds how completions are made, and how their rewards are added."""

    max_completion_length: int = 64
    reward_weights: Sequence[float] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    num_generations: int = scoring.SAMPLES
    temperature: float = scoring.TEMPERATURE
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float | None = None

    def warpers(self) -> list[Any]:
        """Returns transformers' processors of logits for sampling, which check their values."""
        warpers = [transformers.TemperatureLogitsWarper(float(self.temperature))]
        if self.top_k:
            warpers.append(transformers.TopKLogitsWarper(self.top_k))
        if self.top_p != 1:
            warpers.append(transformers.TopPLogitsWarper(self.top_p))
        if self.min_p:
            warpers.append(transformers.MinPLogitsWarper(self.min_p))
        return warpers


def options_from(args: Any, samples: bool, **keywords: Any) -> RewardOptions:
    """Returns the keywords that are not None, over the fields of `args` if it is a GRPOConfig.

    `samples` says whether completions are sampled. If not, the fields for that have no meaning.
    """
    options: dict[str, Any] = {}
    if config := next((c for c in type(args).__mro__ if c.__name__ == "GRPOConfig"), None):
        honoured = _ALWAYS + _SAMPLING if samples else _ALWAYS
        if changed := [name for name in _changed_fields(args, config) if name not in honoured]:
            shown = ", ".join(f"{name}={getattr(args, name)!r}" for name in changed)
            raise ValueError(f"the GRPOConfig has {shown}, with no meaning here; leave that out")
        options = {name: getattr(args, name) for name in honoured}
    given = [*options.items(), *keywords.items()]
    found = RewardOptions(**{name: value for name, value in given if value is not None})
    checks.integer("max_new_tokens", found.max_completion_length, 1)
    checks.integer("num_generations", found.num_generations, 2)
    return found


def _changed_fields(args: Any, config: Any) -> list[str]:
    """Names the fields that TRL adds to transformers' own, and that have been changed."""
    usual = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    defaults = {f.name: f.default for f in dataclasses.fields(config) if f.name not in usual}
    parts = args.gradient_accumulation_steps
    derived = args.per_device_train_batch_size * args.world_size * parts, parts
    defaults |= zip(_DERIVED, derived)
    defaults.pop("pad_to_multiple_of", None)  # it changes no result, and depends on the device
    return [name for name, default in defaults.items() if getattr(args, name) != default]
