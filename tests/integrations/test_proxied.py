"""Every agent through the proxy, with nothing but environment variables."""

import json
import subprocess
import sys

import pytest

import art_trace as art
from tests.art_trace.proxy.support import offline_environment, proxy_in_process, stored_bytes
from tests.integrations.driver import AGENTS, API_KEY, APIS, NODE_AGENT, QUESTION, environment
from tests.provider import SUNNY, Provider

# One process for both runs, since importing a framework takes far longer than running it.
WHOLE_THEN_STREAMED = """
import asyncio, inspect, json, runpy, sys
answer, question = runpy.run_path(sys.argv[1])["answer"], json.load(sys.stdin)["question"]
with asyncio.Runner() as runner:
    for stream in (False, True):
        result = answer(question, stream)
        print(runner.run(result) if inspect.iscoroutine(result) else result)
"""


def assert_captured(commands, api, tmp_path):
    store, printed = art.Store(tmp_path), ""
    with Provider() as provider, proxy_in_process(provider.url, store.path) as proxy:
        # The agents have the decorator too; switched off, it leaves only the proxy to see them.
        env = offline_environment(**environment(proxy), ART_DISABLED="1")
        for command in commands:
            given = json.dumps({"question": QUESTION})
            done = subprocess.run(command, input=given, capture_output=True, text=True, env=env)
            assert done.returncode == 0, done.stderr
            printed += done.stdout
    assert printed.count(SUNNY) == 2
    assert [bool(seen.json().get("stream")) for seen in provider.requests] == [0, 0, 1, 1]
    assert all(API_KEY in str(seen.headers) for seen in provider.requests)
    assert API_KEY.encode() not in stored_bytes(store)
    [group] = store.groups()
    whole, streamed = group.trajectories
    for trajectory in (whole, streamed):
        first, second = trajectory.calls
        assert {(call.api, call.status) for call in (first, second)} == {(api, "ok")}
        assert first.reply["tool_calls"][0]["function"]["name"] == "get_weather"
        assert second.messages[:2] == first.messages and "sunny" in second.messages[-1]["content"]
        assert "It is sunny" in str(second.reply)


@pytest.mark.parametrize("script", APIS)
def test_a_python_agent(script, tmp_path):
    command = [sys.executable, "-c", WHOLE_THEN_STREAMED, AGENTS / script]
    assert_captured([command], APIS[script], tmp_path)


def test_the_node_agent(tmp_path):
    assert_captured([["node", NODE_AGENT], ["node", NODE_AGENT, "--stream"]], "chat", tmp_path)
