"""Chats as people store them, in the one form that transformers' chat templates take."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from zogx.language.command.rows import UnusableRowError, text_in
from zogx.language.command.tables import Row

Messages = list[dict[str, Any]]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool", "function_response": "tool"}
_MEDIA = "image", "images", "image_url", "audio", "audios", "video", "videos"


def refuse_media(fields: Row) -> None:
    if found := [key for key in fields if key.lower() in _MEDIA and fields[key]]:
        raise UnusableRowError(
            f"with content other than text, in {found[0]!r} (drop it to train on the text)"
        )


def _decoded(value: Any, what: str) -> Any:
    """Takes a value, or its JSON as a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UnusableRowError(f"with {what} that are not JSON") from None


def functions(value: Any, what: str) -> list[dict[str, Any]]:
    """Returns tools or calls, each as {"type": "function", "function": {"name": ...}}."""
    entries, found = _decoded(value or [], what), []
    for entry in entries if isinstance(entries, list) else [entries]:
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise UnusableRowError(f"with {what} that have no name")
        outer = entry if function is not entry else {}
        found.append({"type": "function", **outer, "function": dict(function)})
    return found


def _calls(value: Any) -> list[dict[str, Any]]:
    calls = functions(value, "tool calls")
    for function in (call["function"] for call in calls):
        function["arguments"] = _decoded(function.get("arguments") or {}, "a call's arguments")
    return calls


def _text_of_part(part: Any) -> str:
    fields = part if isinstance(part, dict) else {}
    if fields.get("text") is not None:
        return text_in(fields, "text", required=False)
    if fields.get("type") != "text":
        raise UnusableRowError(f"with content other than text parts ({fields.get('type')!r:.40})")
    if fields.get("value") is None:
        raise UnusableRowError("with a text part that has neither 'text' nor 'value'")
    return text_in(fields, "value", required=False)


def _text_of(content: Any, role: str) -> str:
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and ("type" in part or "text" in part) for part in content
    )
    if role == "tool" and isinstance(content, (dict, list)) and not is_parts:
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        return "".join(map(_text_of_part, content))
    return text_in({"content": content}, "content", required=False)


def _message(turn: Any, column: str) -> dict[str, Any]:
    turn = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
    if not (speaker := str(turn.pop("from", turn.get("role", ""))).strip().lower()):
        raise UnusableRowError(f"with an entry in {column!r} that has no role")
    refuse_media(turn)
    role, content = _ROLES.get(speaker, speaker), turn.pop("value", turn.get("content", ""))
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if role == "function_call":  # ShareGPT's
        role, content, calls = "assistant", "", content
    message = {**turn, "role": role, "content": _text_of(content, role)}
    if role == "user" and not message["content"].strip():
        raise UnusableRowError(f"with an empty question in {column!r}")
    return {**message, "tool_calls": _calls(calls)} if calls else message


def as_turns(value: Any) -> Any:
    """Returns a list for one message, or for the JSON of messages. Other values stay the same."""
    if isinstance(value, str) and value.startswith(("[{'role':", "[{'content':", "[{'from':")):
        raise UnusableRowError("with messages as Python prints them (write them by json.dumps)")
    with contextlib.suppress(UnusableRowError):
        found = _decoded(value, "messages")
        turns = found if isinstance(found, list) else [found]
        keys = set(turns[0]) if turns and isinstance(turns[0], dict) else set()
        if (
            keys >= {"role", "content"}
            or keys >= {"role", "tool_calls"}
            or keys >= {"from", "value"}
        ):
            return turns
    return value


def messages_in(row: Row, column: str, role: str | None = None) -> Messages:
    """Takes OpenAI's `role` and `content`, or ShareGPT's `from` and `value`.

    Given a `role`, it also takes one text.
    """
    if isinstance(turns := row.get(column), list):
        return [_message(turn, column) for turn in turns]
    if role is None:
        raise UnusableRowError(f"with no list of messages in {column!r}")
    return [{"role": role, "content": text_in(row, column)}]


def as_prompt(messages: Messages, count: int | None = None) -> Messages:
    """Marks the first `count` messages as not to be learnt: by default, up to the last question."""
    if count is None:
        count = max((at for at, one in enumerate(messages) if one["role"] == "user"), default=0)
    return [{**message, "weight": 0} for message in messages[:count]] + messages[count:]
