"""Running a prefix tree's planned passes through the model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from art_train.learner.cpu_attention import CpuAttention
from art_train.learner.plan import Batch, Close, Row, Stem, plan
from art_train.learner.tree import Leaf, PrefixTree
from art_train.model.attention import TreeAttention
from art_train.model.blocks import Branch, Indices
from art_train.model.network import Network

_CPU_PASS_SIZE = 768
"""A pass costs a CPU as much as some 45 tokens do, so a larger one gains little for its memory."""


@dataclass(frozen=True)
class States:
    """The last hidden states of whole leaves."""

    leaves: list[Leaf]
    hidden: Tensor
    rows: Indices
    """Where in `hidden` each node of those leaves is, by its number."""


@dataclass(frozen=True)
class _OpenStem:
    outputs: list[Tensor]
    """Each layer's keys and values, then the last hidden states. Empty if the stem is not held."""
    copies: list[Tensor]
    """The same, cut from the graph, for later passes to use and to leave their gradients on."""


class _AttentionUnderStems(TreeAttention):
    def __init__(
        self, branches: Sequence[Branch], stems: Sequence[list[Tensor]], device: torch.device
    ) -> None:
        super().__init__(branches, device)
        self.made: list[Tensor] = []
        self._stems = stems
        self._on_cpu = CpuAttention(branches)

    def by_slot(self, new: Tensor) -> list[Tensor]:
        earlier = [stem[len(self.made)] for stem in self._stems]
        self.made.append(new)
        return [*earlier, new]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if not self._on_cpu.suits(query, value, window):
            return super().attend(query, key, value, scale, window)
        keys, values = (self.by_slot(new.squeeze(0).transpose(0, 1)) for new in (key, value))
        return self._on_cpu.attend(query, keys, values, scale)


class Passes:
    def __init__(self, network: Network, tree: PrefixTree, token_budget: int) -> None:
        self.tokens = 0
        """How many were computed, not counting those that were computed again."""
        self.recomputed = 0
        """How many passes were run again for their backward pass."""
        self._network = network
        self._tree = tree
        self._token_budget = token_budget
        self._open: dict[Stem, _OpenStem] = {}
        self._rows = np.empty(len(tree.tokens), dtype=np.int64)

    def run(self) -> Iterator[States]:
        """The caller backpropagates through each result before it asks for the next."""
        budget, fork = self._token_budget, self._network.cache_layout is not None
        on_cpu = self._network.device.type == "cpu"
        pass_size = _CPU_PASS_SIZE if on_cpu else budget
        # A CPU's causal kernel skips next to nothing of a short row, where our blocks do.
        short = _CPU_PASS_SIZE if on_cpu else 0
        for move in plan(self._tree.leaves, budget, pass_size, fork=fork):
            if isinstance(move, Stem):
                self._open_stem(move)
            elif isinstance(move, Close):
                self._close_stem(move.stem)
            elif isinstance(move, Row):
                yield self._row(move.leaf)
            elif not self._open and len(move.leaves) == 1 and len(move.leaves[0].nodes) > short:
                yield self._row(move.leaves[0])
            else:
                yield self._batch(move)

    def _row(self, leaf: Leaf) -> States:
        recompute = len(leaf.nodes) > self._token_budget
        self.tokens += len(leaf.nodes)
        self.recomputed += recompute
        self._rows[leaf.nodes] = np.arange(len(leaf.nodes))
        with self._network.recomputing() if recompute else nullcontext():
            return States([leaf], self._network.row(self._tree.tokens[leaf.nodes]), self._rows)

    def _batch(self, batch: Batch) -> States:
        self.tokens += sum(len(slots) - first_new for slots, first_new in batch.branches)
        return States(batch.leaves, self._forward(batch.branches)[0], self._rows)

    def _open_stem(self, stem: Stem) -> None:
        learning = torch.is_grad_enabled()
        with torch.set_grad_enabled(learning and stem.held):
            _, outputs = self._forward([stem.branch])
        copies = [output.detach().requires_grad_(learning) for output in outputs]
        self._open[stem] = _OpenStem(outputs if stem.held else [], copies)
        self.tokens += len(stem.nodes)

    def _close_stem(self, stem: Stem) -> None:
        opened = self._open.pop(stem)
        if not torch.is_grad_enabled():
            return
        self.recomputed += not stem.held
        outputs = opened.outputs or self._forward([stem.branch])[1]
        pairs = zip(outputs, (copy.grad for copy in opened.copies), strict=True)
        used = [
            (output, grad) for output, grad in pairs if output.requires_grad and grad is not None
        ]
        torch.autograd.backward([output for output, _ in used], [grad for _, grad in used])

    def _forward(self, branches: Sequence[Branch]) -> tuple[Tensor, list[Tensor]]:
        """Return the hidden states of the open stems and new nodes, and the new nodes' outputs."""
        new = [slots[first_new:] for slots, first_new in branches]
        nodes = np.concatenate([*(stem.nodes for stem in self._open), *new])
        self._rows[nodes] = np.arange(len(nodes))
        stems = [opened.copies for opened in self._open.values()]
        by_row = [Branch(self._rows[slots], first_new) for slots, first_new in branches]
        attention = _AttentionUnderStems(by_row, stems, self._network.device)
        hidden = self._network.tree(self._tree.tokens[np.concatenate(new)], attention)
        return torch.cat(attention.by_slot(hidden)), attention.made
