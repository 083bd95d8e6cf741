"""One GRPO update: gradients accumulated over prefix trees, then one optimizer step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from art_trace import ArtError
from art_train.learner.logprobs import Decisions, tree_logprobs
from art_train.learner.loss import clipped_loss
from art_train.learner.replies import SampledReply
from art_train.learner.tree import prefix_trees
from art_train.model.loading import is_out_of_memory
from art_train.model.network import Network
from art_train.policy.vocabulary import Vocabulary

_MAX_GRADIENT_NORM = 1.0


@dataclass
class UpdateMetrics:
    loss: float = 0.0
    clipped_share: float = 0.0
    logprob_gap: float = 0.0
    """The largest difference between the learner's and the sampler's logprob of a token."""
    logprob_gap_mean: float = 0.0
    grad_norm: float = 0.0
    tokens_before_sharing: int = 0
    tokens_after_sharing: int = 0
    micro_batches: int = 0
    recomputed_batches: int = 0
    """Those that hold a call longer than the token budget."""


class Learner:
    def __init__(
        self, network: Network, vocabulary: Vocabulary, *, lr: float, token_budget: int
    ) -> None:
        self.parameters = [p for p in network.model.parameters() if p.requires_grad]
        self._network = network
        self._vocabulary = vocabulary
        self._token_budget = token_budget
        self._optimizer = torch.optim.AdamW(self.parameters, lr=lr, weight_decay=0.0, fused=True)

    def has_choices(self, reply: SampledReply) -> bool:
        """Whether the policy decided anything in the reply, or the grammar forced all of it."""
        return any(reply.logprobs) or bool(Decisions.of(reply, self._vocabulary).offsets)

    def update(self, replies: Sequence[SampledReply]) -> UpdateMetrics:
        try:
            metrics = self.backward(replies)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise ArtError(
                f"The update ran out of memory. Lower --token-budget from {self._token_budget}."
            ) from error
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, _MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise ArtError("The gradient is not finite, so the update was not made. Lower --lr.")
        metrics.grad_norm = float(norm)
        self._optimizer.step()
        return metrics

    def backward(self, replies: Sequence[SampledReply]) -> UpdateMetrics:
        """Set the parameters' gradients to those of the mean loss over all sampled tokens."""
        self._optimizer.zero_grad()
        total_tokens = sum(len(reply.token_ids) for reply in replies)
        # Replies without advantage and forced tokens count in the mean, but need no pass.
        everything = [Decisions.of(r, self._vocabulary) for r in replies if r.advantage]
        forced = sum(
            d.reply.advantage * (len(d.reply.token_ids) - len(d.offsets)) for d in everything
        )
        decided = [decisions for decisions in everything if decisions.offsets]
        total_decisions = sum(len(decisions.offsets) for decisions in decided)

        metrics = UpdateMetrics(loss=-forced / max(total_tokens, 1))
        for members, logprobs in self._passes(decided, metrics):
            terms = [(d.reply.logprobs[i], d.reply.advantage) for d in members for i in d.offsets]
            sampler_logprobs, advantages = logprobs.new_tensor(terms).unbind(dim=1)
            losses, clipped = clipped_loss(logprobs, sampler_logprobs, advantages)
            loss = losses.sum() / total_tokens
            loss.backward()
            metrics.loss += loss.item()
            metrics.clipped_share += clipped.sum().item() / total_decisions
            gaps = (logprobs.detach() - sampler_logprobs).abs()
            metrics.logprob_gap = max(metrics.logprob_gap, gaps.max().item())
            metrics.logprob_gap_mean += gaps.sum().item() / total_decisions
        return metrics

    def _passes(
        self, decided: list[Decisions], metrics: UpdateMetrics
    ) -> Iterator[tuple[list[Decisions], Tensor]]:
        """Run each micro-batch forward, and yield its replies with their decisions' logprobs."""
        paths = [decisions.path for decisions in decided]
        metrics.tokens_before_sharing = sum(map(len, paths))
        fork = self._network.cache_layout is not None
        for tree in prefix_trees(paths, self._token_budget, fork=fork):
            members = [decided[member] for member in tree.members]
            replies = [decisions.reply for decisions in members]
            over_budget = tree.size > self._token_budget
            with self._network.recomputing() if over_budget else nullcontext():
                logprobs = tree_logprobs(self._network, self._vocabulary, tree, replies)
            metrics.tokens_after_sharing += tree.size
            metrics.micro_batches += 1
            metrics.recomputed_batches += over_budget
            yield members, logprobs
