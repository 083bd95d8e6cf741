"""Which earlier call a retry replaces."""

from __future__ import annotations

from dataclasses import dataclass

from art_trace.proxy.continuations import Turn
from art_trace.proxy.incoming import Incoming
from art_trace.proxy.recent import Recent
from art_trace.proxy.recording import Recording, request_key

_REMEMBERED_BYTES = 32 << 20
_SAMPLES_REMEMBERED = 128


@dataclass(slots=True, eq=False)
class Attempt:
    recording: Recording
    claimed: Turn | None
    """The turn that it continues."""
    turn: Turn | None = None
    """The turn that its reply began."""


class Retries:
    """Parallel samples share a body, so there may be several attempts to choose from."""

    def __init__(self) -> None:
        self._attempts: Recent[int, list[Attempt]] = Recent(_REMEMBERED_BYTES)

    def add(self, attempt: Attempt) -> None:
        key = attempt.recording.request_key
        alike = self._attempts.get(key) or []
        alike.append(attempt)
        # A reply's size is not known yet; as much again as the request is a fair guess.
        size = 2 * attempt.recording.size
        del alike[: -max(1, min(_SAMPLES_REMEMBERED, _REMEMBERED_BYTES // size))]
        self._attempts.put(key, alike, size * len(alike))

    def take_replaced(self, retry: Incoming) -> Attempt | None:
        alike = self._attempts.get(request_key(retry)) or []
        settled = [attempt for attempt in alike if attempt.recording.settled]
        failed = [attempt for attempt in settled if attempt.recording.call.status != "ok"]
        # A reply that was continued was certainly delivered.
        unused = [a for a in settled if a.turn is None or not a.turn.continuations]
        in_flight = [attempt for attempt in alike if not attempt.recording.settled]
        suspects = failed or (in_flight if len(in_flight) == 1 else unused)
        if not suspects:
            return None
        alike.remove(suspects[-1])
        return suspects[-1]
