"""What the runner asks of whoever performs its rollouts, here or on a cluster."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from art_train.rollout.messages import Finished, Ready, Run, Scored

Admission = AbstractContextManager[None]
"""While it is open, the policy answers the rollout's calls."""


@dataclass(frozen=True, kw_only=True)
class CrewPlan:
    agent: str | None
    command: str | None
    reward: str | None
    policy: list[str]
    threads: int
    timeout: float
    python: str | None
    """None for the interpreter of the process that starts the workers."""


@dataclass(frozen=True)
class Ending:
    finished: Finished | None = None
    scored: Scored | None = None
    death: str = ""
    """How its worker ended, if it did."""
    blame_unclear: bool = False
    lost: bool = False
    """Its node went away, which says nothing about the rollout."""


class Crew(Protocol):
    async def start(self) -> Ready:
        """Import the agent, and say what it takes."""

    async def perform(self, run: Run, admission: Admission, *, alone: bool) -> Ending:
        """Wait for room, then run it within its deadline; `alone`, in a process of its own."""

    async def close(self) -> None: ...


def default_workers(cores: int) -> int:
    return min(max(cores // 2, 1), 8)
