"""Turns examples into tokens, and marks the positions at which the model is scored.

`Encoder`, at the end, does that with three helpers. `Text` keeps data from becoming a control
token, `Choices` scores the words of labels, and `_Chat` finds the assistant's turns in a chat.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx.cli.runs import UsageError
from zogx.language.examples import MASK, Example, Messages
from zogx.language.tables import RefusedRowError, UnusableRowError, usable

_PRIVATE_USE = 0x100000  # where Unicode's last plane begins
_THOUGHTS = "<think>", "</think>"  # which chat templates look for in an answer
UNSCORED = -1  # the target of a position that has none
_MAX_CLASSES, _LONGEST_WORD = 1000, 200
_ADVICE = "For answers that are not a few classes, give --completion-column in its place."
# The chat template for a tokenizer that has none. It is saved with the model.
PLAIN_CHAT = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token or '' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_MARK = re.compile(r"zogxMark(\d+)End")  # plain letters, which a template's JSON leaves as they are
_CHARACTERS_IN_A_TOKEN = 16  # far above any language's mean
_SHOWN = 600  # characters of an example


class Text:
    """Tokenizes a template's output so that the data in it never becomes a control token.

    `guard` the data, fill a template with it, and `encode` the result. Guarding swaps the first
    character of each control token for one that no text has. Encoding swaps it back, and spells
    such a token out as ordinary text.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._ids = {token.content: number for number, token in added if token.special}
        self.control = set(self._ids.values())
        names = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(f"({names})")
        self._swaps = {_PRIVATE_USE + ord(name[0]) % 0xFFFE: name[0] for name in self._ids}

    def guard(self, value: Any, keeps: tuple[str, ...] = ()) -> Any:
        """Guards a string, or all strings in lists and dicts, such as a chat's messages."""

        def swapped(match: re.Match[str]) -> str:
            name = match[0]
            return name if name in keeps else chr(_PRIVATE_USE + ord(name[0]) % 0xFFFE) + name[1:]

        if isinstance(value, dict):
            keeps = _THOUGHTS if value.get("role") == "assistant" else keeps
            return {self.guard(key): self.guard(inner, keeps) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.guard(inner, keeps) for inner in value]
        return self._pattern.sub(swapped, value) if isinstance(value, str) else value

    def restored(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._swaps)

    def spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the tokens, with none added at the ends, and where each lies in the text."""
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        if self.restored(text) == text:
            tokens = self._tokenizer(text, **options)
            return tokens["input_ids"], tokens["offset_mapping"]
        ids, spans, at = [], [], 0
        for part in self._pattern.split(text):
            if part in self._ids:
                ids.append(self._ids[part])
                spans.append((at, at + len(part)))
            else:
                tokens = self._tokenizer(self.restored(part), split_special_tokens=True, **options)
                ids += tokens["input_ids"]
                spans += [(at + start, at + stop) for start, stop in tokens["offset_mapping"]]
            at += len(part)
        return ids, spans

    def encode(self, text: str, ends: bool = True) -> list[int]:
        """Returns the tokens, and with `ends` also those that the tokenizer puts around a text."""
        if self.restored(text) == text:
            return self._tokenizer.encode(text, add_special_tokens=ends, verbose=False)
        around = self._tokenizer.encode("a", add_special_tokens=ends)
        inner = [at for at, token in enumerate(around) if token not in self.control]
        return around[: inner[0]] + self.spans(text)[0] + around[inner[-1] + 1 :]


class Tokens(NamedTuple):
    """One row. The output at a position is scored on its target, where it has one."""

    ids: list[int]
    targets: list[int]


def label_words(labels: Iterable[str], given: str | None, names: list[str]) -> dict[str, str]:
    """Returns the word for each label: from --labels, the data's `names`, or the label itself."""
    counts = collections.Counter(labels)
    values = sorted(counts)
    if all(re.fullmatch(r"-?\d+(\.\d+)?", value) for value in values):
        values.sort(key=float)
    if given:
        words = [word.strip() for word in given.split(",")]
    else:
        named = {str(number): name for number, name in enumerate(names)}
        words = [named.get(value, value).replace("_", " ") for value in values]
    shown = f"{len(values)} values, {[v[:40] for v in values[:12]]}{'...' * (len(values) > 12)}"
    if not 2 <= len(values) <= _MAX_CLASSES or max(map(len, words)) > _LONGEST_WORD:
        raise UsageError(
            f"the label column has {shown}; it needs from 2 to {_MAX_CLASSES:,}, of up to"
            f" {_LONGEST_WORD} characters. {_ADVICE}"
        )
    if len(words) != len(values) or not all(words):
        raise UsageError(f"--labels has the words {words}, but the label column has {shown}")
    spellings = {unicodedata.normalize("NFKC", word).lower().removesuffix(".") for word in words}
    if not given and len(spellings) < len(words):
        raise UsageError(f"the label column has {shown}; spell each label in one way")
    rare = [value for value in values if counts[value] == 1]
    if 2 * len(rare) > counts.total():
        print(f"warning: nearly each row has a label of its own. {_ADVICE}")
    elif rare:
        print(f"warning: only one row has each of the labels {rare[:12]}; check that they are real")
    return dict(zip(values, words))


class Choices:
    """Label words as a tree of tokens. Only the tokens at which words part ways are scored.

    A target is then an edge of the tree, and it competes with the other edges of its fork.
    """

    def __init__(self, tokenizer: Any, words: dict[str, str], space: str) -> None:
        self.spelt = {value: space + word for value, word in words.items()}
        options = {"add_special_tokens": False, "split_special_tokens": True}
        spelt = {v: tuple(tokenizer(w, **options)["input_ids"]) for v, w in self.spelt.items()}
        distinct = set(spelt.values())
        if len(distinct) < len(set(words.values())) or len(distinct) < 2 or () in distinct:
            raise UsageError(
                f"the tokenizer cannot tell {list(words.values())} apart; see --labels"
            )
        if any(word[:end] in distinct for word in distinct for end in range(len(word))):
            stop = tokenizer.encode("a.", add_special_tokens=False)[-1]  # as for "card, card lost"
            spelt = {value: (*word, stop) for value, word in spelt.items()}
        forks: dict[tuple[int, ...], set[int]] = {}
        for word in spelt.values():
            for at, token in enumerate(word):
                forks.setdefault(word[:at], set()).add(token)
        edges = [(*stem, t) for stem, ends in forks.items() if len(ends) > 1 for t in sorted(ends)]
        numbers = {edge: number for number, edge in enumerate(edges)}
        self.tokens = torch.tensor([edge[-1] for edge in edges])
        self.rivals = torch.tensor([[a[:-1] == b[:-1] for b in edges] for a in edges])
        self.words: dict[str, Tokens] = {}
        for value, word in spelt.items():
            path = [numbers.get(word[: at + 1], UNSCORED) for at in range(len(word))]
            depth = max(at for at, edge in enumerate(path) if edge != UNSCORED) + 1
            self.words[value] = Tokens(list(word[:depth]), path[:depth])
        self.depth = max(len(word.ids) for word in self.words.values())

    def among_rivals(self, logits: Tensor, targets: Tensor) -> Tensor:
        self.tokens, self.rivals = self.tokens.to(logits.device), self.rivals.to(logits.device)
        return logits[:, self.tokens].masked_fill(~self.rivals[targets], -torch.inf)


def render(tokenizer: Any, messages: Messages, tools: Sequence[Any], **options: Any) -> str:
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_CHAT
    for role in sorted({message["role"] for message in messages} - _ROLES):
        if not re.search(f"['\"]{re.escape(role)}['\"]", str(tokenizer.chat_template)):
            raise RefusedRowError(
                f"with the role {role[:40]!r}, which the chat template does not know; rename it to"
                " system, user, assistant or tool"
            )
    try:
        return tokenizer.apply_chat_template(messages, tools or None, tokenize=False, **options)
    except Exception as error:  # a template may raise anything
        raise UnusableRowError(f"that the chat template refuses ({str(error)[:200]})") from None


def _with_tools(tokenizer: Any, messages: Messages, tools: Sequence[Any], **options: Any) -> str:
    """Renders a chat, and raises if the template has no place for its tools."""
    text = render(tokenizer, messages, tools, **options)
    if tools and text == render(tokenizer, messages, (), **options):
        raise UnusableRowError("with tools, which the chat template leaves out")
    return text


def chat_prompt(tokenizer: Any, messages: Messages, tools: Sequence[Any], **options: Any) -> str:
    """Returns the text after which the assistant writes. It continues a last message of its own."""
    if messages and messages[-1]["role"] == "assistant":
        if messages[-1].get("content"):
            return _with_tools(tokenizer, messages, tools, continue_final_message=True, **options)
        messages = messages[:-1]
    return _with_tools(tokenizer, messages, tools, add_generation_prompt=True, **options)


def _marked(number: int, message: dict[str, Any]) -> dict[str, Any]:
    """Marks the end of a message's text. An empty answer stays so, since templates test that."""
    text = message["content"].rstrip()
    if not text and message["role"] == "assistant":
        return message
    return {**message, "content": f"{text}zogxMark{number}End{message['content'][len(text) :]}"}


def _is_learnt(message: dict[str, Any]) -> bool:
    has_any = message["content"].strip() or message.get("tool_calls")
    return bool(message["role"] == "assistant" and has_any and message.get("weight", 1))


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


class _Chat:
    """Finds the assistant's turns in what a template writes for one chat.

    A template may rewrite a turn, as those of thinking models do, or make one of tool calls. So a
    mark is put at the end of each message's text. The marks in the template's output show where the
    messages went, and are then taken out.
    """

    def __init__(self, tokenizer: Any, messages: Messages, tools: Sequence[Any]) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self._messages = [_marked(*pair) for pair in enumerate(messages)]
        self.text = _with_tools(tokenizer, messages, tools)
        parts = _MARK.split(render(tokenizer, self._messages, tools))
        if "".join(parts[::2]) != self.text:
            raise UnusableRowError("with a message that the chat template rewrites")
        self._ends = {}  # where each message's text ends
        at = 0
        for before, number in zip(parts[::2], parts[1::2]):
            at = self._ends[int(number)] = at + len(before)

    def _ending(self, turns: int, **options: Any) -> tuple[int, str]:
        """Writes the first turns alone. Returns their last mark's place, and what follows it."""
        parts = _MARK.split(render(self._tokenizer, self._messages[:turns], self._tools, **options))
        if len(parts) < 3 or int(parts[-2]) not in self._ends:
            raise UnusableRowError("with a message that the chat template leaves out")
        return self._ends[int(parts[-2])], parts[-1]

    def answer(self, turn: int) -> tuple[int, int]:
        """Returns where this turn begins, which is after the prompt for it, and where it ends."""
        at, prompt = self._ending(turn, add_generation_prompt=True)
        start = at + _common_length(prompt, self.text[at : at + len(prompt)])
        if not (calls := self._messages[turn].get("tool_calls")):
            if turn not in self._ends:
                raise UnusableRowError("with an answer that the chat template leaves out")
            return start, self._ends[turn]
        # From the last call's name on, the turn reads as it would if the chat ended with it.
        name = calls[-1]["function"]["name"]
        at, rest = self._ending(turn + 1)
        limit = min((end for end in self._ends.values() if end > max(at, start)), default=None)
        places = [m.start() for m in re.finditer(re.escape(name), self.text[start:limit])]
        if not places or not all(call["function"]["name"] in rest for call in calls):
            raise UnusableRowError("with tool calls, which the chat template leaves out")
        ending = rest[rest.rindex(name) :].rstrip()
        lengths = {start + p: _common_length(ending, self.text[start + p : limit]) for p in places}
        return start, max((length, place + length) for place, length in lengths.items())[1]


def _encode_chat(
    tokenizer: Any, text: Text, messages: Messages, tools: Sequence[Any], longest: int
) -> Tokens:
    """Returns a chat's tokens, of which the answers are scored, each with the token that ends it.

    It stops soon after `longest` tokens from the first answer, since the rest would be cut.
    """
    turns = [turn for turn, message in enumerate(messages) if turn and _is_learnt(message)]
    if not turns:
        raise UnusableRowError("with no answer from the assistant")
    chat = _Chat(tokenizer, messages, tools)
    ids, spans = text.spans(chat.text)
    stops = [stop for _, stop in spans]
    targets, first = [UNSCORED] * len(ids), len(ids)
    for turn in turns:
        start, stop = chat.answer(turn)
        begin = bisect.bisect_right(stops, start)
        last = bisect.bisect_right(stops, stop) - 1
        is_cut_short = stops[last] < stop and ids[last + 1] not in text.control
        last += is_cut_short  # a token may hold the answer's last characters and a line break
        if ids[last] not in text.control or not messages[turn].get("tool_calls"):
            after = range(last + 1, min(last + 3, len(ids)))
            last = next((at for at in after if ids[at] in text.control), last)
        targets[begin : last + 1] = ids[begin : last + 1]
        if last > (first := min(first, begin)) + longest:
            break
    is_left_open = last == len(ids) - 1 and ids[last] not in text.control
    if is_left_open and tokenizer.eos_token_id is not None:
        return Tokens(ids, [*targets[1:], tokenizer.eos_token_id])
    return Tokens(ids[:last], targets[1 : last + 1])


class Encoder:
    """Turns examples into rows of up to `longest` tokens. For labels, first set `choices`."""

    choices: Choices | None = None

    def __init__(self, tokenizer: Any, longest: int, is_masked: bool = False) -> None:
        self.tokenizer, self.longest, self._is_masked = tokenizer, longest, is_masked
        self.text = Text(tokenizer)
        self.has_chats = tokenizer.chat_template not in (None, "", PLAIN_CHAT)
        self._end = [tokenizer.eos_token_id] if tokenizer.eos_token_id is not None else []

    def shortened(self, value: Any) -> Any:
        """Drops the middle of a huge text, which would be cut anyway, before it is tokenized."""
        most = _CHARACTERS_IN_A_TOKEN * self.longest
        if isinstance(value, dict):
            return {key: self.shortened(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.shortened, value))
        if not isinstance(value, str):
            return value
        value = value[:most] + value[-most:] if len(value) > 2 * most else value
        try:
            value.encode()
        except UnicodeEncodeError:
            raise UnusableRowError("with half of a surrogate pair, which is no character") from None
        return value

    def guard(self, value: Any) -> Any:
        """Prepares a row's value, so that no part of it becomes a control token."""
        return self.text.guard(self.shortened(value))

    def all(self, examples: Sequence[Example], name: str) -> tuple[list[Example], list[Tensor]]:
        """Returns the usable examples, and their rows. It reports those that it skips or cuts."""
        kept, rows, cut = zip(*usable(examples, lambda one: (one, *self.fitted(one)), name))
        if any(cut):
            print(f"{name}: cut {sum(cut)} of {len(rows)} rows to --max-length {self.longest}")
        return list(kept), list(rows)

    def fitted(self, example: Example) -> tuple[Tensor, bool]:
        """Returns the row, and whether it had to be cut."""
        whole = self._whole(example)
        return torch.tensor(self._cut(whole), dtype=torch.int32), len(whole.ids) > self.longest

    def row(self, example: Example) -> Tensor:
        return self.fitted(example)[0]

    def _is_chat(self, example: Example) -> bool:
        return example.messages is not None and (self.has_chats or not example.prompt)

    def prompt(self, example: Example, continues: bool = False) -> list[int]:
        """Returns the tokens after which the model writes.

        A chat's last answer is left out, unless the model `continues` it.
        """
        if not self._is_chat(example):
            return self.text.encode((example.prompt or example.answer).rstrip(" "))
        messages = list(example.messages or ())
        if continues:
            return self.text.encode(
                chat_prompt(self.tokenizer, messages, example.tools), ends=False
            )
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        text = render(self.tokenizer, messages, example.tools, add_generation_prompt=True)
        return self.text.encode(text, ends=False)

    def _whole(self, example: Example) -> Tokens:
        if self.choices:
            return self._labelled(example.prompt, self.choices.words[example.answer])
        if self._is_chat(example):
            chat = example.messages or [], example.tools
            return _encode_chat(self.tokenizer, self.text, *chat, self.longest)
        # A token begins with its space, so a space at the prompt's end belongs to the answer.
        asked = example.prompt.rstrip(" ")
        prompt = self.text.encode(asked)
        both = self.text.encode(example.prompt + example.answer)
        if both[: len(prompt)] == prompt:
            answer = both[len(prompt) :] + self._end
        else:  # a token would hold parts of both
            rest = example.prompt[len(asked) :] + example.answer
            answer = self.text.encode(rest, ends=False) + self._end
        return Tokens((prompt + answer)[:-1], ([UNSCORED] * len(prompt) + answer)[1:])

    def _labelled(self, prompt: str, word: Tokens) -> Tokens:
        assert self.choices
        if not self._is_masked:
            ids = self.text.encode(prompt.split(MASK)[0].rstrip(" "))
            return Tokens(ids + word.ids[:-1], [UNSCORED] * (len(ids) - 1) + word.targets)
        mask = self.tokenizer.mask_token
        head, _, tail = (prompt if MASK in prompt else f"{prompt} {MASK}.").rpartition(MASK)
        masks = mask * self.choices.depth
        ids = self.text.encode(head.replace(mask, "") + masks + tail.replace(mask, ""))
        targets, at = [UNSCORED] * len(ids), ids.index(self.tokenizer.mask_token_id)
        targets[at : at + len(word.targets)] = word.targets
        return Tokens(ids, targets)

    def _cut(self, row: Tokens) -> Tokens:
        """Shortens a long row: first the prompt's start, down to half the limit, then the end."""
        first = next((at for at, target in enumerate(row.targets) if target != UNSCORED), None)
        if first is None or len(row.ids) != len(row.targets):
            raise UnusableRowError("with no token to learn, or none before it")
        if (excess := len(row.ids) - self.longest) <= 0:
            return row
        kept = int(row.ids[0] in self.text.control)
        dropped = min(excess, max(first - self.longest // 2, 0))
        return Tokens(*((part[:kept] + part[kept + dropped :])[: self.longest] for part in row))

    def shown(self, example: Example, row: Tensor) -> str:
        """Writes a row as the model reads it, with what it learns in double brackets."""
        ids, targets = row.tolist()
        if self.choices:
            word = f"[[{self.choices.spelt[example.answer]}]]"
            count = len(self.choices.words[example.answer].ids) - 1
            if self._is_masked:
                masks = rf"(\s*{re.escape(self.tokenizer.mask_token)})+"
                text = re.sub(masks, lambda _: word, self.tokenizer.decode(ids))
            else:
                text = self.tokenizer.decode(ids[: len(ids) - count]) + word
        else:
            pairs = zip([*ids, targets[-1]], [UNSCORED, *targets])
            parts = itertools.groupby(pairs, lambda pair: pair[1] != UNSCORED)
            text = ""
            for is_learnt, part in parts:
                decoded = self.tokenizer.decode([token for token, _ in part if token != UNSCORED])
                text += f"[[{decoded}]]" if is_learnt else decoded
        half = _SHOWN // 2
        return text if len(text) <= _SHOWN else f"{text[:half]} ... {text[-half:]}"
