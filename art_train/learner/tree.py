"""Packing token paths into prefix trees, so that each shared token is computed once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from art_train.model.attention import Branch, Indices, shared_length

MAX_FORKED_PATH = 8192
"""A tree's masks grow with the square of a path's length, and a plain row needs none."""


@dataclass
class PrefixTree:
    """Distinct tokens in depth-first order, and the paths that run through them."""

    members: list[int] = field(default_factory=list)
    """Which of the given paths it holds."""
    branches: list[Branch] = field(default_factory=list)
    """For each member, the node of each of its tokens."""
    size: int = 0
    _pieces: list[Indices] = field(default_factory=list)

    @property
    def tokens(self) -> Indices:
        return np.concatenate(self._pieces)

    @property
    def is_one_row(self) -> bool:
        return self.size == len(self.branches[-1].slots)

    def add(self, member: int, path: Indices, shared: int) -> None:
        """Add a path that sorts after the last one, and shares `shared` tokens with it."""
        nodes = np.arange(self.size, self.size + len(path) - shared)
        if shared:
            nodes = np.concatenate([self.branches[-1].slots[:shared], nodes])
        self.members.append(member)
        self.branches.append(Branch(nodes, shared))
        self._pieces.append(path[shared:])
        self.size += len(path) - shared


def prefix_trees(
    paths: Sequence[list[int]], token_budget: int, *, fork: bool = True
) -> Iterator[PrefixTree]:
    """Split paths by subtree into trees of at most `token_budget` tokens.

    A path over the budget cannot be cut. Its tree may grow by a further budget, so that the
    siblings of a long prefix still share it. Without `fork`, every tree is one plain row.
    """
    tree, limit = PrefixTree(), token_budget
    previous = np.empty(0, dtype=np.int64)
    # Sorted order is depth-first order, and a path shares the most with the one before it.
    for member in sorted(range(len(paths)), key=paths.__getitem__):
        path = np.array(paths[member], dtype=np.int64)
        shared = shared_length(previous, path)
        extends_the_row = tree.size == shared
        may_fork = fork and max(len(path), len(previous)) <= MAX_FORKED_PATH
        if not extends_the_row and (not may_fork or tree.size + len(path) - shared > limit):
            yield tree
            tree, shared = PrefixTree(), 0
        tree.add(member, path, shared)
        if tree.is_one_row:
            limit = token_budget + (len(path) if len(path) > token_budget else 0)
        previous = path
    if tree.members:
        yield tree
