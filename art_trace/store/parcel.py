"""A piece of one process's journal, on its way from an outbox to a store on another host."""

from __future__ import annotations

from dataclasses import dataclass, field

from art_trace.store.folder import StoreError

MAX_PARCEL_BYTES = 64 << 20


class BadParcel(StoreError):
    """No store will ever take this parcel, so sending it again is of no use."""


@dataclass(frozen=True, slots=True)
class Parcel:
    """It refers to nothing outside itself, so it may arrive twice, late or out of order."""

    sender: str
    """The outbox that it comes from."""
    writer: str
    """The process that wrote it."""
    number: int
    """Which of that process's journal segments it holds, or 0 for none."""
    lines: bytes = field(repr=False)
    """Whole journal lines. With none, the parcel only says whether the process is alive."""
    is_last: bool = False
    """The process has ended, and this is the last of what it wrote."""
