import asyncio
import gzip
import io
import json
import threading

import aiohttp
import brotli
import httpx2
import pytest
import requests

import art_trace as art
from tests.art_trace.capture.agents import LIBRARIES, PATHS, body_for, bytes_on_disk, post
from tests.provider import ENCODERS, SUNNY, Answer, as_event

every_library = pytest.mark.parametrize("library", LIBRARIES)
REPLY = {"role": "assistant", "content": SUNNY}


def only_call(store):
    [trajectory] = store.trajectories()
    [call] = trajectory.calls
    return call


def keep_reading(chunk):
    return False


@every_library
def test_every_api_is_recorded_and_no_byte_changes(library, provider, store):
    cases = [(api, stream) for api in PATHS for stream in (False, True)]

    def agent():
        return [
            post(library, provider.url + PATHS[api], body_for(api, stream=stream), reader)
            for api, stream in cases
            for reader in [keep_reading if stream else None]
        ]

    plain, recorded = agent(), art.trajectory(agent)()
    assert recorded == plain == [seen.reply for seen in provider.requests[:6]]
    assert provider.requests[6:] == provider.requests[:6]
    [trajectory] = store.trajectories()
    assert [(call.api, call.params["stream"]) for call in trajectory.calls] == cases
    for call in trajectory.calls:
        assert (call.status, call.model, call.reply) == ("ok", "m", REPLY)
        assert call.messages == [{"role": "user", "content": "hi"}]
        assert call.started_at <= call.ended_at


@every_library
def test_each_chunk_arrives_before_the_next_is_sent(library, provider, store):
    gate, received, stored = threading.Semaphore(0), [], []
    provider.script.append(Answer("0123456789", gate=gate))

    def on_chunk(chunk):
        received.append(chunk)
        stored.append(b"0123456789" in bytes_on_disk(store))
        gate.release()

    with art.trajectory():
        post(library, provider.url + PATHS["chat"], body_for(stream=True), on_chunk)
    assert b"".join(received) == provider.requests[0].reply
    assert [chunk.count(b"data:") for chunk in received] == [1] * 6
    assert stored == [False] * 5 + [True], "the call is on disk before the agent sees its end"


@every_library
def test_an_abandoned_stream_is_incomplete(library, provider, store):
    gate = threading.Semaphore(1)
    provider.script.append(Answer("0123456789", gate=gate))
    with art.trajectory():
        url = provider.url + PATHS["chat"]
        post(library, url, body_for(stream=True), lambda chunk: b"01234" in chunk)
        assert b"01234" in bytes_on_disk(store), "recorded when closed, not when the agent ends"
    gate.release(9)
    call = only_call(store)
    assert (call.status, call.reply["content"]) == ("incomplete", "01234")


@every_library
def test_failures_are_recorded_and_reach_the_agent_unchanged(library, provider, store):
    def agent():
        provider.script.append(Answer(status=429, raw=b'{"error": {"message": "slow down"}}'))
        provider.script.append(Answer("0123456789", die_after=2))
        refusal = post(library, provider.url + PATHS["chat"], body_for())
        with pytest.raises(Exception) as broken:
            post(library, provider.url + PATHS["chat"], body_for(stream=True), keep_reading)
        return refusal, broken.type

    assert art.trajectory(agent)() == agent()
    refused, broken = store.trajectories()[0].calls
    assert (refused.status, refused.error) == ("error", "HTTP 429: slow down")
    assert (broken.status, bool(broken.error)) == ("error", True)


@every_library
def test_compressed_requests_and_replies_are_read(library, provider, store):
    url = provider.url + PATHS["chat"]
    for name, compress, stream in [("gzip", gzip.compress, True), ("br", brotli.compress, False)]:
        provider.script.append(Answer(SUNNY, compress=compress, headers={"content-encoding": name}))
        with art.trajectory():
            post(library, url, body_for(stream=stream), keep_reading)
    with art.trajectory():
        packed = gzip.compress(json.dumps(body_for()).encode())
        post(library, url, packed, headers={"content-encoding": "gzip"})
    calls = [call for trajectory in store.trajectories() for call in trajectory.calls]
    assert [(c.status, c.messages[0]["content"], c.reply) for c in calls] == [
        ("ok", "hi", REPLY)
    ] * 3


@every_library
def test_other_requests_are_left_alone(library, provider, store):
    with art.trajectory():
        post(library, f"{provider.url}/embeddings", {"model": "m", "input": "x"})
        post(library, f"{provider.origin}/channels/1/messages", {"content": "x"})
    assert len(provider.requests) == 2
    assert store.trajectories()[0].calls == []


@pytest.mark.parametrize("kind", ["httpx2", "requests", "file", "aiohttp"])
def test_a_body_that_can_be_read_only_once_is_still_sent(kind, provider, store):
    data = json.dumps(body_for()).encode()

    async def pieces():
        yield data

    def agent():
        body = {"file": io.BytesIO(data), "aiohttp": pieces()}.get(kind, iter([data[:5], data[5:]]))
        post(kind.replace("file", "requests"), provider.url + PATHS["chat"], body)

    agent(), art.trajectory(agent)()
    assert provider.requests[0] == provider.requests[1]
    assert only_call(store).reply == REPLY


def test_a_redirected_call_is_recorded_once(provider, store):
    url = provider.url + PATHS["chat"]
    senders = [
        lambda: httpx2.post(url, json=body_for(), follow_redirects=True),
        lambda: post("requests", url, body_for()),
        lambda: post("aiohttp", url, body_for()),
    ]
    with art.trajectory():
        for send in senders:
            provider.script.append(Answer(status=307, raw=b"", headers={"location": url}))
            send()
    assert [call.reply for call in store.trajectories()[0].calls] == [REPLY] * 3


def test_one_library_stacked_on_another_records_once(provider, store):
    def through_requests(request):
        content = requests.post(str(request.url), data=request.content).content
        return httpx2.Response(200, content=content)

    with art.trajectory(), httpx2.Client(transport=httpx2.MockTransport(through_requests)) as http:
        http.post(provider.url + PATHS["chat"], json=body_for())
    assert only_call(store).reply == REPLY


@pytest.mark.parametrize("read", ["lines", "raw", "raw-gzip"])
def test_other_ways_to_read_with_requests(read, provider, store):
    zipped = {"compress": gzip.compress, "headers": {"content-encoding": "gzip"}}
    provider.script.append(Answer(SUNNY, **(zipped if read == "raw-gzip" else {})))
    with art.trajectory():
        response = requests.post(provider.url + PATHS["chat"], json=body_for(), stream=True)
        got = b"".join(response.iter_lines(7)) if read == "lines" else response.raw.read()
    assert got == provider.requests[0].reply
    assert (only_call(store).status, only_call(store).reply) == ("ok", REPLY)


@pytest.mark.parametrize("read", ["lines", "chunked", "chunks"])
def test_other_ways_to_read_with_aiohttp(read, provider, store):
    @art.trajectory
    async def agent():
        async with aiohttp.ClientSession() as session:
            response = await session.post(provider.url + PATHS["chat"], json=body_for(stream=True))
            content = response.content
            assert isinstance(content, aiohttp.StreamReader)
            if read == "chunks":
                return b"".join([data async for data, _ in content.iter_chunks()])
            pieces = content if read == "lines" else content.iter_chunked(7)
            return b"".join([piece async for piece in pieces])

    assert asyncio.run(agent()) == provider.requests[0].reply
    assert (only_call(store).status, only_call(store).reply) == ("ok", REPLY)


def test_a_stream_delivered_byte_by_byte_gives_the_same_record(store):
    answer = Answer("Zü☃", [("f", "{}")], reasoning="Hm")
    for api, encode in ENCODERS.items():
        data = gzip.compress(b"".join(map(as_event, encode(answer, "k")[1])))
        for chunks in ([data], [data[at : at + 1] for at in range(len(data))]):
            reply = httpx2.Response(200, content=iter(chunks), headers={"content-encoding": "gzip"})
            transport = httpx2.MockTransport(lambda request, reply=reply: reply)
            with art.trajectory(), httpx2.Client(transport=transport) as http:
                http.post(f"http://127.0.0.1/v1{PATHS[api]}", json=body_for(api))
    calls = [trajectory.calls[0] for trajectory in store.trajectories()]
    assert [(call.status, call.reply) for call in calls] == [("ok", calls[0].reply)] * 6
    assert calls[0].reply["content"] == "Zü☃"


def test_a_reply_that_we_cannot_decode_still_reaches_the_agent(provider, store, warned):
    provider.script.append(Answer(raw=b"not gzip", headers={"content-encoding": "gzip"}))
    with art.trajectory(), httpx2.stream("POST", provider.url + PATHS["chat"], json={}) as response:
        assert b"".join(response.iter_raw()) == b"not gzip"
    assert response.elapsed.total_seconds() > 0
    assert only_call(store).status == "incomplete"
    assert ["could not be read" in message for message in warned()] == [True]
