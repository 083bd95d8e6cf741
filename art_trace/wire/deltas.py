"""Adds up the fragments in which a stream delivers one JSON object."""

from __future__ import annotations

from typing import Any

from art_trace.wire.shapes import Json

# Some servers repeat these in every fragment, so they are not pieces of a longer string.
_SENT_WHOLE = frozenset({"id", "type", "role", "name", "call_id", "status"})


class _Pieces(list[str]):
    """A string under construction. Joining once keeps a long reply linear in its length."""


class Accumulator:
    """Strings are concatenated, lists extended, objects merged and other values replaced."""

    def __init__(self, first: Json | None = None) -> None:
        self._fields: dict[str, Any] = {}
        self.add(first or {})

    def add(self, fragment: Json) -> None:
        for key, value in fragment.items():
            held = self._fields.get(key)
            if value is None:
                continue
            if isinstance(value, str) and key in _SENT_WHOLE:
                self._fields[key] = value or held or ""
            elif isinstance(value, str):
                if not isinstance(held, _Pieces):
                    held = self._fields[key] = _Pieces()
                held.append(value)
            elif isinstance(value, dict):
                if not isinstance(held, Accumulator):
                    held = self._fields[key] = Accumulator()
                held.add(value)
            elif isinstance(value, list):
                if type(held) is not list:
                    held = self._fields[key] = []
                held.extend(value)
            else:
                self._fields[key] = value

    def total(self) -> Json:
        return {key: _total(value) for key, value in self._fields.items()}


def _total(value: object) -> object:
    if isinstance(value, _Pieces):
        # A server that counts in UTF-16 can put the halves of a character in two fragments.
        units = "".join(value).encode("utf-16-le", "surrogatepass")
        return units.decode("utf-16-le", "surrogatepass")
    if isinstance(value, Accumulator):
        return value.total()
    return list(value) if isinstance(value, list) else value
