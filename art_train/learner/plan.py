"""Cutting a prefix tree into passes that stay within a token budget.

A prefix that several micro-batches need is a stem. It is computed once, and stays open while they
attend to its keys and values and add up gradients for them. Then it takes one backward pass.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from art_train.learner.tree import Leaf
from art_train.model.blocks import Branch, Indices

MAX_FORKED_PATH = 32_768
"""A pass's masks grow with the length of its paths, and a plain row needs none."""


@dataclass(frozen=True, eq=False)
class Stem:
    branch: Branch
    held: bool
    """Whether its activations are kept. If the budget has no room, they are computed again."""

    @property
    def nodes(self) -> Indices:
        return self.branch.slots[self.branch.first_new :]


@dataclass(frozen=True)
class Close:
    """No later pass needs the stem."""

    stem: Stem


@dataclass(frozen=True)
class Batch:
    """Leaves to finish. What they do not compute themselves is in the open stems."""

    leaves: list[Leaf]
    branches: list[Branch]


@dataclass(frozen=True)
class Row:
    """A leaf that runs alone and whole, as a plain causal sequence."""

    leaf: Leaf


Move = Stem | Close | Batch | Row


def plan(leaves: Sequence[Leaf], budget: int, pass_size: int, *, fork: bool) -> Iterator[Move]:
    """Held stems and the pass under way never come to more than `budget` tokens.

    Passes aim at `pass_size`. Without `fork`, every leaf is a row.
    """
    forked, shared = list[Leaf](), math.inf
    for leaf in leaves:
        shared = min(shared, leaf.shared)
        if fork and len(leaf.nodes) <= MAX_FORKED_PATH:
            forked.append(Leaf(leaf.nodes, int(shared), leaf.members))
            shared = math.inf
        else:
            yield Row(leaf)
    yield from _Planner(forked, budget, min(pass_size, budget)).moves()


class _Planner:
    def __init__(self, leaves: list[Leaf], budget: int, pass_size: int) -> None:
        self._leaves = leaves
        self._budget = budget
        self._pass_size = pass_size
        self._reserve = max(min(pass_size, budget // 4), 1)
        """Stems leave this much of the budget to the passes that use them."""
        self._open: list[Stem] = []

    def moves(self) -> Iterator[Move]:
        start = 0
        while start < len(self._leaves):
            first = self._leaves[start]
            if self._missing(first) > min(self._room, self._pass_size):
                depth = self._shared_with(start + 1)
                if self._missing(first) > self._room:
                    depth = max(depth, len(first.nodes) - self._reserve)
                yield from self._open_stems(first, depth)
            end = self._end_of_batch(start)
            if (depth := self._shared_with(end)) == self._shared_by(start, end):
                # That much is a stem in any case, which leaves the batch room for more.
                yield from self._open_stems(first, depth)
                end = self._end_of_batch(start)
            yield from self._open_stems(self._leaves[end - 1], self._shared_with(end))
            leaves = self._leaves[start:end]
            branches = [Branch(one.nodes, max(one.shared, self._covered(one))) for one in leaves]
            yield Batch(leaves, branches)
            yield from self._close_stems(end)
            start = end

    @property
    def _room(self) -> int:
        return self._budget - sum(len(stem.nodes) for stem in self._open if stem.held)

    def _shared_with(self, index: int) -> int:
        return self._leaves[index].shared if index < len(self._leaves) else 0

    def _shared_by(self, first: int, last: int) -> int:
        return min(map(self._shared_with, range(first + 1, last + 1)))

    def _covered(self, leaf: Leaf) -> int:
        """How much of the leaf's path lies in open stems."""
        depth = 0
        for stem in self._open:
            start, end = stem.branch.first_new, min(len(stem.branch.slots), len(leaf.nodes))
            depth += int(np.count_nonzero(stem.branch.slots[start:end] == leaf.nodes[start:end]))
        return depth

    def _missing(self, leaf: Leaf) -> int:
        return len(leaf.nodes) - self._covered(leaf)

    def _end_of_batch(self, start: int) -> int:
        """Fill a pass, or at least half of one if ending there saves the pass of a new stem."""
        size = min(self._room, self._pass_size)
        end, taken, clean_end = start + 1, self._missing(self._leaves[start]), None
        while True:
            if self._shared_with(end) <= self._covered(self._leaves[end - 1]) and 2 * taken >= size:
                clean_end = end
            if end == len(self._leaves) or taken + self._leaves[end].own > size:
                return clean_end or end
            taken += self._leaves[end].own
            end += 1

    def _open_stems(self, leaf: Leaf, depth: int) -> Iterator[Stem]:
        """Cover the leaf's path down to `depth`, holding as much of its deep end as fits."""
        start = self._covered(leaf)
        first_held = min(max(depth - (self._room - self._reserve), start), depth)
        for top, bottom, held in ((start, first_held, False), (first_held, depth, True)):
            if bottom <= top:
                continue
            # When one that is not held runs again, the reserve may be all the room there is.
            size = self._pass_size if held else self._reserve
            for piece in np.array_split(np.arange(top, bottom), math.ceil((bottom - top) / size)):
                self._open.append(Stem(Branch(leaf.nodes[: piece[-1] + 1], int(piece[0])), held))
                yield self._open[-1]

    def _close_stems(self, following: int) -> Iterator[Close]:
        """Deepest first, since a stem's backward pass adds to the gradients of those above it."""
        depth = self._shared_with(following)
        for stem in self._open[::-1]:
            top = stem.branch.first_new
            if top >= depth or stem.nodes[0] != self._leaves[following].nodes[top]:
                self._open.remove(stem)
                yield Close(stem)
