"""Cutting a tree's queries into blocks, each with only the keys that one of its queries can see."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

# Costs in units of one query-key pair. They steer speed only: any blocking gives the same result.
_GATHER_COST = 8
_BLOCK_COST = {"cpu": 2_500, "accelerator": 250_000}
_MAX_QUERIES = {"cpu": 192, "accelerator": 1024}


class Branch(NamedTuple):
    """A path from the root whose tokens from position `first_new` on are computed in this pass."""

    slots: Indices
    """Where each token of the path keeps its key and value."""
    first_new: int


class Block(NamedTuple):
    """Consecutive queries, in rows that each have keys of their own."""

    key_slots: Indices
    """[rows, keys]"""
    distance: NDArray[np.int32]
    """[rows, queries, keys]: how far back each key lies; negative where it is not an ancestor."""


_Run = list[tuple[Branch, int]]
"""Neighbours, each with the length that it shares with the one before."""


def shared_length(first: Indices, second: Indices) -> int:
    """Return the length of the common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def blocks(branches: Sequence[Branch], device_type: str) -> Iterator[Block]:
    """Branches that share a prefix should be neighbours, as they are when sorted."""
    kind = "cpu" if device_type == "cpu" else "accelerator"
    alone: list[Indices] = []
    for run in _cluster(_cut(branches, _MAX_QUERIES[kind]), _BLOCK_COST[kind]):
        if _is_cheaper_in_rows(run):
            alone += [piece.slots for piece, _ in run]
        else:
            yield from _padded(alone, _BLOCK_COST[kind])
            alone = []
            yield _merged(run)
    yield from _padded(alone, _BLOCK_COST[kind])


def _cost(queries: int, keys: int) -> int:
    return keys * (queries + _GATHER_COST)


def _cut(branches: Sequence[Branch], max_queries: int) -> Iterator[Branch]:
    for slots, first_new in branches:
        for start in range(first_new, len(slots), max_queries):
            yield Branch(slots[: start + max_queries], start)


def _cluster(pieces: Iterator[Branch], block_cost: int) -> Iterator[_Run]:
    """Merge neighbours while that is cheaper than another block."""
    run: _Run = []
    queries = keys = 0
    for piece in pieces:
        length = len(piece.slots)
        new = length - piece.first_new
        shared = shared_length(run[-1][0].slots, piece.slots) if run else 0
        apart = _cost(queries, keys) + block_cost + _cost(new, length)
        if run and _cost(queries + new, keys + length - shared) > apart:
            yield run
            run, queries, keys, shared = [], 0, 0, 0
        run.append((piece, shared))
        queries += new
        keys += length - shared
    if run:
        yield run


def _is_cheaper_in_rows(run: _Run) -> bool:
    """True of replies that are being decoded and share little."""
    if any(len(piece.slots) - piece.first_new > 1 for piece, _ in run):
        return False
    keys = sum(len(piece.slots) for piece, _ in run)
    return _cost(1, keys) <= _cost(len(run), keys - sum(shared for _, shared in run))


def _merged(run: _Run) -> Block:
    key_slots = np.concatenate([piece.slots[shared:] for piece, shared in run])
    queries = sum(len(piece.slots) - piece.first_new for piece, _ in run)
    distance = np.full((queries, len(key_slots)), -1, dtype=np.int32)
    columns = np.empty(0, dtype=np.int64)
    row = next_column = 0
    for (slots, first_new), shared in run:
        own = np.arange(next_column, next_column + len(slots) - shared)
        columns = np.concatenate([columns[:shared], own])
        depths = np.arange(len(slots), dtype=np.int32)
        new = len(slots) - first_new
        distance[row : row + new, columns] = depths[first_new:, None] - depths
        row += new
        next_column += len(own)
    return Block(key_slots[None], distance[None])


def _padded(paths: list[Indices], block_cost: int) -> Iterator[Block]:
    """Give each path's last token a row, for as long as padding is cheaper than another block."""
    rows: list[Indices] = []
    width = 0
    for path in paths:
        padding = abs(len(path) - width) * (len(rows) if len(path) > width else 1)
        if rows and _cost(1, padding) > block_cost:
            yield _rows(rows, width)
            rows, width = [], 0
        rows.append(path)
        width = max(width, len(path))
    if rows:
        yield _rows(rows, width)


def _rows(paths: list[Indices], width: int) -> Block:
    # Padding repeats a real slot: one that was never written may hold NaN, which no mask removes.
    key_slots = np.stack([np.resize(path, width) for path in paths])
    distance = np.subtract.outer([len(path) - 1 for path in paths], np.arange(width))
    return Block(key_slots, distance[:, None].astype(np.int32))
