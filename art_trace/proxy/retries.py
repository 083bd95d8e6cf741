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
    retry_count: int
    is_whole_chain: bool
    """Whether it is a first try, or replaced one. If not, this proxy missed its client's start."""
    turn: Turn | None = None
    """The turn that its reply began."""


class Retries:
    """Parallel samples share a body, so there may be several attempts to choose from."""

    def __init__(self) -> None:
        self._attempts: Recent[int, list[Attempt]] = Recent(_REMEMBERED_BYTES)

    def add(self, attempt: Attempt) -> None:
        key = attempt.recording.request_key
        self._keep(key, [*(self._attempts.get(key) or []), attempt])

    def weigh(self, key: int) -> None:
        """A reply has arrived, and counts towards the bound."""
        if alike := self._attempts.get(key):
            self._keep(key, alike)

    def _keep(self, key: int, alike: list[Attempt]) -> None:
        size = sum(attempt.recording.size for attempt in alike)
        while len(alike) > _SAMPLES_REMEMBERED or (size > _REMEMBERED_BYTES and len(alike) > 1):
            size -= alike.pop(0).recording.size
        self._attempts.put(key, alike, size)

    def take_replaced(self, retry: Incoming) -> Attempt | None:
        alike = self._attempts.get(request_key(retry)) or []
        earlier = [attempt for attempt in alike if attempt.retry_count < retry.retry_count]
        failed = [a for a in earlier if a.recording.settled and a.recording.call.status != "ok"]
        # After an outage many clients arrive as retries, and must not replace each other.
        chained = [attempt for attempt in earlier if attempt.is_whole_chain]
        settled = [attempt for attempt in chained if attempt.recording.settled]
        # A reply that was continued was certainly delivered.
        unused = [a for a in settled if a.turn is None or not a.turn.continuations]
        in_flight = [attempt for attempt in chained if not attempt.recording.settled]
        suspects = failed or (in_flight if len(in_flight) == 1 else unused)
        if not suspects:
            return None
        alike.remove(suspects[-1])
        return suspects[-1]
