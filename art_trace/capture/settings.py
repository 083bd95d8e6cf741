"""What `configure` and the environment have chosen for this process."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from art_trace.errors import ArtError

Redact = Callable[[str], str]


@dataclass(frozen=True, slots=True)
class Route:
    """Where a training worker sends policy calls, and where it records them."""

    store: Path
    url: str
    policy: frozenset[str]

    def covers(self, model: str) -> bool:
        return not self.policy or model in self.policy


@dataclass(slots=True)
class Settings:
    store: Path | None = None
    redact: Redact | None = None
    sample: float = 1.0
    route: Route | None = None


settings = Settings()


class _Keep(enum.Enum):
    KEEP = enum.auto()


def configure(
    *,
    store: str | os.PathLike[str] | _Keep | None = _Keep.KEEP,
    redact: Redact | _Keep | None = _Keep.KEEP,
    sample: float | _Keep | None = _Keep.KEEP,
) -> None:
    """Set up capture for trajectories that open from now on. None restores an option's default.

    store: the store's folder. The default is $ART_STORE, else ./.art-trace.
    redact: maps each piece of text to what may be stored.
    sample: the share of trajectories to record, from 0 to 1.
    """
    if not (isinstance(store, str | os.PathLike | _Keep) or store is None):
        raise ArtError(f"store must be the path of a folder, not {store!r}")
    if not (isinstance(redact, _Keep) or redact is None or callable(redact)):
        raise ArtError(f"redact must be a function from text to text, not {redact!r}")
    is_share = isinstance(sample, int | float) and 0 <= sample <= 1
    if not (isinstance(sample, _Keep) or sample is None or is_share):
        raise ArtError(f"sample must be a number from 0 to 1, not {sample!r}")

    if not isinstance(store, _Keep):
        settings.store = None if store is None else Path(store).expanduser().absolute()
    if not isinstance(redact, _Keep):
        settings.redact = redact
    if not isinstance(sample, _Keep):
        settings.sample = 1.0 if sample is None else float(sample)


def should_record(trajectory_id: str) -> bool:
    """Decide for a new trajectory. Its random id is the draw, so the agent's seeds are unmoved."""
    if os.environ.get("ART_DISABLED", "").lower() not in ("", "0", "false", "no"):
        return False
    return int(trajectory_id[:8], 16) < settings.sample * 16**8
