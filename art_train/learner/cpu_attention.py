"""A pass's attention on a CPU, with the prefix that all of its tokens share taken in one piece.

A softmax can be taken over parts of the keys, and the results weighed by their normalisers. So the
prefix needs no mask and no copy for each block, and its products are large enough to run at full
rate. Only torch's private flash operators return the normaliser.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from art_train.model.blocks import Branch, blocks, shared_length

_FEWEST_QUERIES_IN_A_SHARE = 96


class _Piece(NamedTuple):
    """Consecutive queries and some of their keys. Heads that share a key head count as queries."""

    queries: slice
    key_slots: Tensor
    """[rows, keys]"""
    shares: int
    """The backward kernel gives a thread whole heads, so one row is cut up to occupy them all."""
    mask: Tensor | None

    def batched(self, by_head: Tensor) -> Tensor:
        """Map [key heads, all queries, ...] to [rows or shares, key heads, queries, ...]."""
        return _in_shares(by_head[:, self.queries], len(self.key_slots) * self.shares)

    def unbatched(self, batched: Tensor) -> Tensor:
        return batched.transpose(0, 1).flatten(1, 2)[:, : self.queries.stop - self.queries.start]

    def keys(self, by_slot: Tensor) -> Tensor:
        picked = by_slot.index_select(0, self.key_slots.flatten())
        by_row = torch.unflatten(picked, 0, self.key_slots.shape).transpose(1, 2)
        return by_row.expand(len(by_row) * self.shares, -1, -1, -1)

    def add_to_slots(self, by_slot: Tensor, batched: Tensor) -> None:
        by_key = batched.transpose(1, 2)
        summed = by_key.sum(0) if self.shares > 1 else by_key.flatten(0, 1)
        by_slot.index_add_(0, self.key_slots.flatten(), summed)


def _in_shares(by_head: Tensor, shares: int) -> Tensor:
    # Queries of zeros pass no gradient, and their outputs are dropped.
    if missing := -by_head.shape[1] % shares:
        by_head = torch.nn.functional.pad(by_head, (0, 0) * (by_head.ndim - 2) + (0, missing))
    return torch.unflatten(by_head, 1, (shares, -1)).transpose(0, 1)


class _Layout(NamedTuple):
    blocks: list[_Piece]
    """They hold each query once."""
    prefix: _Piece | None


def _layout(branches: Sequence[Branch], key_heads: int, repeats: int) -> _Layout:
    threads = torch.get_num_threads()

    def shares(queries: int) -> int:
        even = threads // math.gcd(threads, key_heads)
        return max(min(even, queries // _FEWEST_QUERIES_IN_A_SHARE), 1)

    first = branches[0].slots
    common = min(min(shared_length(first, slots), first_new) for slots, first_new in branches)
    pieces, end = [], 0
    for block in blocks([Branch(slots[common:], new - common) for slots, new in branches], "cpu"):
        hidden = torch.from_numpy(block.distance < 0).repeat_interleave(repeats, dim=1)
        mask = torch.zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        rows, queries = mask.shape[:2]
        cuts = shares(queries) if rows == 1 else 1
        mask = _in_shares(mask.flatten(0, 1)[None], rows * cuts)
        start, end = end, end + rows * queries
        pieces.append(_Piece(slice(start, end), torch.from_numpy(block.key_slots), cuts, mask))
    prefix = _Piece(slice(0, end), torch.from_numpy(first[None, :common]), shares(end), None)
    return _Layout(pieces, prefix if common else None)


def _keys_and_values(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return torch.cat(list(parts[: len(parts) // 2])), torch.cat(list(parts[len(parts) // 2 :]))


def _by_key_head(by_token: Tensor, key_heads: int) -> Tensor:
    """Map [tokens, heads, size] to [key heads, queries, size]."""
    return torch.unflatten(by_token, 1, (key_heads, -1)).transpose(0, 1).contiguous().flatten(1, 2)


def _by_token(by_key_head: Tensor, tokens: int) -> Tensor:
    return torch.unflatten(by_key_head, 1, (tokens, -1)).transpose(0, 1).contiguous().flatten(1, 2)


class _Attend(torch.autograd.Function):
    """Every tensor is [tokens, heads, size]. The keys' parts come before the values'."""

    @staticmethod
    def forward(
        context: Any, layout: _Layout, scale: float | None, new: Tensor, *parts: Tensor
    ) -> Tensor:
        keys, values = _keys_and_values(parts)
        query = _by_key_head(new, keys.shape[1])

        def attend(piece: _Piece) -> list[Tensor]:
            inputs = piece.batched(query), piece.keys(keys), piece.keys(values)
            results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *inputs, attn_mask=piece.mask, scale=scale
            )
            return [piece.unbatched(result) for result in results]

        by_block = zip(*map(attend, layout.blocks), strict=True)
        output, normaliser = (torch.cat(results, dim=1) for results in by_block)
        if layout.prefix is not None:
            of_prefix, its_normaliser = attend(layout.prefix)
            output.lerp_(of_prefix, (its_normaliser - normaliser).sigmoid_()[..., None])
            normaliser = torch.logaddexp(normaliser, its_normaliser)
        output = _by_token(output, len(new))  # The next layer keeps this same memory.
        context.save_for_backward(query, output, normaliser, *parts)
        context.layout, context.scale = layout, scale
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, output, normaliser, *parts = context.saved_tensors
        keys, values = _keys_and_values(parts)
        of_query, of_keys, of_values = map(torch.zeros_like, (query, keys, values))
        tokens = len(output)
        gradient, output = (_by_key_head(each, len(query)) for each in (gradient, output))
        for piece in filter(None, (*context.layout.blocks, context.layout.prefix)):
            # Given the whole's output and normaliser, it returns this piece's exact terms.
            terms = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *map(piece.batched, (gradient, query)),
                *map(piece.keys, (keys, values)),
                *map(piece.batched, (output, normaliser)),
                dropout_p=0.0,
                is_causal=False,
                attn_mask=piece.mask,
                scale=context.scale,
            )
            of_query[:, piece.queries] += piece.unbatched(terms[0])
            piece.add_to_slots(of_keys, terms[1])
            piece.add_to_slots(of_values, terms[2])
        sizes = [len(part) for part in parts[: len(parts) // 2]]
        of_parts = *of_keys.split(sizes), *of_values.split(sizes)
        return None, None, _by_token(of_query, tokens), *of_parts


class CpuAttention:
    def __init__(self, branches: Sequence[Branch]) -> None:
        self._branches = branches
        self._layouts: dict[tuple[int, int], _Layout] = {}

    @staticmethod
    def suits(query: Tensor, value: Tensor, window: int | None) -> bool:
        plain = query.device.type == "cpu" and query.dtype == torch.float32
        return plain and window is None and query.shape[-1] == value.shape[-1] and _kernel_works()

    def attend(
        self, query: Tensor, keys: list[Tensor], values: list[Tensor], scale: float | None
    ) -> Tensor:
        """Map [1, heads, tokens, size], and parts of [slots, key heads, size], as the tree does."""
        key_heads = keys[0].shape[1]
        heads = (key_heads, query.shape[1] // key_heads)
        if heads not in self._layouts:
            self._layouts[heads] = _layout(self._branches, *heads)
        new = query.squeeze(0).transpose(0, 1)
        output: Tensor = _Attend.apply(self._layouts[heads], scale, new, *keys, *values)  # type: ignore[no-untyped-call]
        return output[None]


@cache
@torch.enable_grad()
def _kernel_works() -> bool:
    """The operators are private to torch, so they have to prove themselves."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 5, 2, 8, generator=generator, requires_grad=True)
    query, key, value = inputs.transpose(1, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    expected = expected[:, 2:].transpose(0, 1)
    attention = CpuAttention([Branch(torch.arange(5).numpy(), 2)])
    try:
        found = attention.attend(query[None, :, 2:], [inputs[1]], [inputs[2]], None)[0]
        (of_found,) = torch.autograd.grad(found.square().sum(), inputs, retain_graph=True)
    except (AttributeError, RuntimeError, ValueError):
        return False
    (of_expected,) = torch.autograd.grad(expected.square().sum(), inputs)
    return all(
        torch.allclose(*pair, atol=1e-4) for pair in ((found, expected), (of_found, of_expected))
    )
