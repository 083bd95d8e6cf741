"""Our own HTTP client reads what a server sends just as aiohttp's does."""

import asyncio
import itertools
from contextlib import asynccontextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from art_trace.proxy import plain_http
from art_trace.proxy.session import FAILURES, new_session

OURS, AIOHTTP = "POST", "PATCH"
OK = b"HTTP/1.1 200 OK\r\n"
HI = OK + b"Content-Length: 2\r\n\r\nhi"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
HANG_UP = None
BROKEN = "broken"

REPLIES = {
    "length": ([HI], (200, b"hi")),
    "chunks": ([CHUNKED + b"1\r\nh\r\n1 \r\ni\r\n0\r\nX-Trailer: 1\r\n\r\n"], (200, b"hi")),
    "until closed": ([b"HTTP/1.0 200 OK\r\n\r\nhi", HANG_UP], (200, b"hi")),
    "no content": ([b"HTTP/1.1 204 No Content\r\n\r\n"], (204, b"")),
    "interim": ([b"HTTP/1.1 103 Early Hints\r\nX-Hint: 1\r\n\r\n" + HI], (200, b"hi")),
    "bare line feeds": ([b"HTTP/1.1 200 OK\nContent-Length: 2\n\nhi"], (200, b"hi")),
    "headers": ([OK + b"A: 1\r\na: \xc3\xa9 \r\nB:\r\nContent-Length: 0\r\n\r\n"], (200, b"")),
    "silence": ([HANG_UP], BROKEN),
    "not HTTP": ([b"SSH-2.0\r\n\r\n"], BROKEN),
    "cut in the headers": ([OK + b"Content-Le", HANG_UP], BROKEN),
    "cut short of its length": ([HI[:-1], HANG_UP], BROKEN),
    "cut between chunks": ([CHUNKED + b"1\r\nh\r\n", HANG_UP], BROKEN),
}


@asynccontextmanager
async def serving(*replies):
    """Yield a function that makes a call, and the connection on which each request came."""
    script, seen, handlers = list(replies), [], []

    async def answer(reader, writer):
        handlers.append(asyncio.current_task())
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while not writer.is_closing():
                await reader.readuntil(b"\r\n\r\nbody")
                seen.append(writer)
                for piece in script.pop(0):
                    writer.close() if piece is HANG_UP else writer.write(piece)
                    await asyncio.sleep(0.001)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = URL(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1")
        async with new_session() as session:

            def send(method=OURS, headers=()):
                return session.send(method, url, list(headers), b"body", None)

            yield send, seen
        await asyncio.gather(*handlers)


async def outcome(sending):
    try:
        response = await sending
        try:
            body = b""
            while chunk := await response.read():
                body += chunk
        finally:
            response.release()
    except FAILURES:
        return BROKEN, None
    return (response.status, body), list(response.headers.items())


@pytest.mark.parametrize("name", REPLIES)
@settings(max_examples=8, deadline=None, derandomize=True)
@given(cuts=st.lists(st.integers(1, 70), max_size=4))
def test_a_reply_in_any_pieces_is_read_as_aiohttp_reads_it(name, cuts):
    (whole, *ending), expected = REPLIES[name]
    edges = [0, *sorted(cuts), None]
    pieces = [whole and whole[a:b] for a, b in itertools.pairwise(edges)]

    async def main():
        async with serving([*pieces, *ending], [whole, *ending]) as (send, _):
            return await outcome(send(OURS)), await outcome(send(AIOHTTP))

    ours, theirs = asyncio.run(main())
    assert ours == theirs and ours[0] == expected


@pytest.mark.parametrize(
    ("first", "is_reused"),
    [
        ([HI], True),
        ([HI, HANG_UP], False),
        ([OK + b"Connection: close\r\nContent-Length: 2\r\n\r\nhi"], False),
        ([HI + OK + b"Content-Length: 5\r\n\r\nstale"], False),
        ([HI, b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n"], False),
    ],
)
def test_a_connection_is_reused_only_when_it_is_clean(first, is_reused):
    async def main():
        async with serving(first, [HI]) as (send, seen):
            for _ in range(2):
                assert (await outcome(send()))[0] == (200, b"hi")
                await asyncio.sleep(0.1)
            assert (seen[0] is seen[1]) == is_reused

    asyncio.run(main())


def test_an_unfinished_reply_or_a_long_wait_ends_the_connection(monkeypatch):
    monkeypatch.setattr(plain_http, "_IDLE_SECONDS", -1)

    async def main():
        async with serving([HI[:-1]], [HI], [HI]) as (send, seen):
            (await send()).release()
            assert [(await outcome(send()))[0] for _ in range(2)] == [(200, b"hi")] * 2
            assert len(set(seen)) == 3

    asyncio.run(main())


def test_a_reply_that_nobody_reads_is_not_taken_into_memory():
    size = 64 << 20

    async def main():
        async with serving([OK + b"Content-Length: %d\r\n\r\n" % size + bytes(size)]) as (send, _):
            response = await send()
            await asyncio.sleep(0.3)
            sizes = []
            while chunk := await response.read():
                sizes.append(len(chunk))
            response.release()
            assert sum(sizes) == size and max(sizes) < 1 << 20

    asyncio.run(main())


def test_endless_headers_and_a_header_with_a_line_break_are_refused():
    async def main():
        async with serving([OK + b"A: " + b"a" * (2 << 20)]) as (send, seen):
            with pytest.raises(OSError, match="line break"):
                await send(headers=[("Authorization", "Bearer key\n")])
            assert seen == []
            with pytest.raises(OSError, match="headers are over"):
                await send()

    asyncio.run(main())
