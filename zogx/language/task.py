"""What a run learns: the pretrained model and its encoded rows."""

from __future__ import annotations

import random
import re
import textwrap
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from zogx._utils.shards import values_of
from zogx.cli.runs import UsageError
from zogx.language import examples, sharding, tables
from zogx.language.encoding import Choices, Encoder, label_words
from zogx.language.examples import Converter, Example, Layout, messages_in
from zogx.language.settings import Settings
from zogx.language.tables import Row, Table, UnusableRowError, usable

_NAME_THE_ANSWER = "; to learn one as the answer, give --completion-column, or --label-column"


class Task(NamedTuple):
    """A model, and the encoded rows that it is trained and evaluated on."""

    model: Pretrained
    layout: Layout
    words: dict[str, str]  # for each label's value
    training: list[Any]
    held_out: list[Any]  # these choose the best model
    test: list[Any]  # these play no part in that; there are none if too few rows are held out
    trained_on: int  # how many of the held-out rows are in the training rows too

    @property
    def choices(self) -> Choices | None:
        return self.model.encoder.choices


def read_table(
    name: str, settings: Settings, space: str, splits: tuple[str, ...] = ("train",)
) -> Table:
    """Reads a table. Runs whose layout has no `space` keep the space after each separator."""
    floats = float if settings.reward else tables.Decimal
    return tables.read(name, splits, not settings.no_quoting, floats, trims=bool(space))


def converter_for(
    table: Table, layout: Layout, encoder: Encoder, needs_answer: bool = True
) -> Converter:
    """Returns a converter that guards all data but plain text, which may be chats written out."""
    guard = encoder.shortened if layout.task == "text" else encoder.guard
    return Converter(table, layout, guard, needs_answer)


def choices_for(words: dict[str, str], settings: Settings, encoder: Encoder) -> Choices:
    starts_line = (settings.template or "").split("{mask}")[0].endswith("\n")
    return Choices(encoder.tokenizer, words, "" if starts_line else " ")


def load_task(settings: Settings, saved: dict[str, Any] | None = None) -> Task:
    """Reads and encodes the rows, and prints what is learnt. `saved` is a resumed run's record."""
    saved = saved or {}
    space = saved.get("space", " ")
    sources = [read_table(settings.data, settings, space) if settings.data else comparisons()]
    if settings.eval_data:
        sources.append(
            read_table(settings.eval_data, settings, space, ("validation", "test", "train"))
        )
    task = saved.get("task") or examples.task_of(sources[0], settings)
    layouts = [examples.layout_of(table, settings, task)._replace(space=space) for table in sources]
    model = Pretrained(settings, base=saved.get("base"))
    encoder = model.encoder
    if model.is_masked and task != "labels":
        raise sources[0].lacks(
            f"{settings.model} is a masked model, which needs a text and a label; see"
            " --text-column and --label-column"
        )
    if not model.is_masked and (settings.template or "").partition("{mask}")[2].count("{"):
        raise UsageError(f"{settings.model} reads from left to right; end --template at {{mask}}")

    converters = [converter_for(*pair, encoder) for pair in zip(sources, layouts)]
    unused = converters[0].unused
    advice = _NAME_THE_ANSWER if task == "text" else ""
    if task == "text" and unused and not saved and re.search(r"[\w:]\s*$", settings.template or ""):
        raise UsageError(
            f"--template ends as a prompt does, and the columns {unused} are not used{advice}. To"
            " learn the template's own text, end it with a full stop or a column."
        )
    print(f"task: {layouts[0].described()}")
    if unused and task == "rewards":
        print(f"the columns {unused} go to the reward, and not to the model")
    elif unused:
        print(f"not using the columns {unused}{advice}")
    parts = [converter.all() for converter in converters]
    words = {}
    if task == "labels":
        words = words_of(parts, sources[0], layouts[0], settings)
        shown = ", ".join(w if v == w else f"{v} = {w}" for v, w in list(words.items())[:12])
        print(f"labels: {shown}{', ...' * (len(words) > 12)}")
        encoder.choices = choices_for(words, settings, encoder)
    encoded: list[tuple[list[Example], list[Any]]]
    if task == "rewards":
        room = encoder.longest - settings.new_tokens
        encoded = [reward_rows(*three, encoder, room) for three in zip(parts, sources, layouts)]
    else:
        encoded = [encoder.all(part, table.name) for part, table in zip(parts, sources)]
    parts, rows = map(list, zip(*encoded))
    _check_tokens(model, [row for part in rows for row in part])
    _show(parts[0][0], rows[0][0], encoder)

    keys, is_old, trained_on = examples.keys_of(parts), layouts[0].is_of_release_0_3, 0
    if len(rows) == 1:
        taken = examples.split(keys[0], 200) if is_old else examples.split(keys[0])
        training, held_out = examples.parted(rows[0], keys[0], taken)
        held_keys = [key for key in keys[0] if key in taken]
    else:
        training, trained_on = examples.without(rows[0], keys[0], keys[1])
        held_out, held_keys = rows[1], keys[1]
    choosing = set(held_keys) if is_old or trained_on else examples.for_choosing(held_keys)
    test, held_out = examples.parted(held_out, held_keys, choosing)
    return Task(model, layouts[0], words, training, held_out, test, trained_on)


def words_of(
    parts: list[list[Example]], table: Table, layout: Layout, settings: Settings
) -> dict[str, str]:
    """Returns the word for each label of the examples. `table` may have names for its classes."""
    labels = (example.answer for part in parts for example in part)
    return label_words(labels, settings.labels, table.classes.get(str(layout.answer), []))


def _check_tokens(model: Pretrained, rows: list[Any]) -> None:
    if isinstance(rows[0], dict):
        return model.check_tokens(max(row["prompt_ids"]) for row in rows)
    if choices := model.encoder.choices:  # these targets are labels, not tokens
        return model.check_tokens([*choices.tokens.tolist(), *(int(r[0].max()) for r in rows)])
    return model.check_tokens(int(row.max()) for row in rows)


def _show(example: Example, row: Any, encoder: Encoder) -> None:
    if isinstance(row, dict):
        text = encoder.tokenizer.decode(row["prompt_ids"])[-600:] + "[[its own completion]]"
    else:
        text = encoder.shown(example, row)
    print(f"row {example.number} as the model reads it, with what it learns in [[ ]]:")
    print(textwrap.indent(text, "  | ", lambda _: True))


def _load(auto: Any, name: str, **keywords: Any) -> Any:
    """Calls `from_pretrained` of one of transformers' classes, and runs no code of the model's."""
    try:
        return auto.from_pretrained(name, trust_remote_code=False, **keywords)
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
    weights = (values_of(param).cpu().flatten().view(torch.uint8) for param in model.parameters())
    return sum(zlib.crc32(weight.numpy().data) for weight in weights)


class Pretrained:
    """Loads all of a model but its weights, so that a mistake shows before those are fetched.

    `base` is the fingerprint of the weights under the adapters. If it is None, loading sets it.
    """

    def __init__(
        self, settings: Settings, tokenizer_from: Path | None = None, base: int | None = None
    ) -> None:
        transformers.logging.disable_progress_bar()
        self._settings, self.base = settings, base
        name = settings.model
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
        auto = AutoModelForMaskedLM if self.is_masked else AutoModelForCausalLM
        dtype = torch.bfloat16 if self._settings.bf16 else torch.float32
        return _load(auto, str(tuned or self._settings.model), dtype=dtype).eval()

    def _with_adapters(self, rank: int, tuned: Path | None) -> Any:
        """Rebuilds the adapters' configuration, since a stored one can name a module to run."""
        import peft

        torch.manual_seed(0)  # for any weights that the files lack
        model = self.weights()
        if self.base not in (None, fingerprint := _fingerprint(model)):
            raise UsageError(
                f"{self._settings.model} has other weights than the base on which this run's"
                " adapters were trained; give that base as --model"
            )
        self.base = fingerprint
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
        """Returns the model to train and save, and transformers' model inside it if it has LoRA.

        `tuned` is a folder in which the run has saved its weights or adapters.
        """
        settings = self._settings
        trained = (
            self._with_adapters(settings.lora, tuned) if settings.lora else self.weights(tuned)
        )
        plain = trained.get_base_model() if settings.lora else trained
        if settings.fsdp:
            try:
                sharding.shard(trained, device)
            except ValueError as error:
                raise UsageError(f"--fsdp: {error}") from None
        return trained.to(device).eval(), plain


def comparisons(count: int = 2200, seed: int = 0) -> Table:
    """Returns the built-in task: to name the smaller of two numbers. No pair occurs twice."""
    chooser = random.Random(seed)
    pairs = chooser.sample([(a, b) for a in range(10, 100) for b in range(a + 1, 100)], count)
    rows = [
        {"prompt": "min({}, {}) =".format(*chooser.sample(pair, 2)), "answer": pair[0]}
        for pair in pairs
    ]
    return Table("the built-in task", ["prompt", "answer"], rows, {})


def reward_rows(
    examples: list[Example], table: Table, layout: Layout, encoder: Encoder, longest: int
) -> tuple[list[Example], list[Row]]:
    """Returns the usable examples, and their rows with a `prompt` and its tokens added."""
    as_written = Converter(table, layout, lambda value: value)

    def convert(example: Example) -> tuple[Example, Row]:
        if len(tokens := encoder.prompt(example, not layout.is_of_release_0_3)) > longest:
            raise UnusableRowError(
                f"with a prompt of more than the {max(longest, 0)} tokens that --max-length leaves"
                " beside --max-new-tokens"
            )
        row = table.rows[example.number - 1]
        is_chat = not layout.template and isinstance(row.get(str(layout.prompt)), list)
        prompt = messages_in(row, str(layout.prompt)) if is_chat else as_written.prompt_in(row)
        columns = dict.fromkeys(table.columns) | row
        return example, {**columns, "prompt": prompt, "prompt_ids": tokens}

    kept, rows = zip(*usable(examples, convert, table.name))
    return list(kept), list(rows)
