"""Batching what one side has to tell the other, since actor calls cost far more than items."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    def __init__(self) -> None:
        self._items: dict[Hashable, T] = {}
        self._has_mail = asyncio.Event()
        self._closed = False

    def put(self, item: T, key: Hashable | None = None) -> None:
        """An item replaces one with the same `key` that has not been taken yet."""
        self._items[object() if key is None else key] = item
        self._has_mail.set()

    async def take(self, timeout: float | None = None) -> list[T]:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._has_mail.wait()
        if not self._closed:
            self._has_mail.clear()
        items, self._items = self._items, {}
        return list(items.values())

    def close(self) -> None:
        """From now on, `take` does not wait."""
        self._closed = True
        self._has_mail.set()
