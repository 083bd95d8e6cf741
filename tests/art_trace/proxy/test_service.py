"""The command as people leave it running: under load, beside hooked agents, and being stopped."""

import asyncio
import collections
import json
import socket
import threading

import aiohttp
import openai
from aiohttp import web

import art_trace as art
from art_trace.proxy.server import raise_file_limit
from tests.art_trace.proxy.support import (
    CHAT,
    HELLO,
    eventually,
    proxy_command,
    proxy_in_process,
    statuses,
)
from tests.provider import SUNNY, Answer, as_event

STREAMED = {"model": "m", "messages": HELLO, "stream": True}
FATES = {"finishes": "ok", "dies": "error", "is left": "incomplete"}


def is_listening(proxy):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(proxy.origin.rpartition(":")[2]))) == 0


def test_sigterm_drains_and_a_second_one_does_not_wait(provider, store):
    gates = [threading.Semaphore(0), threading.Semaphore(0)]
    provider.script += [Answer(SUNNY, gate=gate) for gate in gates]
    with (
        proxy_command(store.path, "--upstream", provider.url) as proxy,
        proxy.sending(CHAT, STREAMED) as first,
    ):
        finishing = first.getresponse()
        with proxy.sending(CHAT, STREAMED) as second:
            hanging = second.getresponse()
            proxy.process.terminate()
            eventually(lambda: not is_listening(proxy))
            gates[0].release(100)
            assert finishing.read().endswith(b"data: [DONE]\n\n")
            assert proxy.process.poll() is None and not hanging.closed
            proxy.process.terminate()
            assert proxy.process.wait(15) == 0
    gates[1].release(100)
    assert statuses(store) == [["ok"], ["incomplete"]]


def test_500_streams_with_slow_readers_and_an_upstream_that_dies(store):
    fates = [list(FATES)[number % 3] for number in range(500)]
    cancelled = []

    def event(text, finish=None):
        return as_event({"choices": [{"delta": {"content": text}, "finish_reason": finish}]})

    async def scenario():
        all_open = asyncio.Barrier(2 * len(fates))

        async def upstream(request):
            fate = (await request.json())["user"]
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            await response.write(event("a" * 20_000))
            await all_open.wait()
            if fate == "dies":
                request.transport.close()
            elif fate == "finishes":
                await response.write(event("b" * 20_000, "stop") + as_event("[DONE]"))
            else:
                try:
                    await asyncio.Event().wait()
                finally:
                    cancelled.append(fate)
            return response

        async def client(session, fate):
            async with session.post(CHAT, json=STREAMED | {"user": fate}) as response:
                await all_open.wait()
                if fate == "is left":
                    return fate
                try:
                    while await response.content.read(4096):
                        await asyncio.sleep(0.01)
                except aiohttp.ClientPayloadError:
                    return "dies"
                return "finishes"

        runner = web.ServerRunner(web.Server(upstream, handler_cancellation=True))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        with proxy_command(store.path, "--upstream", url) as proxy:
            options = {"connector": aiohttp.TCPConnector(limit=0), "read_bufsize": 1024}
            async with aiohttp.ClientSession(proxy.origin, **options) as session:
                assert await asyncio.gather(*(client(session, fate) for fate in fates)) == fates
            await asyncio.to_thread(eventually, lambda: len(cancelled) == fates.count("is left"))
            assert proxy.send("/health", method="GET").status == 200
            query = "SELECT params ->> 'user' AS fate, status FROM calls"
            stored = collections.Counter((row["fate"], row["status"]) for row in store.sql(query))
        await runner.cleanup()
        return stored

    raise_file_limit()
    assert asyncio.run(scenario()) == collections.Counter((fate, FATES[fate]) for fate in fates)


def test_a_hooked_agents_calls_are_stored_once(provider, store, monkeypatch):
    monkeypatch.setenv("ART_STORE", str(store.path))
    gate = threading.Semaphore(1)
    retried = Answer(status=500, raw=b"", headers={"retry-after-ms": "1"})
    provider.script += [retried, Answer("Hi."), Answer(SUNNY), Answer(SUNNY, gate=gate)]
    with proxy_command(store.path, "--upstream", provider.url) as proxy:
        with art.trajectory(name="mine"), openai.OpenAI(base_url=proxy.url, api_key="k") as client:
            reply = client.chat.completions.create(model="m", messages=HELLO)
            more = [*HELLO, reply.choices[0].message, *HELLO]
            list(client.chat.completions.create(model="m", messages=more, stream=True))
            with client.chat.completions.create(**STREAMED) as abandoned:
                next(abandoned)
        proxy.send("/v1/rewards", {"response_id": reply.id, "reward": 1})
    gate.release(100)
    [trajectory] = store.trajectories()
    assert (trajectory.name, trajectory.reward) == ("mine", 1)
    assert statuses(store) == [["superseded", "ok", "ok", "incomplete"]]
    assert store.sql("SELECT count(*) AS n FROM calls") == [{"n": 4}]


def test_a_decorated_function_can_lend_its_id_to_an_unhooked_client(provider, store, monkeypatch):
    monkeypatch.setenv("ART_STORE", str(store.path))

    @art.trajectory
    def outer(question):
        return json.loads(proxy.chat(prefix=f"/t/{art.current().id}").body)["model"]

    with proxy_in_process(provider.url, store.path) as proxy:
        outer("why")
    [t] = store.trajectories()
    assert (t.name, t.input, t.output, len(t.calls)) == ("outer", {"question": "why"}, "m", 1)
