"""Real instrumentation libraries and a real exporter, against what capture and the proxy store."""

import importlib
import json
from contextlib import contextmanager

import anthropic
import openai
import pytest
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import art_trace as art
from art_trace.otel import gaps
from art_trace.otel.spans import CONTENT_VARIABLE
from tests.art_trace.capture.agents import API_KEY
from tests.art_trace.otel.support import proxy
from tests.provider import Answer

LIBRARIES = {
    "genai": "opentelemetry.instrumentation.genai",
    "openinference": "openinference.instrumentation",
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "get_weather", "description": "Look it up.", "parameters": SCHEMA}
QUESTION = {"role": "user", "content": "Weather in Zürich?"}


def with_chat(origin, stream=False, history=()):
    messages = [{"role": "system", "content": "Be brief."}, *history, QUESTION]
    with openai.OpenAI(base_url=f"{origin}/v1", api_key=API_KEY, max_retries=0) as client:
        for _ in range(2):
            tools = [{"type": "function", "function": TOOL}]
            reply = client.chat.completions.create(
                model="m", messages=messages, tools=tools, stream=stream
            )
            if stream:
                deltas = [chunk.choices[0].delta for chunk in reply if chunk.choices]
                calls = [call for delta in deltas for call in delta.tool_calls or []]
            else:
                calls = reply.choices[0].message.tool_calls
            if calls:
                arguments = "".join(call.function.arguments for call in calls)
                function = {"name": calls[0].function.name, "arguments": arguments}
                call = {"id": calls[0].id, "type": "function", "function": function}
                messages.append({"role": "assistant", "tool_calls": [call]})
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": "sunny"})


def with_responses(origin, stream=False, by_reference=False):
    def ask(items, **fields):
        tools = [{"type": "function", **TOOL}]
        reply = client.responses.create(
            model="m", instructions="Be brief.", input=items, tools=tools, stream=stream, **fields
        )
        return list(reply)[-1].response if stream else reply

    with openai.OpenAI(base_url=f"{origin}/v1", api_key=API_KEY, max_retries=0) as client:
        first = ask([QUESTION])
        [call] = first.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
        if by_reference:
            ask([result], previous_response_id=first.id)
        else:
            ask([QUESTION, call.model_dump(exclude_none=True), result])


def with_messages(origin, stream=False):
    def ask(messages):
        tool = {"name": TOOL["name"], "description": TOOL["description"], "input_schema": SCHEMA}
        fields = {"system": "Be brief.", "messages": messages, "tools": [tool], "max_tokens": 9}
        if not stream:
            return client.messages.create(model="m", **fields)
        with client.messages.stream(model="m", **fields) as events:
            list(events)
            return events.get_final_message()

    with anthropic.Anthropic(base_url=origin, api_key=API_KEY, max_retries=0) as client:
        [used] = ask([QUESTION]).content
        call = {"type": "tool_use", "id": used.id, "name": used.name, "input": used.input}
        result = {"type": "tool_result", "tool_use_id": used.id, "content": "sunny"}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        ask([QUESTION, *turns])


@pytest.fixture(autouse=True)
def with_content(no_telemetry, monkeypatch, collector, receiver):
    monkeypatch.setenv(CONTENT_VARIABLE, "span_only")
    collector.receiver = receiver


@contextmanager
def instrumented(library, agent, origin, compression=None, **limits):
    sdk = "Anthropic" if agent is with_messages else "OpenAI"
    module = importlib.import_module(f"{LIBRARIES[library]}.{sdk.lower()}")
    instrumentor = getattr(module, f"{sdk}Instrumentor")()
    tracing = TracerProvider(span_limits=SpanLimits(**limits))
    exporter = OTLPSpanExporter(f"{origin}/v1/traces", compression=compression)
    tracing.add_span_processor(BatchSpanProcessor(exporter))
    instrumentor.instrument(tracer_provider=tracing)
    try:
        with tracing.get_tracer("app").start_as_current_span("forecast"):
            yield
    finally:
        instrumentor.uninstrument()
        tracing.shutdown()


def content_of(store):
    [t] = store.trajectories()
    fields = ("status", "api", "model", "messages", "tools", "reply", "finish_reason")
    return t.group_id, [{name: getattr(call, name) for name in fields} for call in t.calls]


def statuses(store):
    return [(call.status, call.error) for t in store.trajectories() for call in t.calls]


@pytest.mark.parametrize(
    "stream", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["whole", "streamed"]
)
@pytest.mark.parametrize("agent", [with_chat, with_responses, with_messages])
@pytest.mark.parametrize("library", LIBRARIES)
def test_spans_store_what_capture_does(
    library, agent, stream, provider, collector, store, tmp_path
):
    art.configure(store=tmp_path / "captured")
    with art.trajectory():
        agent(provider.origin, stream)
    with instrumented(library, agent, collector.url):
        agent(provider.origin, stream)
    assert statuses(store) == [("ok", None)] * 2
    assert content_of(store)[1] == content_of(art.Store(tmp_path / "captured"))[1]


def test_spans_sent_to_the_proxy_store_what_the_proxy_does(provider, store):
    with proxy(store, provider.url) as origin:
        for agent in (with_chat, with_responses, with_messages):
            agent(origin)
            for library in LIBRARIES:
                with instrumented(library, agent, origin, Compression.Gzip):
                    agent(provider.origin)
        # Through the proxy and instrumented at once, it is still one trajectory.
        with instrumented("genai", with_chat, origin):
            with_chat(origin)
    [group] = store.groups()
    assert ["otel" in t.metadata for t in group.trajectories] == [False, True, True] * 3 + [False]
    told = [[(c.messages, c.tools, c.reply) for c in t.calls] for t in group.trajectories]
    for start in (0, 3, 6):
        assert len(told[start]) == 2
        assert told[start] == told[start + 1] == told[start + 2]


@pytest.mark.parametrize("library", LIBRARIES)
def test_only_openinference_keeps_the_spelling_of_arguments(library, provider, collector, store):
    spelled = '{"days":2,  "lat": 47.50}'
    provider.script.append(Answer(tool_calls=[("get_weather", spelled)]))
    with instrumented(library, with_chat, collector.url):
        with_chat(provider.origin)
    stored = store.trajectories()[0].calls[0].reply["tool_calls"][0]["function"]["arguments"]
    assert stored == (spelled if library == "openinference" else json.dumps(json.loads(spelled)))


@pytest.mark.parametrize(
    ("library", "variable", "value"),
    [
        ("genai", CONTENT_VARIABLE, "no_content"),
        ("openinference", "OPENINFERENCE_HIDE_INPUTS", "true"),
        ("openinference", "OPENINFERENCE_HIDE_OUTPUTS", "true"),
    ],
)
def test_spans_without_content(library, variable, value, provider, collector, store, monkeypatch):
    monkeypatch.setenv(variable, value)
    with instrumented(library, with_chat, collector.url):
        with_chat(provider.origin)
    assert statuses(store) == [("incomplete", gaps.NO_CONTENT)] * 2


@pytest.mark.parametrize(
    ("library", "history", "limits"),
    [
        ("openinference", [QUESTION] * 80, {"max_attribute_length": 800}),
        ("openinference", [{"role": "user", "content": "x" * 900}], {"max_attribute_length": 800}),
        ("genai", [{"role": "user", "content": "x" * 900}], {"max_attribute_length": 800}),
        ("genai", [], {"max_span_attributes": 4}),
    ],
)
def test_spans_cut_by_the_sdks_limits(library, history, limits, provider, collector, store):
    with instrumented(library, with_chat, collector.url, **limits):
        with_chat(provider.origin, history=history)
    assert statuses(store) == [("incomplete", gaps.CUT)] * 2


def test_a_long_history_is_whole_if_the_request_survives_the_limit(provider, collector, store):
    with instrumented("openinference", with_chat, collector.url):
        with_chat(provider.origin, history=[QUESTION] * 80)
    assert collector.spans()[1].dropped_attributes_count > 0
    calls = store.trajectories()[0].calls
    assert [(call.status, len(call.messages)) for call in calls] == [("ok", 82), ("ok", 84)]


def test_flattened_messages_serve_when_the_request_is_cut(provider, collector, store, tmp_path):
    art.configure(store=tmp_path / "captured")
    history = [{"role": "user", "content": "x" * 300}] * 3
    with art.trajectory():
        with_chat(provider.origin, history=history)
    with instrumented("openinference", with_chat, collector.url, max_attribute_length=800):
        with_chat(provider.origin, history=history)
    assert content_of(store)[1] == content_of(art.Store(tmp_path / "captured"))[1]


@pytest.mark.parametrize("library", LIBRARIES)
def test_history_that_the_provider_holds(library, provider, collector, store):
    with instrumented(library, with_responses, collector.url):
        with_responses(provider.origin, by_reference=True)
    assert statuses(store) == [("ok", None), ("incomplete", gaps.CUT)]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_failed_call_and_a_dropped_stream(library, provider, client, collector, store):
    provider.script.append(Answer(status=429, raw=b'{"error": {"message": "slow down"}}'))
    with instrumented(library, with_chat, collector.url):
        with pytest.raises(openai.RateLimitError):
            with_chat(provider.origin)
        with client.chat.completions.create(model="m", messages=[QUESTION], stream=True) as stream:
            next(stream), next(stream)
    [(failed, error), (dropped, _)] = statuses(store)
    assert (failed, dropped) == ("error", "incomplete")
    assert "slow down" in error
