"""Brings a model and the data together."""

from __future__ import annotations

import operator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from zogx._cli.finetune import examples, rewards, tables
from zogx._cli.finetune.encoding import Choices, Encoder
from zogx._cli.finetune.settings import Settings
from zogx._cli.runs import UsageError

_EVALUATION_SPLITS = "validation", "test", "train"


class Task(NamedTuple):
    tokenizer: Any
    training: list[Any]
    held_out: list[Any]
    choices: Choices | None = None
    is_masked: bool = False
    longest: int | None = None


def _pretrained(kind: Any, name: str, **keywords: Any) -> Any:
    try:
        return kind.from_pretrained(name, **keywords)
    except (OSError, ValueError) as error:
        raise UsageError(f"--model {name} cannot be loaded: {str(error)[:300]}") from None


def _longest(settings: Settings, config: Any, tokenizer: Any) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    limit = min(positions or 2**31, tokenizer.model_max_length)
    if settings.max_length and not 8 <= settings.max_length <= limit:
        raise UsageError(f"--max-length is {settings.max_length}; the model takes 8 to {limit}")
    return settings.max_length or min(limit, 1024)


def new_tokens(settings: Settings) -> int:
    return settings.max_new_tokens or (4 if settings.reward == rewards.BUILT_IN else 64)


def load(settings: Settings) -> Task:
    """All but the weights, so that a mistake shows before those are fetched."""
    import transformers

    found = [tables.read(settings.data) if settings.data else rewards.comparisons()]
    if settings.eval_data:
        found.append(tables.read(settings.eval_data, _EVALUATION_SPLITS))
    if Path(settings.model, "adapter_config.json").exists():
        raise UsageError(
            f"{settings.model} holds adapters; merge them first, by merge_and_unload()"
        )
    config = _pretrained(transformers.AutoConfig, settings.model)
    tokenizer = _pretrained(transformers.AutoTokenizer, settings.model)
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_masked &= not getattr(config, "is_decoder", False)
    if getattr(config, "is_encoder_decoder", False):
        raise UsageError(f"{settings.model} is an encoder-decoder; use zogx's Trainer from Python")
    longest = _longest(settings, config, tokenizer)
    if not is_masked and (settings.template or "").partition("{mask}")[2].count("{"):
        raise UsageError(f"{settings.model} reads from left to right; end --template at {{mask}}")
    columns = settings.text_column, settings.label_column, settings.template

    if settings.reward and not is_masked:
        options = tokenizer, settings.text_column, settings.template, longest - new_tokens(settings)
        rows = [rewards.prompts_of(table, *options) for table in found]
        return Task(tokenizer, *_parts(rows, lambda row: str(row["prompt"])))

    parts = [] if settings.reward else [examples.from_table(table, *columns) for table in found]
    wants_labels = settings.labels or "{mask}" in (settings.template or "")
    has_labels = {part[0].is_label for part in parts}
    if has_labels != {True} and (is_masked or wants_labels or True in has_labels):
        cause = f"{settings.model} is a masked model" if is_masked else "this trains on labels"
        raise found[-1 if len(parts) < 2 or parts[0][0].is_label else 0].lacks(
            f"{cause}, which needs a text and a label; see --text-column and --label-column"
        )
    choices = None
    if True in has_labels:
        choices = _choices(settings, found[0], parts, tokenizer)
    encoder = Encoder(tokenizer, longest, choices, is_masked)
    encoded = [encoder.all(part, table.name) for part, table in zip(parts, found)]
    training, held_out = _parts(encoded, operator.itemgetter(0))
    rows = [[row for _, row in part] for part in (training, held_out)]
    return Task(tokenizer, rows[0], rows[1], choices, is_masked, longest)


def _parts(parts: list[list[Any]], key: Any) -> tuple[list[Any], list[Any]]:
    if len(parts) == 1:
        return examples.split(parts[0], key)
    return examples.without(parts[0], parts[1], key), parts[1]


def _choices(
    settings: Settings, table: tables.Table, parts: list[list[examples.Example]], tokenizer: Any
) -> Choices:
    column = examples.column_named(table, settings.label_column, examples.LABEL_COLUMNS)
    every = (example for part in parts for example in part)
    words = examples.label_words(every, settings.labels, table.classes.get(str(column), []))
    shown = ", ".join(w if v == w else f"{v} = {w}" for v, w in list(words.items())[:12])
    print(f"labels: {shown}{', ...' * (len(words) > 12)}")
    starts_line = (settings.template or "").split("{mask}")[0].endswith("\n")
    return Choices(tokenizer, words, "" if starts_line else " ")


def models(settings: Settings, is_masked: bool, device: torch.device) -> tuple[Any, Any]:
    """The model to train and save, and transformers' own, which differ only with LoRA."""
    import transformers

    kind = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    dtype = torch.bfloat16 if settings.bf16 else torch.float32
    trained = plain = _pretrained(kind, settings.model, dtype=dtype)
    if settings.lora:
        import peft

        torch.manual_seed(settings.seed)
        config = peft.LoraConfig(
            r=settings.lora,
            lora_alpha=2 * settings.lora,
            target_modules="all-linear",
            fan_in_fan_out=any(isinstance(m, transformers.Conv1D) for m in plain.modules()),
            task_type=None if is_masked else "CAUSAL_LM",
        )
        trained = peft.get_peft_model(plain, config)
    if settings.fsdp:
        from zogx.integrations import _sharding

        try:
            _sharding.shard(trained, device)
        except ValueError as error:
            raise UsageError(f"--fsdp: {error}") from None
    return trained.to(device).eval(), plain
