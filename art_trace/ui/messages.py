"""A stored message as a reader sees it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from art_trace.cli.output import as_text
from art_trace.wire.normal import normal_message
from art_trace.wire.shapes import as_object


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Said:
    role: str
    name: str
    text: str
    reasoning: str
    refusal: str
    tool_calls: tuple[ToolCall, ...]
    answers: str
    """The id of the tool call whose result this is."""
    attachments: str
    """Never shown, but two messages that differ only in an image are not the same."""

    @cached_property
    def gist(self) -> tuple[object, ...]:
        """What survives a client's echo, which drops reasoning and re-serialises arguments."""
        calls = tuple((call.name, _canonical(call.arguments)) for call in self.tool_calls)
        return self.role, self.text, self.attachments, calls


def read_message(stored: Any) -> Said:
    message = normal_message(stored if isinstance(stored, dict) else {"content": stored})
    content = message["content"]
    parts = content if isinstance(content, list) else []
    legacy = [{"function": message["function_call"]}] if "function_call" in message else []
    return Said(
        role=message["role"],
        name=_text(message.get("name")),
        text="\n".join(map(_part, parts)) if parts else _text(content),
        reasoning=_text(message.get("reasoning_content")),
        refusal=_text(message.get("refusal")),
        tool_calls=tuple(map(_tool_call, [*message.get("tool_calls", []), *legacy])),
        answers=_text(message.get("tool_call_id")),
        attachments="".join(as_text(part) for part in parts if "text" not in part),
    )


def tool_name(tool: Any) -> str:
    """Of a tool's definition, or of a call to it."""
    return _text(_function(tool).get("name") or as_object(tool).get("type")) or "?"


def _tool_call(call: dict[str, Any]) -> ToolCall:
    function = _function(call)
    arguments = function.get("arguments", function.get("input"))
    return ToolCall(_text(call.get("id")), tool_name(call), _text(arguments))


def _function(tool: Any) -> dict[str, Any]:
    fields = as_object(tool)
    return as_object(fields.get("function") or fields.get("custom") or fields)


def _part(part: dict[str, Any]) -> str:
    """Images and files are named, not loaded: their addresses could lead anywhere."""
    return _text(part["text"]) if "text" in part else f"[{_text(part.get('type')) or 'attachment'}]"


def _text(value: Any) -> str:
    return "" if value is None else as_text(value)


def _canonical(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments
