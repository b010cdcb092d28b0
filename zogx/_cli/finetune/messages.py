"""Chats as people store them, in the one form that transformers' chat templates take."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from zogx._cli.finetune.rows import UnusableRowError, text_in
from zogx._cli.finetune.tables import Row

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


def _text_of(content: Any, role: str) -> str:
    is_parts = isinstance(content, list) and all(
        isinstance(p, dict) and "type" in p for p in content
    )
    if isinstance(content, list) and all(
        isinstance(p, dict) and p.get("text") is not None for p in content
    ):
        return "".join(str(part["text"]) for part in content)
    if isinstance(content, (dict, list)):
        if role == "tool" and not is_parts:
            return json.dumps(content, ensure_ascii=False, default=str)
        raise UnusableRowError("with content other than text")
    return text_in({"content": content}, "content", required=False)


def _message(turn: Any, column: str) -> dict[str, Any]:
    turn = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
    if not (speaker := str(turn.pop("from", turn.get("role", ""))).lower()):
        raise UnusableRowError(f"with an entry in {column!r} that has no role")
    refuse_media(turn)
    role, content = _ROLES.get(speaker, speaker), turn.pop("value", turn.get("content", ""))
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if role == "function_call":  # ShareGPT's
        role, content, calls = "assistant", "", content
    message = {**turn, "role": role, "content": _text_of(content, role)}
    return {**message, "tool_calls": _calls(calls)} if calls else message


def messages_in(row: Row, column: str, role: str | None = None) -> Messages:
    """Takes OpenAI's `role` and `content`, or ShareGPT's `from` and `value`.

    Given a `role`, it also takes one text. Without one, it takes the turns' JSON, as a CSV has it.
    """
    turns = row.get(column)
    if role is None and isinstance(turns, str):
        with contextlib.suppress(UnusableRowError):
            turns = _decoded(turns, "messages")
    if isinstance(turns, list):
        return [_message(turn, column) for turn in turns]
    if role is None:
        raise UnusableRowError(f"with no list of messages in {column!r}")
    return [{"role": role, "content": text_in(row, column)}]
