"""How much better each trajectory did than the others of its group."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import mean, pstdev

_EPSILON = 1e-4


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Standardise one group's rewards, one for each trajectory however many calls it made."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    baseline, spread = mean(rewards), pstdev(rewards)
    return [(reward - baseline) / (spread + _EPSILON) for reward in rewards]
