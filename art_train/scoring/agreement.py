"""How far a sampled reply does what a logged one did, from 0 to 1."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import product
from typing import Any, NamedTuple

from art_trace import Message
from art_trace.core.transcript import ParsedMessage, parse_message
from art_train.policy.value_types import Schema, branches, properties_of

_LONGEST_ANSWER = 12
"""In words. Longer text can be right in too many ways to be compared."""
_RIGHT_KIND, _RIGHT_PARTS = 0.25, 0.5
"""What a reply that is not equal can earn. Their sum is below 1, so being right always pays."""
_MAX_DEPTH = 50


class _Choice(NamedTuple):
    """A value of an enum. Words that it shares with another make it no nearer to being right."""

    text: str


def agreement(
    sampled: Message,
    logged: Message,
    tools: Sequence[dict[str, Any]] = (),
    answer_schema: Schema | None = None,
) -> float:
    """1 for the same action, 0 for another tool or kind of reply, and between for a near miss."""
    ours, theirs = parse_message(sampled), parse_message(logged)
    if ours.tool_calls or theirs.tool_calls:
        return _calls_agree(ours, theirs, tools)
    if not ours.key.text:
        return 0.0
    if is_free_text(logged):
        return 1.0  # All that can be told is that it answered, and called no tool.
    schema = answer_schema or {}
    # An answer is JSON if it parses, even where the schema wants a string.
    return _credit(*(_meaning(_parsed(_answer(m)), schema) for m in (ours, theirs)))


def is_free_text(reply: Message) -> bool:
    """Whether it is prose, and no tool call, JSON or short answer."""
    message = parse_message(reply)
    meaning = _meaning(_answer(message), {})
    is_long = isinstance(meaning, str) and len(meaning.split()) > _LONGEST_ANSWER
    return is_long and not message.tool_calls


def _answer(message: ParsedMessage) -> str:
    """Without reasoning, a code fence around it, or a full stop."""
    text = message.key.text
    if text.startswith("```") and text.endswith("```"):
        text = text.partition("\n")[2].removesuffix("```")
    return text.strip().removesuffix(".")


def _calls_agree(ours: ParsedMessage, theirs: ParsedMessage, tools: Sequence[Any]) -> float:
    """Parallel calls are paired in any order, best first. One that has no pair counts as 0."""
    functions = (_as_schema(_as_schema(tool).get("function")) for tool in tools)
    schemas = {f.get("name"): _as_schema(f.get("parameters")) for f in functions}
    left, right = (
        [(c.name, _meaning(c.arguments, schemas.get(c.name, {})) or {}) for c in m.tool_calls]
        for m in (ours, theirs)
    )
    pairs = [
        (_credit(left[i][1], right[j][1]), i, j)
        for i, j in product(range(len(left)), range(len(right)))
        if left[i][0] == right[j][0]
    ]
    total, taken_left, taken_right = 0.0, set(), set()
    for credit, i, j in sorted(pairs, reverse=True):
        if i not in taken_left and j not in taken_right:
            total += credit
            taken_left.add(i)
            taken_right.add(j)
    return total / max(len(left), len(right))


def _credit(ours: Any, theirs: Any) -> float:
    return 1.0 if ours == theirs else _RIGHT_KIND + _RIGHT_PARTS * _overlap(ours, theirs)


def _overlap(ours: Any, theirs: Any) -> float:
    """The share of fields, items or words that two meanings have in common."""
    if ours == theirs:
        return 1.0
    if isinstance(ours, dict) and isinstance(theirs, dict):
        shared = sum(_overlap(value, theirs[key]) for key, value in ours.items() if key in theirs)
        return shared / len(ours.keys() | theirs.keys())
    if isinstance(ours, list) and isinstance(theirs, list):
        shared = sum(max((_overlap(a, b) for b in theirs), default=0.0) for a in ours)
        return shared / max(len(ours), len(theirs))
    if isinstance(ours, str) and isinstance(theirs, str):
        words, other_words = set(ours.split()), set(theirs.split())
        return len(words & other_words) / len(words | other_words)
    return 0.0


def _meaning(value: Any, schema: Schema, root: Schema | None = None, depth: int = 0) -> Any:
    """One form for all the ways to write a value: numbers, lists, dicts, None, choices and text."""
    if depth > _MAX_DEPTH:
        return "(too deep)"
    root = schema if root is None else root
    schema = _resolved(schema, root)
    kinds = schema.get("type")
    is_text = kinds == "string" or (isinstance(kinds, list) and "string" in kinds)
    if isinstance(value, str) and not is_text and (parsed := _parsed(value)) is not value:
        return _meaning(parsed, schema, root, depth + 1)
    if isinstance(value, dict):
        return _fields(value, properties_of(schema), root, depth)
    if isinstance(value, list):
        each = _as_schema(schema.get("items"))
        items = [_meaning(item, each, root, depth + 1) for item in value]
        return sorted(items, key=repr) if schema.get("uniqueItems") else items
    if value is None:
        return None
    if type(value) in (int, float, Decimal) and not is_text:
        return Decimal(str(value))
    text = str(value).strip()
    # Text of several lines is usually code, whose case and indentation matter.
    text = text if "\n" in text else " ".join(text.casefold().split())
    return _Choice(text) if "enum" in schema else text


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError, ArithmeticError):
        return json.loads(text, parse_float=Decimal, parse_constant=str)
    return text


def _resolved(schema: Schema, root: Schema) -> Schema:
    """Pydantic puts an enum or a nested model behind `$ref`, and an optional field in `anyOf`."""
    found = [branch for branch in branches(schema, root) if branch["type"] != "null"]
    return found[0] if len(found) == 1 else schema


def _fields(value: dict[str, Any], properties: Schema, root: Schema, depth: int) -> dict[str, Any]:
    """Without those that say nothing: nulls, and what the schema has as the default."""
    fields = {}
    for name in sorted(value):
        schema = _as_schema(properties.get(name))
        meaning = _meaning(value[name], schema, root, depth + 1)
        default = _meaning(schema.get("default"), schema, root, depth + 1)
        if meaning not in (None, default):
            fields[name] = meaning
    return fields


def _as_schema(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}
