"""What a run learns: the pretrained model, its encoded rows, and their loss or reward."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import random
import re
import textwrap
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.language import examples, tables
from zogx.language.encoding import UNSCORED, Choices, Encoder, label_words
from zogx.language.examples import Converter, Example, Layout, messages_in
from zogx.language.settings import BUILT_IN, Settings
from zogx.language.tables import Row, Table, UnusableRowError, usable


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


def collate(rows: Sequence[Tensor], length: int = 0) -> dict[str, Tensor]:
    """Pads on the right, so that no position moves, to at least this length."""
    padded = torch.nn.utils.rnn.pad_sequence([row.T for row in rows], True, UNSCORED)
    padded = F.pad(padded, (0, 0, 0, max(length - padded.shape[1], 0)), value=UNSCORED)
    ids, targets = padded.long().unbind(2)
    batch = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "targets": targets}
    # Found here, since a mask would make each forward pass wait for a GPU.
    return {**batch, "places": (targets != UNSCORED).flatten().nonzero()[:, 0]}


def with_fewer_targets(batch: Mapping[str, Tensor], most: int, seed: int) -> dict[str, Tensor]:
    """Returns the batch with a random sample of its scored positions."""
    places, targets = batch["places"], batch["targets"]
    order = torch.randperm(len(places), generator=torch.Generator().manual_seed(seed))
    order = order.to(places.device)
    fewer = targets.flatten().index_fill(0, places[order[most:]], UNSCORED).view_as(targets)
    return {**batch, "targets": fewer, "places": places[order[:most].sort().values]}


_LOGITS_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 27}
# On a GPU, attention builds a plan for each new length of a batch.
_LENGTH_STEP = {"cpu": 1, "cuda": 64}


class Scorer:
    """`model` is transformers' own. PEFT's adapters are inside of it."""

    def __init__(
        self, model: Any, choices: Choices | None = None, longest: int | None = None
    ) -> None:
        self._longest = longest or 0
        self.model, self._choices, self.head = model, choices, model.get_output_embeddings()
        takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        self._options = {"use_cache": False} if takes_cache else {}
        # Some models scale or cap what the head gives. Those get all scored positions at once.
        probe = collate([torch.arange(8).repeat(2, 1)])
        with torch.no_grad():
            logits, hidden = self.forward(self._on_device(probe), None)
            self.is_plain = torch.equal(logits.float(), self.head(hidden).float())
        self._chunk = max(_LOGITS_AT_ONCE[logits.device.type] // logits.shape[1], 1)

    def collate(self, rows: Sequence[Tensor]) -> dict[str, Tensor]:
        step = _LENGTH_STEP[self.model.device.type]
        rounded = -(-max(row.shape[1] for row in rows) // step) * step
        return collate(rows, min(rounded, self._longest))

    def _on_device(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        names = "input_ids", "attention_mask", "targets", "places"
        return {name: batch[name].to(self.model.device, non_blocking=True) for name in names}

    def forward(self, batch: Mapping[str, Tensor], count: int | None) -> tuple[Tensor, Tensor]:
        """The logits of the first `count` scored positions, and the head's input for all."""
        found = []

        def select(_: Any, args: tuple[Tensor, ...]) -> Tensor:
            found.append(args[0].flatten(0, 1).index_select(0, batch["places"]))
            return found[0][None, :count]

        with self.head.register_forward_pre_hook(select):
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
            logits = self.model(**inputs, **self._options).logits
        return logits[0], found[0]

    def tokens(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """For each scored position, its loss, and for labels the likeliest of its choices."""
        batch = self._on_device(batch)
        targets = batch["targets"].flatten()[batch["places"]]
        size = self._chunk if self.is_plain else len(targets)
        logits, hidden = self.forward(batch, size)
        parts = []
        for start in range(0, len(targets), size):
            part = slice(start, start + size)
            parts.append(self._judge(self.head(hidden[part]) if start else logits, targets[part]))
        losses, chosen = map(torch.cat, zip(*parts))
        return losses, chosen

    def _judge(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if not self._choices:  # as the likeliest token would take another pass over the logits
            losses = F.cross_entropy(logits.float(), targets, reduction="none")
            return losses, targets
        logits = self._choices.among_rivals(logits, targets).float()
        return F.cross_entropy(logits, targets, reduction="none"), logits.argmax(1)

    def loss(self, batch: Mapping[str, Tensor], for_guided: bool = False) -> Tensor:
        """The mean loss of a token. `for_guided`, its graph holds no logits."""
        if not (for_guided and self.is_plain):
            return self.tokens(batch)[0].double().mean()
        batch = self._on_device(batch)
        targets, hidden = batch["targets"].flatten()[batch["places"]], self.forward(batch, 0)[1]
        total = hidden.new_zeros((), dtype=torch.float64)
        for own, wanted in zip(hidden.split(self._chunk), targets.split(self._chunk)):
            loss = self._judge(self.head(own), wanted)[0].double().sum()
            if own.requires_grad:  # a term of 0 carries the gradient, and the logits can go
                (error,) = torch.autograd.grad(loss, own)
                loss = loss.detach() + (error * (own - own.detach())).sum()
            total = total + loss
        return total / len(targets)

    @torch.no_grad()
    def evaluate(self, rows: Sequence[Tensor], size: int) -> dict[str, float]:
        """The mean loss of a token, and for labels the accuracy. Processes share the work."""
        rows = sorted(rows, key=lambda row: row.shape[1])
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        sums = torch.zeros(3, dtype=torch.float64, device=self.model.device)
        for start in range(rank * size, len(rows) + rank * size, ranks * size):
            own = rows[start : start + size]  # with none, it still has to gather its shards
            batch = self._on_device(self.collate(own or rows[:1]))
            losses, chosen = self.tokens(batch)
            runs.tick("evaluating rows", min(start + size, len(rows)), len(rows))
            is_wrong = chosen != batch["targets"].flatten()[batch["places"]]
            owners = batch["places"] // batch["targets"].shape[1]
            mistakes = owners.new_zeros(size).index_add_(0, owners, is_wrong.long())
            if own:
                sums[0] += losses.double().sum()
                sums[1] += len(losses)
                sums[2] += mistakes.count_nonzero()
        if ranks > 1:
            dist.all_reduce(sums)
        total, count, wrong = sums.tolist()
        return {"loss": total / count} | (
            {"accuracy": 1 - wrong / len(rows)} if self._choices else {}
        )


def new_tokens(settings: Settings) -> int:
    return settings.max_new_tokens or (4 if settings.reward == BUILT_IN else 64)


def comparisons(count: int = 2200, seed: int = 0) -> Table:
    """Which of two numbers is the smaller? No pair of numbers occurs twice."""
    chooser = random.Random(seed)
    pairs = chooser.sample([(a, b) for a in range(10, 100) for b in range(a + 1, 100)], count)
    rows = [
        {"prompt": "min({}, {}) =".format(*chooser.sample(pair, 2)), "answer": pair[0]}
        for pair in pairs
    ]
    return Table("the built-in task", ["prompt", "answer"], rows, {})


def first_number_is_right(completions: list[str], answer: list[Any], **_: Any) -> list[float]:
    numbers = (re.findall(r"-?\d+", completion)[:1] for completion in completions)
    return [float(found == [str(right)]) for found, right in zip(numbers, answer)]


def function_named(name: str) -> Callable[..., Any]:
    if name == BUILT_IN:
        return first_number_is_right
    file, _, function = name.rpartition(":")
    if not file:
        raise UsageError(f"--reward is {name!r}; give a file that exists, as in FILE.py:FUNCTION")
    if not callable(reward := runs.load_from_file(file, function)):
        raise UsageError(f"{file} has no function {function!r}")
    return reward


@contextlib.contextmanager
def as_usage_errors(name: str) -> Iterator[None]:
    """A block that calls the reward function. Its errors become one line, with their place."""
    try:
        with runs.naming_lines_of(name.rpartition(":")[0]):
            yield
    except (TypeError, ValueError) as error:  # in the call itself, or in what it returned
        raise UsageError(f"--reward {name}: {error}") from None


def rows_of(
    examples: list[Example], table: Table, layout: Layout, encoder: Encoder, longest: int
) -> tuple[list[Example], list[Row]]:
    """Each row gets a `prompt` and its tokens, and keeps its other columns for the function."""
    as_written = Converter(table, layout, lambda value: value)

    def convert(example: Example) -> tuple[Example, Row]:
        if len(tokens := encoder.prompt(example)) > longest:
            raise UnusableRowError(
                f"with a prompt of more than the {max(longest, 0)} tokens that --max-length leaves"
                " beside --max-new-tokens"
            )
        row = table.rows[example.number - 1]
        is_chat = not layout.template and isinstance(row.get(str(layout.prompt)), list)
        prompt = messages_in(row, str(layout.prompt)) if is_chat else as_written.prompt_in(row)
        return example, {
            **dict.fromkeys(table.columns),
            **row,
            "prompt": prompt,
            "prompt_ids": tokens,
        }

    kept, rows = zip(*usable(examples, convert, table.name))
    return list(kept), list(rows)


_NAME_THE_ANSWER = "; to learn one as the answer, give --completion-column, or --label-column"
EVALUATION_SPLITS = "validation", "test", "train"


class Task(NamedTuple):
    model: Pretrained
    layout: Layout
    words: dict[str, str]  # for each label's value
    training: list[Any]
    held_out: list[Any]
    trained_on: int  # how many of the held-out rows are in the training rows too

    @property
    def choices(self) -> Choices | None:
        return self.model.encoder.choices


def read(name: str, settings: Settings, splits: tuple[str, ...] = ("train",)) -> Table:
    floats = float if settings.reward else tables.Decimal
    return tables.read(name, splits, not settings.no_quoting, floats)


def converter_for(
    table: Table, found: Layout, encoder: Encoder, needs_answer: bool = True
) -> Converter:
    """Only plain text keeps its control tokens, since it may hold chats that are written out."""
    guard = encoder.shortened if found.task == "text" else encoder.guard
    return Converter(table, found, guard, needs_answer)


def choices_for(words: dict[str, str], settings: Settings, encoder: Encoder) -> Choices:
    starts_line = (settings.template or "").split("{mask}")[0].endswith("\n")
    return Choices(encoder.tokenizer, words, "" if starts_line else " ")


def load(settings: Settings, saved: dict[str, Any] | None = None) -> Task:
    """Reads and encodes the rows. `saved` is the record of a run that is resumed."""
    found = [read(settings.data, settings) if settings.data else comparisons()]
    if settings.eval_data:
        found.append(read(settings.eval_data, settings, EVALUATION_SPLITS))
    task = (saved and saved["task"]) or examples.task_of(found[0], settings)
    space = (saved or {}).get("space", " ")
    layouts = [examples.layout_of(table, settings, task)._replace(space=space) for table in found]
    model = Pretrained(settings, base=(saved or {}).get("base"))
    encoder = model.encoder
    if model.is_masked and task != "labels":
        raise found[0].lacks(
            f"{settings.model} is a masked model, which needs a text and a label; see"
            " --text-column and --label-column"
        )
    if not model.is_masked and (settings.template or "").partition("{mask}")[2].count("{"):
        raise UsageError(f"{settings.model} reads from left to right; end --template at {{mask}}")

    converters = [converter_for(*pair, encoder) for pair in zip(found, layouts)]
    unused, advice = converters[0].unused, _NAME_THE_ANSWER * (task == "text")
    if task == "text" and unused and not saved and re.search(r"[\w:]\s*$", settings.template or ""):
        raise UsageError(
            f"--template ends as a prompt does, and the columns {unused} are not used{advice}. To"
            " learn the template's own text, end it with a full stop or a column."
        )
    print(f"task: {layouts[0].described()}")
    if unused and task != "rewards":
        print(f"not using the columns {unused}{advice}")
    parts, words = [converter.all() for converter in converters], {}
    if task == "labels":
        words = _words(parts, settings, found[0].classes.get(str(layouts[0].answer), []))
        encoder.choices = choices_for(words, settings, encoder)
    encoded: list[tuple[list[Example], list[Any]]]
    if task == "rewards":
        room = encoder.longest - new_tokens(settings)
        encoded = [rows_of(*three, encoder, room) for three in zip(parts, found, layouts)]
    else:
        encoded = [encoder.all(part, table.name) for part, table in zip(parts, found)]
    parts, rows = map(list, zip(*encoded))
    _check_tokens(model, [row for part in rows for row in part])
    _show(parts[0][0], rows[0][0], encoder)

    keys = examples.keys_of(parts)
    if len(rows) == 1:
        return Task(model, layouts[0], words, *examples.split(rows[0], keys[0]), 0)
    training, trained_on = examples.without(rows[0], keys[0], keys[1])
    return Task(model, layouts[0], words, training, rows[1], trained_on)


def _words(parts: list[list[Example]], settings: Settings, names: list[str]) -> dict[str, str]:
    words = label_words((e.answer for part in parts for e in part), settings.labels, names)
    shown = ", ".join(w if v == w else f"{v} = {w}" for v, w in list(words.items())[:12])
    print(f"labels: {shown}{', ...' * (len(words) > 12)}")
    return words


def _check_tokens(model: Pretrained, rows: list[Any]) -> None:
    if isinstance(rows[0], dict):
        return model.check_tokens(max(row["prompt_ids"]) for row in rows)
    if choices := model.encoder.choices:  # whose targets are no tokens
        return model.check_tokens([*choices.tokens.tolist(), *(int(r[0].max()) for r in rows)])
    return model.check_tokens(int(row.max()) for row in rows)


def _show(example: Example, row: Any, encoder: Encoder) -> None:
    if isinstance(row, dict):
        text = encoder.tokenizer.decode(row["prompt_ids"])[-600:] + "[[its own completion]]"
    else:
        text = encoder.shown(example, row)
    print(f"row {example.number} as the model reads it, with what it learns in [[ ]]:")
    print(textwrap.indent(text, "  | ", lambda _: True))


def with_columns(settings: Settings, found: Layout) -> Settings:
    """Returns the settings with the columns named, so that another file is read as this one was."""
    answer = {"labels": "label_column", "completions": "completion_column"}.get(found.task)
    uses_text = not settings.template or "{text}" in settings.template
    named: dict[str, Any] = {answer: found.answer} if answer else {}
    return dataclasses.replace(settings, text_column=found.prompt if uses_text else None, **named)
