"""Runs one agent of `integrations/` in a process of its own, with capture off, on and routed."""

import asyncio
import contextlib
import inspect
import io
import os
import runpy
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path

import art_trace as art
from art_trace.capture.training import Rollout, route_to_policy
from tests.provider import Provider

AGENTS = Path(__file__).parents[2] / "integrations"
APIS = {
    "anthropic_sdk.py": "messages",
    "langgraph_agent.py": "chat",
    "litellm_agent.py": "chat",
    "openai_agents_agent.py": "responses",
    "openai_sdk.py": "chat",
    "pydantic_ai_agent.py": "responses",
    "smolagents_agent.py": "chat",
}
NODE_AGENT = AGENTS / "node" / "agent.js"
API_KEY = "key-0123456789-integration"
QUESTION = "Weather in Zürich?"
# An early piece of the final answer, as it is on the wire and as the agent prints it. smolagents
# gives its answer as a tool call.
EARLY_PIECES = {b'"It is"': "It is", b'"wer\\":"': 'wer":'}


@dataclass
class Outcome:
    output: str
    printed: str
    provider_saw: list
    policy_saw: list
    waited_for_the_agent: bool
    trajectories: list


class Screen(io.StringIO):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()

    def write(self, text):
        with self.changed:
            self.changed.notify_all()
            return super().write(text)


class LockStep:
    """Holds back the rest of a stream until the agent has printed an early piece of it."""

    def __init__(self, provider, screen):
        self.provider, self.screen, self.waited = provider, screen, False

    def acquire(self, timeout):
        sent = self.provider.requests[-1].reply
        owed = [text for piece, text in EARLY_PIECES.items() if piece in sent]
        self.waited |= bool(owed)
        with self.screen.changed:
            return self.screen.changed.wait_for(
                lambda: all(text in self.screen.getvalue() for text in owed), timeout
            )


OFFLINE = {
    "NO_PROXY": "127.0.0.1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
}


def environment(provider):
    return OFFLINE | {
        "OPENAI_BASE_URL": provider.url,
        "OPENAI_API_BASE": provider.url,
        "OPENAI_API_KEY": API_KEY,
        "ANTHROPIC_BASE_URL": provider.origin,
        "ANTHROPIC_API_KEY": API_KEY,
    }


def run_every_way(script, folder):
    """Return outcomes by (capture, stream). "off" goes first, while nothing is patched yet."""
    outcomes = {}
    with Provider() as provider, Provider() as policy, asyncio.Runner() as runner:
        os.environ.update(environment(provider))
        answer = runpy.run_path(str(AGENTS / script))["answer"]

        async def call_async(stream, scope):
            with scope:
                return await answer(QUESTION, stream)

        def call(stream, scope):
            if inspect.iscoroutinefunction(answer):
                return runner.run(call_async(stream, scope))
            with scope:
                return answer(QUESTION, stream)

        for capture in ("off", "on", "routed"):
            for stream in (False, True):
                store, screen = folder / f"{capture}-{stream}", Screen()
                os.environ.update(ART_STORE=str(store), ART_DISABLED=str(int(capture == "off")))
                scope = contextlib.nullcontext()
                if capture == "routed":
                    route_to_policy(store, policy.origin, [])
                    scope = Rollout(art.Trajectory(group_id="scenario"))
                provider.requests, policy.requests = [], []
                server = policy if capture == "routed" else provider
                server.gate = LockStep(server, screen)
                # A framework's own warnings print once, so they would set the first run apart.
                with contextlib.redirect_stderr(screen), warnings.catch_warnings(action="ignore"):
                    output = call(stream, scope)
                outcomes[capture, stream] = Outcome(
                    output,
                    screen.getvalue(),
                    provider.requests,
                    policy.requests,
                    server.gate.waited,
                    art.Store(store).trajectories(),
                )
    return outcomes
