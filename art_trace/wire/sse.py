"""An incremental decoder of server-sent events."""

from __future__ import annotations


class EventDecoder:
    """Yields each event's data, however the bytes were split.

    Event names are dropped, since all three APIs repeat them inside the data.
    """

    def __init__(self) -> None:
        self._partial_line: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        events: list[bytes] = []
        for piece in chunk.splitlines(keepends=True):
            self._partial_line.append(piece)
            if piece.endswith((b"\n", b"\r")):
                self._end_line(events)
        return events

    def flush(self) -> list[bytes]:
        """Return the last event of a stream that ended without a blank line."""
        events: list[bytes] = []
        self._end_line(events)
        self._end_line(events)
        return events

    def _end_line(self, events: list[bytes]) -> None:
        line = b"".join(self._partial_line).rstrip(b"\r\n").removeprefix(b"\xef\xbb\xbf")
        self._partial_line.clear()
        if line.startswith(b"data:"):
            self._data.append(line[5:].removeprefix(b" "))
        elif not line and self._data:
            events.append(b"\n".join(self._data))
            self._data.clear()
