"""POSTs to a nearby server, over connections that are kept for reuse.

aiohttp's client costs about as much as recording a call. That shows only beside a server that is
close, so this speaks just enough for one: HTTP/1.1 without TLS or a proxy, parsed by llhttp.
"""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import cast

import httptools
from multidict import CIMultiDict
from yarl import URL

_IDLE_SECONDS = 15.0
_MAX_HEAD_BYTES = 1 << 20
_MAX_UNREAD_BYTES = 1 << 18


def _failure(cause: str) -> OSError:
    return ConnectionError(0, cause)


class Response:
    """One reply as it arrives. The `on_` methods are the parser's."""

    def __init__(self, connection: _Connection) -> None:
        self.status = 0
        self.headers: CIMultiDict[str] = CIMultiDict()
        self._connection = connection
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        # The slips that aiohttp's client forgives too.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._is_whole = False
        self._keeps_alive = False
        self._error: OSError | None = None
        self._change: asyncio.Future[None] | None = None

    async def wait_for_headers(self) -> None:
        while not self.status:
            await self._more()

    async def read(self) -> bytes:
        """Return what has arrived of the body, and nothing at its end."""
        while not (self._unread or self._is_whole):
            await self._more()
        data, self._unread, self._unread_bytes = b"".join(self._unread), [], 0
        self._connection.set_reading(True)
        return data

    def release(self) -> None:
        """If the reply is unfinished, this hangs up, which cancels the call."""
        self._parser = None  # It refers back to us.
        self._connection.release(reusable=self._keeps_alive and self._error is None)

    def feed(self, data: bytes) -> None:
        assert self._parser is not None
        self._unread_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(_failure("what it sent is not valid HTTP"))
        if not self.status and self._unread_bytes > _MAX_HEAD_BYTES:
            self._fail(_failure(f"its headers are over {_MAX_HEAD_BYTES:,} bytes"))
        elif self._unread and self._unread_bytes > _MAX_UNREAD_BYTES:
            self._connection.set_reading(False)
        self._wake()

    def disconnected(self, error: Exception | None) -> None:
        is_chunked = self.headers.get("transfer-encoding", "").lower().endswith("chunked")
        ends_with_connection = not (is_chunked or "content-length" in self.headers)
        if self.status and ends_with_connection and error is None and self._error is None:
            self._is_whole = True
        self._fail(error if isinstance(error, OSError) else _failure("it closed the connection"))
        self._wake()

    def on_message_begin(self) -> None:
        if self._is_whole:
            raise ValueError("a reply that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Or else it is a trailer.
            text = value.decode("utf-8", "surrogateescape").rstrip(" \t")
            self.headers.add(name.decode("latin-1"), text)

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
        else:
            self.headers.clear()

    def on_body(self, data: bytes) -> None:
        self._unread.append(data)

    def on_message_complete(self) -> None:
        assert self._parser is not None
        if self.status:
            self._is_whole, self._keeps_alive = True, self._parser.should_keep_alive()

    def _fail(self, error: OSError) -> None:
        self._error = self._error or error
        self._connection.transport.abort()

    async def _more(self) -> None:
        if self._error is not None:
            raise self._error
        self._change = asyncio.get_running_loop().create_future()
        await self._change

    def _wake(self) -> None:
        if self._change is not None and not self._change.done():
            self._change.set_result(None)


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, idle: deque[_Connection]) -> None:
        self.response: Response | None = None
        self.usable_until = 0.0
        self._idle = idle

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.response is None:
            self.transport.abort()  # Such as a 408 as the server hangs up.
        else:
            self.response.feed(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.response is not None:
            self.response.disconnected(exc)

    def set_reading(self, is_on: bool) -> None:
        # Under uvloop, which the user's program may have installed, a closed transport raises.
        if not self.transport.is_closing() and is_on != self.transport.is_reading():
            (self.transport.resume_reading if is_on else self.transport.pause_reading)()

    def release(self, *, reusable: bool) -> None:
        self.response = None
        # A server may answer before it has read all of the request.
        if reusable and not self.transport.get_write_buffer_size():
            self.set_reading(True)
            self.usable_until = time.monotonic() + _IDLE_SECONDS
            self._idle.append(self)
        else:
            self.transport.abort()


class Pool:
    def __init__(self, connect_seconds: float) -> None:
        self._connect_seconds = connect_seconds
        self._idle: defaultdict[str, deque[_Connection]] = defaultdict(deque)

    async def post(self, url: URL, headers: Iterable[tuple[str, str]], body: bytes) -> Response:
        """Return once the headers have arrived. This and `Response.read` raise `OSError`."""
        authority = url.host_port_subcomponent or ""
        lines = [f"POST {url.raw_path_qs} HTTP/1.1", f"Host: {authority}"]
        lines += [*map(": ".join, headers), f"Content-Length: {len(body)}", "", ""]
        head = "\r\n".join(lines)
        if not head.count("\n") == head.count("\r") == len(lines) - 1:
            raise _failure("a header for it holds a line break")
        idle = self._idle[authority]
        connection = _take_usable(idle) or await self._connect(url, idle)
        response = connection.response = Response(connection)
        try:
            if connection.transport.is_closing():
                response.disconnected(None)
            else:
                connection.transport.write(head.encode("utf-8", "surrogateescape") + body)
            await response.wait_for_headers()
        except BaseException:
            response.release()
            raise
        return response

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().transport.abort()

    async def _connect(self, url: URL, idle: deque[_Connection]) -> _Connection:
        try:
            async with asyncio.timeout(self._connect_seconds):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _Connection(idle), url.raw_host or "", url.port or 80
                )
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error) or "connecting timed out"
            raise _failure(cause) from None
        return connection


def _take_usable(idle: deque[_Connection]) -> _Connection | None:
    """The latest, since a server or a firewall drops the oldest first."""
    while idle and idle[0].usable_until < time.monotonic():
        idle.popleft().transport.abort()
    while idle:
        if not (connection := idle.pop()).transport.is_closing():
            return connection
    return None
