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
        lines = chunk.splitlines()
        unfinished = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else None
        if lines and self._partial_line:
            lines[0] = b"".join([*self._partial_line, lines[0]])
            self._partial_line.clear()
        if unfinished is not None:
            self._partial_line.append(unfinished)

        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        return events

    def flush(self) -> list[bytes]:
        """Return the last event of a stream that ended without a blank line."""
        return self.feed(b"\r\r")
