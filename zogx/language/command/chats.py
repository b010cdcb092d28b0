"""Finds the assistant's turns in what a chat template writes.

A template may rewrite a turn, as those of thinking models do, or make one of tool calls. So a mark
is put at the end of each message's text. The marks in the template's output show where the
messages went, and are then taken out.
"""

from __future__ import annotations

import bisect
import os
import re
from collections.abc import Sequence
from typing import Any

from zogx.language.command.labels import UNSCORED, Tokens
from zogx.language.command.messages import Messages
from zogx.language.command.rows import RefusedRowError, UnusableRowError
from zogx.language.text import Text

# For a tokenizer with none of its own. It is saved with the model.
PLAIN_CHAT = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token or '' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_MARK = re.compile(r"zogxMark(\d+)End")  # of letters, which a template's JSON leaves as they are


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


def _marked(number: int, message: dict[str, Any]) -> dict[str, Any]:
    """An answer with no text stays so, since templates ask whether it has any."""
    text = message["content"].rstrip()
    if not text and message["role"] == "assistant":
        return message
    return {**message, "content": f"{text}zogxMark{number}End{message['content'][len(text) :]}"}


def _is_learnt(message: dict[str, Any]) -> bool:
    has_any = message["content"].strip() or message.get("tool_calls")
    return bool(message["role"] == "assistant" and has_any and message.get("weight", 1))


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


class _Chat:
    """One chat as the template writes it."""

    def __init__(self, tokenizer: Any, messages: Messages, tools: Sequence[Any]) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self._messages = [_marked(*pair) for pair in enumerate(messages)]
        self.text = render(tokenizer, messages, tools)
        if tools and self.text == render(tokenizer, messages, ()):
            raise UnusableRowError("with tools, which the chat template leaves out")
        parts = _MARK.split(render(tokenizer, self._messages, tools))
        if "".join(parts[::2]) != self.text:
            raise UnusableRowError("with a message that the chat template rewrites")
        self._ends, at = {}, 0  # where each message's text ends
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
        start = at + _shared(prompt, self.text[at : at + len(prompt)])
        if not (calls := self._messages[turn].get("tool_calls")):
            if turn not in self._ends:
                raise UnusableRowError("with an answer that the chat template leaves out")
            return start, self._ends[turn]
        # From the last call's name on, the turn reads as it would if the chat ended with it.
        name, (at, rest) = calls[-1]["function"]["name"], self._ending(turn + 1)
        limit = min((end for end in self._ends.values() if end > max(at, start)), default=None)
        places = [m.start() for m in re.finditer(re.escape(name), self.text[start:limit])]
        if not places or not all(call["function"]["name"] in rest for call in calls):
            raise UnusableRowError("with tool calls, which the chat template leaves out")
        ending = rest[rest.rindex(name) :].rstrip()
        lengths = {start + p: _shared(ending, self.text[start + p : limit]) for p in places}
        return start, max((length, place + length) for place, length in lengths.items())[1]


def encoded(
    tokenizer: Any, text: Text, messages: Messages, tools: Sequence[Any], longest: int
) -> Tokens:
    """Only the answers count, each with the token that ends it.

    It stops soon after `longest` tokens from the first answer, since the rest would be cut.
    """
    turns = [turn for turn, message in enumerate(messages) if turn and _is_learnt(message)]
    if not turns:
        raise UnusableRowError("with no answer from the assistant")
    chat = _Chat(tokenizer, messages, tools)
    ids, spans = text.spans(chat.text)
    stops, targets, first = [stop for _, stop in spans], [UNSCORED] * len(ids), len(ids)
    for turn in turns:
        start, stop = chat.answer(turn)
        begin, last = bisect.bisect_right(stops, start), bisect.bisect_right(stops, stop) - 1
        is_cut_short = stops[last] < stop and ids[last + 1] not in text.control
        last += is_cut_short  # a token may hold the answer's last characters and a line break
        if ids[last] not in text.control or not messages[turn].get("tool_calls"):
            after = range(last + 1, min(last + 3, len(ids)))
            last = next((at for at in after if ids[at] in text.control), last)
        targets[begin : last + 1] = ids[begin : last + 1]
        if last > (first := min(first, begin)) + longest:
            break
    if (
        last == len(ids) - 1
        and ids[last] not in text.control
        and tokenizer.eos_token_id is not None
    ):
        return Tokens(ids, [*targets[1:], tokenizer.eos_token_id])  # the template left it open
    return Tokens(ids[:last], targets[1 : last + 1])
