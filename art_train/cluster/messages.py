"""What the trainer and a rollout actor tell each other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from art_trace import ArtError
from art_trace.trainer_api import Parcel, ProviderError, Question
from art_train.rollout.crew import Ending
from art_train.rollout.messages import Run


@dataclass(frozen=True)
class Perform:
    run: Run
    alone: bool


@dataclass(frozen=True)
class Cancel:
    trajectory_id: str


@dataclass(frozen=True)
class Asked:
    number: int
    question: Question


@dataclass(frozen=True)
class Left:
    """The agent no longer waits for this answer."""

    number: int


@dataclass(frozen=True)
class Growth:
    number: int
    fields: dict[str, Any]
    """Of the call, as the policy has filled them in so far."""
    is_final: bool = False
    refusal: ProviderError | None = None


@dataclass(frozen=True)
class Spellings:
    """The actor has no tokenizer, so it is told of each token the first time it is sampled."""

    tokens: dict[int, bytes]


@dataclass(frozen=True)
class Report:
    """Endings travel with their records, so a rollout that counts is always in the store."""

    endings: list[tuple[str, Ending | ArtError]]
    parcels: list[Parcel]


Order = Perform | Cancel | Growth | Spellings
