"""Printing. Stored text comes from models and their users, so none reaches a terminal raw."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import sys
import unicodedata
from collections.abc import Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

# Control characters but newline and tab, and those that reorder or break lines.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int | None = None) -> str:
    if width is not None:
        text = text[: 8 * width]  # Enough to fill the line, without working through megabytes.
    line = escape(" ".join(filter(None, map(str.strip, re.split(r"[\n\t]", text)))))
    return line if width is None or len(line) <= width else f"{line[: width - 3]}..."


def note(text: str) -> None:
    """One line for the person, kept out of what a pipe reads."""
    print(one_line(text), file=sys.stderr)


def count(number: int, singular: str, plural: str | None = None) -> str:
    return f"{number:,} {singular if number == 1 else plural or f'{singular}s'}"


def as_text(value: Any) -> str:
    if isinstance(value, datetime):
        return value.replace(tzinfo=None).isoformat(" ", "seconds")
    plain = _strict(value)
    if isinstance(value, float) and plain is None:
        return str(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def print_json(value: Any) -> None:
    print(json.dumps(_strict(value), allow_nan=False))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], width: int | None) -> None:
    """Aligned columns, with each cell cut to `width` characters."""
    table = [[one_line(cell, width) for cell in row] for row in (header, *rows)]
    widths = [max(map(_columns, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (cell + " " * (w - _columns(cell)) for cell, w in zip(row, widths, strict=True))
        print("  ".join(cells).rstrip())


def _columns(text: str) -> int:
    if text.isascii():
        return len(text)
    visible = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)


def _strict(value: Any) -> Any:
    """The value as standard JSON has it, which is without NaN or infinities."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {as_text(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {f.name: _strict(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value)
