"""Which slot of the KV cache holds which token: a trie with a fixed number of nodes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

ROOT = -1


class PrefixCache:
    """A slot stands for a token together with all that precedes it.

    Sequences pin the slots of their path. Unpinned slots stay reusable until room is needed.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slot_of: dict[tuple[int, int], int] = {}
        self._edges: list[tuple[int, int]] = []
        self._pins: list[int] = []
        # Paths are released leaf first, so the oldest entry here never has a child.
        self._unpinned: OrderedDict[int, None] = OrderedDict()

    def pin(self, parent: int, token: int) -> int | None:
        """Pin and return the slot of `token` after `parent`, if it is cached."""
        slot = self._slot_of.get((parent, token))
        if slot is not None:
            self._unpinned.pop(slot, None)
            self._pins[slot] += 1
        return slot

    def add(self, parent: int, token: int) -> int | None:
        """Return a pinned slot for the caller to fill, or None if every slot is pinned."""
        if len(self._edges) < self.capacity:
            slot = len(self._edges)
            self._edges.append((parent, token))
            self._pins.append(1)
        elif self._unpinned:
            slot, _ = self._unpinned.popitem(last=False)
            del self._slot_of[self._edges[slot]]
            self._edges[slot] = (parent, token)
            self._pins[slot] = 1
        else:
            return None
        self._slot_of[parent, token] = slot
        return slot

    def release(self, path: Sequence[int]) -> None:
        for slot in reversed(path):
            self._pins[slot] -= 1
            if not self._pins[slot]:
                self._unpinned[slot] = None
