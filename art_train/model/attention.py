"""Attention over a tree of tokens, for both sampling and learning.

Tokens are packed into one row, and each attends to its ancestors alone. A dense mask would pay for
every pair in the row, so attention runs block by block, on gathered keys.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from art_train.model.blocks import Block, Branch, blocks

IMPLEMENTATION = "art_tree"

_MASK_ALIGNMENT = 16
_KEEPS_SCORES = ("mps",)
"""Devices with no fused backward pass, where attention would keep every score until then."""


class _BlockOnDevice:
    def __init__(self, block: Block, device: torch.device) -> None:
        self.key_slots = torch.from_numpy(block.key_slots).to(device)
        self.rows, self.queries, self.keys = block.distance.shape
        self._distance = torch.from_numpy(block.distance).to(device)
        self._masks: dict[tuple[int | None, int, torch.dtype], Tensor] = {}

    def mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        # Layers share one additive mask; from a boolean one, each would save its own copy.
        if (window, repeats, dtype) not in self._masks:
            hidden = self._distance < 0
            if window is not None:
                hidden |= self._distance >= window
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            # CUDA's kernel would copy a mask with unaligned rows, and keep one for each layer.
            aligned = torch.nn.functional.pad(mask, (0, -self.keys % _MASK_ALIGNMENT))
            repeated = aligned.repeat(1, repeats, 1)[:, None]
            self._masks[window, repeats, dtype] = repeated[..., : self.keys]
        return self._masks[window, repeats, dtype]


class TreeAttention:
    """The attention pattern of one forward pass over the new tokens of some branches."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self._branches = branches
        depths = [np.arange(branch.first_new, len(branch.slots)) for branch in branches]
        self.positions = torch.from_numpy(np.concatenate(depths)).to(device)

    @cached_property
    def _blocks(self) -> list[_BlockOnDevice]:
        device = self.positions.device
        return [_BlockOnDevice(block, device) for block in blocks(self._branches, device.type)]

    @cached_property
    def _key_slots(self) -> Tensor:
        return torch.cat([block.key_slots.flatten() for block in self._blocks])

    def by_slot(self, new: Tensor) -> list[Tensor]:
        """Given a layer's new [tokens, heads, size] keys, return those of all slots, in parts.

        It is called for the layer's values next.
        """
        return [new]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Map [1, heads, tokens, size] inputs to a [1, tokens, heads, size] output."""
        heads, key_heads, size = query.shape[1], key.shape[1], query.shape[-1]
        keys, values = (self.by_slot(new[0].transpose(0, 1)) for new in (key, value))
        attention: Callable[..., Tensor] = torch.nn.functional.scaled_dot_product_attention
        if query.requires_grad and query.device.type in _KEEPS_SCORES:
            attention = partial(checkpoint, attention, use_reentrant=False)
        outputs = []
        pieces = query[0].split([block.rows * block.queries for block in self._blocks], dim=1)
        for block, queries, block_keys, block_values in zip(
            self._blocks, pieces, self._gather(keys), self._gather(values), strict=True
        ):
            by_row = queries.unflatten(1, (block.rows, block.queries)).transpose(0, 1)
            # Query heads that share a key head are stacked, so keys are never repeated.
            stacked = by_row.reshape(block.rows, key_heads, -1, size)
            mask = block.mask(window, heads // key_heads, query.dtype)
            with _gathering_again(block.key_slots, (block_keys, keys), (block_values, values)):
                output = attention(stacked, block_keys, block_values, mask, scale=scale)
            by_head = output.reshape(block.rows, heads, block.queries, -1)
            outputs.append(by_head.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs)[None]

    def _gather(self, parts: list[Tensor]) -> list[Tensor]:
        """Return each block's [rows, heads, keys, size], in one copy and so one backward pass."""
        pieces = _pick(parts, self._key_slots).split([b.rows * b.keys for b in self._blocks])
        return [
            piece.unflatten(0, (block.rows, block.keys)).transpose(1, 2)
            for block, piece in zip(self._blocks, pieces, strict=True)
        ]


def _pick(parts: list[Tensor], slots: Tensor) -> Tensor:
    """Pick [*slots, heads, size] out of parts that are [tokens, heads, size]."""
    whole = torch.cat(parts) if len(parts) > 1 else parts[0]
    picked = torch.nn.functional.embedding(slots, whole.flatten(1))
    return picked.view(*slots.shape, *whole.shape[1:])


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
        return _pick(packed, slots).transpose(1, 2) if isinstance(packed, list) else packed

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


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
