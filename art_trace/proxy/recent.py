"""A mapping that forgets its oldest entries to stay within a size."""

from __future__ import annotations

from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_ENTRY_BYTES = 2000


class Recent(Generic[K, V]):
    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def put(self, key: K, value: V, size: int) -> None:
        if (replaced := self._entries.pop(key, None)) is not None:
            self._room += replaced[1]
        self._entries[key] = (value, size + _ENTRY_BYTES)
        self._room -= size + _ENTRY_BYTES
        while self._room < 0 and len(self._entries) > 1:
            self._room += self._entries.popitem(last=False)[1][1]
