"""The JSON values of a file, one at a time: lines, an array or pretty-printed, in any UTF."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from art_trace.formats.report import BadFile

Values = Iterator[tuple[str, Any]]
"""Each value, after the words that locate it in an error."""

MAX_VALUE_CHARACTERS = 256 << 20

_CHUNK = 1 << 20
_LONGEST_TOKEN = len("-Infinity")
# Files that were joined have byte order marks in the middle, and DOS ended a file with Ctrl-Z.
_CONTENT = re.compile(r"[^\s\ufeff\x1a]")
_UNDECODED = re.compile(r"[\udc80-\udcff]")
_DECODER = json.JSONDecoder()


def values(name: str, file: IO[bytes], encoding: str) -> Values:
    """The items of an array at the top count as the file's values."""
    text = _Text(name, file, encoding)
    while start := text.peek():
        if start != "[":
            yield text.value()
            continue
        text.skip()
        while text.peek() != "]":
            if not text.peek():
                raise text.error("the array is never closed", "The file seems to be cut off")
            yield text.value()
            if text.peek() == ",":
                text.skip()
        text.skip()


class _Text:
    """A window on the file that grows to hold one value."""

    def __init__(self, name: str, file: IO[bytes], encoding: str) -> None:
        self._name = name
        self._reader = io.TextIOWrapper(file, encoding, "surrogateescape")
        self._window = ""
        self._position = 0
        self._line = 1

    def peek(self) -> str:
        """Move to the next character that is not blank, and return it; nothing at the end."""
        while not (found := _CONTENT.search(self._window, self._position)):
            self._move_to(len(self._window))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def skip(self) -> None:
        self._position += 1

    def value(self) -> tuple[str, Any]:
        where = self._where(self._line)
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._position)
            except json.JSONDecodeError as error:
                is_at_edge = error.pos >= len(self._window) - _LONGEST_TOKEN
                if not (is_at_edge or error.msg.startswith("Unterminated string")):
                    raise self._invalid(error) from None
                if not self._read_more():
                    raise self._invalid(error, is_last=True) from None
            except (ValueError, RecursionError):
                problem = "a number is too long, or a value is nested too deeply"
                raise self.error(problem, "Correct or remove it") from None
            else:
                self._move_to(end)
                return where, value

    def error(self, cause: str, fix: str) -> BadFile:
        return BadFile(self._where(self._line), cause, fix)

    def _invalid(self, error: json.JSONDecodeError, *, is_last: bool = False) -> BadFile:
        line = self._line + self._window.count("\n", self._position, error.pos)
        cause = error.msg.removesuffix(" starting at").removesuffix(" at")
        seen = "" if line == self._line else f", seen at line {line}"
        fix = "The file may be cut off: correct or remove it" if is_last else "Correct or remove it"
        return self.error(f"not valid JSON ({cause}{seen})", fix)

    def _where(self, line: int) -> str:
        return f"{self._name}, line {line}"

    def _move_to(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        self._window, self._position = self._window[self._position :], 0
        if len(self._window) > MAX_VALUE_CHARACTERS:
            limit = f"{MAX_VALUE_CHARACTERS >> 20} MB"
            raise self.error(f"one JSON value is over {limit}", "Write one record a line")
        try:
            # Doubling keeps the cost of parsing a long value again and again linear.
            more = self._reader.read(max(_CHUNK, len(self._window)))
        except UnicodeError:
            raise self.error("the text from here on is damaged", "Save it as UTF-8") from None
        self._window += more
        if not more.isascii() and (bad := _UNDECODED.search(self._window)):
            line = self._line + self._window.count("\n", 0, bad.start())
            raise BadFile(self._where(line), "not valid UTF-8", "Save the file as UTF-8")
        return bool(more)
