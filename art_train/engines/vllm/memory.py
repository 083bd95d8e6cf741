"""Dividing one GPU between vLLM and the learner."""

from __future__ import annotations

from dataclasses import dataclass

_USABLE = 0.88
"""The rest goes to two CUDA contexts and to fragmentation."""
_ENGINE_WORKSPACE = 3 * 2**30
"""vLLM's activations and CUDA graphs."""


@dataclass(frozen=True)
class MemoryPlan:
    share: float
    """Of the whole device, for vLLM."""
    take_turns: bool
    """Whether vLLM sleeps during an update, and the learner leaves the device between updates."""


def plan_memory(
    *, total: int, free: int, weights: int, learner: int, cache: int, share: float | None
) -> MemoryPlan:
    """All in bytes. `free` is without the learner, and `share` is the user's choice, if any."""
    usable = _USABLE * free
    if share is not None:
        return MemoryPlan(share, take_turns=bool(learner) and share * total + learner > usable)
    both_fit = weights + _ENGINE_WORKSPACE + cache + learner <= usable
    take_turns = bool(learner) and not both_fit
    return MemoryPlan(round((usable if take_turns else usable - learner) / total, 3), take_turns)
