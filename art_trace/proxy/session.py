"""The proxy's HTTP client. It adds nothing to a request, and keeps nothing of one for the next."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, closing
from typing import NamedTuple

import aiohttp
from yarl import URL

from art_trace.proxy.plain_http import Pool

FAILURES = (aiohttp.ClientError, OSError)

_CONNECT_SECONDS = 30


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    read: Callable[[], Awaitable[bytes]]
    """Returns what has arrived of the body, and nothing at its end."""
    release: Callable[[], object]
    """Must be called. It cancels a call that is unfinished."""


class Session:
    def __init__(self, general: aiohttp.ClientSession, nearby: Pool) -> None:
        self._general = general
        self._nearby = nearby

    async def send(
        self, method: str, url: URL, headers: list[tuple[str, str]], body: bytes, via: str | None
    ) -> Response:
        """Return once the headers have arrived. `via` is the URL of an HTTP proxy."""
        if _is_plain(method, url, via):
            plain = await self._nearby.post(url, headers, body)
            return Response(plain.status, plain.headers, plain.read, plain.release)
        reply = await self._general.request(
            method, url, headers=headers, data=body or None, allow_redirects=False, proxy=via
        )
        return Response(reply.status, reply.headers, reply.content.readany, reply.release)


def _is_plain(method: str, url: URL, via: str | None) -> bool:
    return method == "POST" and url.scheme == "http" and via is None


@asynccontextmanager
async def new_session() -> AsyncIterator[Session]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    ) as general:
        with closing(Pool(_CONNECT_SECONDS)) as nearby:
            yield Session(general, nearby)
