"""The clipped policy-gradient loss, per token."""

from __future__ import annotations

import torch
from torch import Tensor

CLIP_LOW, CLIP_HIGH = 0.8, 1.28
NEGATIVE_CAP = 3.0
"""PPO's clip leaves the ratio unbounded where the advantage is negative."""

# Far beyond every bound above. Without it exp() can overflow, and 0 * inf is a NaN gradient.
_MAX_LOG_RATIO = 20.0


def clipped_loss(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor
) -> tuple[Tensor, Tensor]:
    """Given three [tokens] tensors, return each token's loss and whether a bound held it."""
    ratio = (logprobs - sampler_logprobs).clamp(max=_MAX_LOG_RATIO).exp()
    bounded = torch.where(
        advantages >= 0, ratio.clamp(max=CLIP_HIGH), ratio.clamp(CLIP_LOW, NEGATIVE_CAP)
    )
    return -advantages * bounded, bounded != ratio
