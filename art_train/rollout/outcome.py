"""How a rollout ended, as the trainer counts it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from art_trace import Call

Failure = Literal["agent_error", "timeout", "context_overflow", "worker_died"]
"""Usually the model's doing, so it is something to learn from."""

Exclusion = Literal["engine_fault", "discarded"]
"""Never the model's doing."""


@dataclass(kw_only=True)
class Outcome:
    trajectory_id: str
    group_id: str
    calls: list[Call] = field(default_factory=list)
    """The policy's replies that the agent received."""
    called_a_model: bool = False
    reward: float | None = None
    reward_source: str = ""
    failure: Failure | None = None
    exclusion: Exclusion | None = None
    detail: str | None = None
    """What to tell the user about the failure, the exclusion or the missing reward."""
    interrupted: bool = False
    """The agent never reported back, so its own record of the ending is missing or late."""
