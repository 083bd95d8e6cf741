"""Attention over a tree of tokens, for both sampling and learning.

Tokens are packed into one row, and each attends to its ancestors alone. A dense mask would pay for
every pair in the row, so queries are cut into blocks and each block gathers only the keys that
one of its queries can see.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

Indices = NDArray[np.int64]

IMPLEMENTATION = "art_tree"

# Costs in units of one query-key pair. They steer speed only: any blocking gives the same result.
_GATHER_COST = 8
_BLOCK_COST = {"cpu": 2_500, "accelerator": 250_000}
_MAX_QUERIES = {"cpu": 192, "accelerator": 1024}


class Branch(NamedTuple):
    """A path from the root whose tokens from position `first_new` on are computed in this pass."""

    slots: Indices
    """Where each token of the path keeps its key and value."""
    first_new: int


def shared_length(first: Indices, second: Indices) -> int:
    """Return the length of the common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


@dataclass
class _Block:
    """Consecutive queries, and the keys that they need between them."""

    key_slots: Tensor
    distance: Tensor
    """[queries, keys]: how far back each key lies, or -1 where it is not an ancestor."""
    _masks: dict[tuple[int | None, int, torch.dtype], Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        # Layers share one additive mask; from a boolean one, each would save its own copy.
        if (window, repeats, dtype) not in self._masks:
            hidden = self.distance < 0
            if window is not None:
                hidden |= self.distance >= window
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window, repeats, dtype] = mask.repeat(repeats, 1)[None, None]
        return self._masks[window, repeats, dtype]


class TreeAttention:
    """The attention pattern of one forward pass over the new tokens of some branches.

    Branches that share a prefix should be neighbours, as they are when sorted.
    """

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        kind = "cpu" if device.type == "cpu" else "accelerator"
        pieces = _cut(branches, _MAX_QUERIES[kind])
        self._blocks = [_block(run, device) for run in _cluster(pieces, _BLOCK_COST[kind])]
        self._key_counts = [len(block.key_slots) for block in self._blocks]
        self._key_slots = torch.cat([block.key_slots for block in self._blocks])
        depths = [np.arange(branch.first_new, len(branch.slots)) for branch in branches]
        self.positions = torch.from_numpy(np.concatenate(depths)).to(device)

    def by_slot(self, new: Tensor) -> list[Tensor]:
        """Given a layer's new [tokens, heads, size] keys, return those of all slots, in parts.

        It is called for the layer's values next.
        """
        return [new]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Map [1, heads, tokens, size] inputs to a [1, tokens, heads, size] output."""
        heads, key_heads = query.shape[1], key.shape[1]
        keys, values = (self.by_slot(new[0].transpose(0, 1)) for new in (key, value))
        outputs = []
        pieces = query.split([len(block.distance) for block in self._blocks], dim=2)
        for block, queries, block_keys, block_values in zip(
            self._blocks, pieces, self._gather(keys), self._gather(values), strict=True
        ):
            # Query heads that share a key head are stacked as rows, so keys are never repeated.
            stacked = queries.reshape(1, key_heads, -1, query.shape[-1])
            mask = block.mask(window, heads // key_heads, query.dtype)
            with _gathering_again(block.key_slots, (block_keys, keys), (block_values, values)):
                output = torch.nn.functional.scaled_dot_product_attention(
                    stacked, block_keys, block_values, attn_mask=mask, scale=scale
                )
            outputs.append(output.reshape(1, heads, queries.shape[2], -1).transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def _gather(self, parts: list[Tensor]) -> list[Tensor]:
        """Return each block's [1, heads, keys, size] rows, in one copy and so one backward pass."""
        blocks = _rows(parts, self._key_slots).split(self._key_counts, dim=1)
        return [block.transpose(1, 2) for block in blocks]


def _rows(parts: list[Tensor], slots: Tensor) -> Tensor:
    """Pick [1, slots, heads, size] out of parts that are [tokens, heads, size]."""
    whole = torch.cat(parts) if len(parts) > 1 else parts[0]
    return torch.nn.functional.embedding(slots, whole.flatten(1)).view(1, -1, *whole.shape[1:])


def _gathering_again(
    slots: Tensor, *gathered: tuple[Tensor, list[Tensor]]
) -> AbstractContextManager[None]:
    """Gather a block's rows anew in the backward pass, or each would keep a copy of the prefix."""
    if not torch.is_grad_enabled():
        return nullcontext()
    sources = {(rows.data_ptr(), rows.shape): parts for rows, parts in gathered}

    def pack(saved: Tensor) -> Tensor | list[Tensor]:
        parts = sources.get((saved.data_ptr(), saved.shape))
        return saved.detach() if parts is None else [part.detach() for part in parts]

    def unpack(packed: Tensor | list[Tensor]) -> Tensor:
        return _rows(packed, slots).transpose(1, 2) if isinstance(packed, list) else packed

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _cut(branches: Sequence[Branch], max_queries: int) -> Iterator[Branch]:
    for slots, first_new in branches:
        for start in range(first_new, len(slots), max_queries):
            yield Branch(slots[: start + max_queries], start)


def _cluster(pieces: Iterator[Branch], block_cost: int) -> Iterator[list[tuple[Branch, int]]]:
    """Merge neighbours while that is cheaper, pairing each with the length it shares."""

    def cost(queries: int, keys: int) -> int:
        return block_cost + keys * (queries + _GATHER_COST)

    run: list[tuple[Branch, int]] = []
    queries = keys = 0
    for piece in pieces:
        length = len(piece.slots)
        new = length - piece.first_new
        shared = shared_length(run[-1][0].slots, piece.slots) if run else 0
        apart = cost(queries, keys) + cost(new, length)
        if run and cost(queries + new, keys + length - shared) > apart:
            yield run
            run, queries, keys, shared = [], 0, 0, 0
        run.append((piece, shared))
        queries += new
        keys += length - shared
    if run:
        yield run


def _block(run: list[tuple[Branch, int]], device: torch.device) -> _Block:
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
    return _Block(torch.from_numpy(key_slots).to(device), torch.from_numpy(distance).to(device))


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree: TreeAttention | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale, window = options.get("scaling"), options.get("sliding_window")
    return tree.attend(query, key, value, scale, window), None


def register() -> None:
    """Offer transformers an attention that is stock SDPA unless a pass brings a `tree`."""
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
