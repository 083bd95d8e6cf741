"""The objectives. Each maps tensors with one entry for each token to each token's loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

CLIP_LOW, CLIP_HIGH = 0.8, 1.28
NEGATIVE_CAP = 3.0
"""PPO's clip leaves the ratio unbounded where the advantage is negative."""
CISPO_CAP = 5.0

# Far beyond every bound above. Without it exp() can overflow, and 0 * inf is a NaN gradient.
_MAX_LOG_RATIO = 20.0


class Terms(NamedTuple):
    logprobs: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    replies: Tensor
    """The index of the reply that each token belongs to."""


Objective = Callable[[Terms], tuple[Tensor, Tensor]]
"""Returns each token's loss, and whether a bound held it."""


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def _clipped(ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
    bounded = torch.where(
        advantages >= 0, ratio.clamp(max=CLIP_HIGH), ratio.clamp(CLIP_LOW, NEGATIVE_CAP)
    )
    return -advantages * bounded, bounded != ratio


def grpo(terms: Terms) -> tuple[Tensor, Tensor]:
    return _clipped(_ratio(terms.logprobs - terms.sampler_logprobs), terms.advantages)


def gspo(terms: Terms) -> tuple[Tensor, Tensor]:
    """One ratio for each reply: the geometric mean of its tokens' ratios."""
    log_ratios, lengths = terms.logprobs - terms.sampler_logprobs, terms.replies.bincount()
    sums = log_ratios.new_zeros(len(lengths)).index_add(0, terms.replies, log_ratios)
    return _clipped(_ratio(sums / lengths)[terms.replies], terms.advantages)


def cispo(terms: Terms) -> tuple[Tensor, Tensor]:
    """The ratio only weighs the gradient, so a token beyond the cap still learns."""
    ratio = _ratio(terms.logprobs - terms.sampler_logprobs).detach()
    return -ratio.clamp(max=CISPO_CAP) * terms.advantages * terms.logprobs, ratio > CISPO_CAP


def sft(terms: Terms) -> tuple[Tensor, Tensor]:
    return -terms.logprobs, torch.zeros_like(terms.logprobs, dtype=torch.bool)


def kl_divergence(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The estimator that is never negative (Schulman's k3)."""
    log_ratio = reference_logprobs - logprobs
    return _ratio(log_ratio) - log_ratio - 1


OBJECTIVES: dict[str, Objective] = {"grpo": grpo, "gspo": gspo, "cispo": cispo, "sft": sft}
