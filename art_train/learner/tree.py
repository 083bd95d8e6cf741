"""Token paths as one prefix tree, in which each shared token stands once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from art_train.model.blocks import Indices, shared_length


@dataclass
class Leaf:
    """A path that no other extends."""

    nodes: Indices
    """The node of each of its tokens."""
    shared: int
    """How many of them the leaf before it has too."""
    members: list[int]
    """Which of the given paths it serves: itself, and some that it extends."""

    @property
    def own(self) -> int:
        return len(self.nodes) - self.shared


@dataclass(frozen=True)
class PrefixTree:
    tokens: Indices
    """Each node's, in depth-first order."""
    leaves: list[Leaf]

    @classmethod
    def of(cls, paths: Sequence[list[int]]) -> PrefixTree:
        previous = nodes = np.empty(0, dtype=np.int64)
        pieces, size, leaves = [previous], 0, list[Leaf]()
        # Sorted order is depth-first order, and a path shares the most with the one before it.
        for member in sorted(range(len(paths)), key=paths.__getitem__):
            path = np.array(paths[member], dtype=np.int64)
            shared = shared_length(previous, path)
            nodes = np.concatenate([nodes[:shared], np.arange(size, size + len(path) - shared)])
            if leaves and shared == len(previous):
                leaves[-1].nodes = nodes
                leaves[-1].members.append(member)
            else:
                leaves.append(Leaf(nodes, shared, [member]))
            pieces.append(path[shared:])
            size += len(path) - shared
            previous = path
        return cls(np.concatenate(pieces), leaves)
