"""How a rollout ended, as the trainer counts it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from art_trace import Call

Failure = Literal["agent_error", "timeout", "context_overflow", "worker_died"]
"""Usually the model's doing, so it is something to learn from."""


@dataclass(kw_only=True)
class Outcome:
    trajectory_id: str
    group_id: str
    calls: list[Call] = field(default_factory=list)
    """The policy's replies that the agent received."""
    called_a_model: bool = False
    reward: float | None = None
    reward_source: str = ""
    reward_reason: str | None = None
    failure: Failure | None = None
    exclusion: str | None = None
    """A reason to leave it out that is not the model's doing, such as `engine_fault`."""
    detail: str | None = None
    """What to tell the user about the failure, the exclusion or the missing reward."""
    interrupted: bool = False
    """The agent never reported back, so its own record of the ending is missing or late."""
