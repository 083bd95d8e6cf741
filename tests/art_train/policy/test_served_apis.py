"""Responses and Messages from the policy, through the official SDKs with strict validation on."""

import json
from contextlib import contextmanager

import anthropic
import openai
import pytest

import art_trace as art
from art_train.engines.contract import EngineFault
from art_train.rollout.gateway import Ledger
from tests.art_train.policy.models import QUESTION, WEATHER, Reciter
from tests.art_train.policy.test_served import Forecast, served  # noqa: F401

FUNCTION = WEATHER["function"]
TOOLS = {
    "responses": [{"type": "function", **FUNCTION, "strict": False}],
    "messages": [{"name": "weather", "input_schema": FUNCTION["parameters"]}],
}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
THOUGHTFUL = f"<think>\nHm.\n</think>\n\nLet me look.\n{CALL % 'Zürich'}\n{CALL % 'Bern'}"
BAD_REQUEST = (openai.BadRequestError, anthropic.BadRequestError)


class Client:
    def __init__(self, sdk, api, ledger):
        self.sdk, self.api, self.ledger = sdk, api, ledger
        self.resource = getattr(sdk, api)

    def request(self, options):
        if self.api == "responses":
            limit = {"max_output_tokens": options.pop("limit")} if "limit" in options else {}
            return {"model": "m", "input": QUESTION, **limit, **options}
        return {
            "model": "m",
            "messages": QUESTION,
            "max_tokens": options.pop("limit", 300),
        } | options

    def ask(self, stream, **options):
        request = self.request(options)
        if not stream:
            return self.resource.create(**request)
        with self.resource.stream(**request) as events:
            self.events = list(events)
            is_openai = self.api == "responses"
            return events.get_final_response() if is_openai else events.get_final_message()


@pytest.fixture
def connect(served):  # noqa: F811
    @contextmanager
    def rollout(api, seed=0):
        options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
        if api == "responses":
            sdk = openai.OpenAI(base_url=f"{served.url}/t/abc/v1", **options)
        else:
            sdk = anthropic.Anthropic(base_url=f"{served.url}/t/abc", **options)
        ledger = Ledger(temperature=1.0, seed=seed)
        with served.gateway.admitting("abc", ledger), sdk:
            yield Client(sdk, api, ledger)

    return rollout


@pytest.fixture
def recite(served, monkeypatch):  # noqa: F811
    def say(text):
        reciter = Reciter("qwen3", text)
        monkeypatch.setattr(served.gateway, "policy", reciter.policy)
        return reciter

    return say


both_apis = pytest.mark.parametrize("api", ["responses", "messages"])
both_modes = pytest.mark.parametrize("stream", [False, True])


@both_apis
def test_whatever_is_sampled_is_accepted_and_stored_exactly(connect, store, api):
    must = {"tool_choice": "required" if api == "responses" else {"type": "any"}}
    cases = [{"limit": 1}, {"limit": 30}, {"tools": TOOLS[api], "limit": 20}]
    cases += [{"tools": TOOLS[api], **must, "limit": limit} for limit in (3, 14, 19, 24, 120)]
    sampled = []
    for seed, options in enumerate(cases):
        with art.trajectory(name="both"):
            for stream in (False, True):
                with connect(api, seed) as client:
                    client.ask(stream, **options)
                    sampled += client.ledger.calls
        assert sampled[-1].token_ids == sampled[-2].token_ids
    assert {"length", "tool_calls"} <= {call.finish_reason for call in sampled}
    stored = [call for trajectory in store.trajectories() for call in trajectory.calls]
    for found, expected in zip(stored, sampled, strict=True):
        assert (found.status, found.sampling) == ("ok", expected.sampling)
        for name in ("response_id", "reply", "finish_reason", "token_ids", "prompt_token_ids"):
            assert getattr(found, name) == getattr(expected, name)
        assert (found.logprobs, found.policy_version) == (expected.logprobs, 0)


@both_modes
def test_reasoning_text_and_parallel_calls_as_responses(connect, recite, stream):
    recite(THOUGHTFUL)
    with connect("responses") as client:
        reply = client.ask(stream, tools=TOOLS["responses"])
    thought, _, *calls = reply.output
    assert (thought.content[0].text, reply.output_text) == ("Hm.", "Let me look.")
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Zürich", "Bern"]
    assert reply.status == "completed" and len({call.call_id for call in calls}) == 2
    if stream:
        assert [event.sequence_number for event in client.events] == list(range(len(client.events)))
        deltas = [e.delta for e in client.events if e.type == "response.output_text.delta"]
        assert len(deltas) > 1 and "".join(deltas) == "Let me look."


@both_modes
def test_reasoning_text_and_parallel_calls_as_messages(connect, recite, stream):
    recite(THOUGHTFUL)
    with connect("messages") as client:
        reply = client.ask(stream, tools=TOOLS["messages"])
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Hm.", "Let me look.", "tool_use")
    assert [call.input for call in calls] == [{"city": "Zürich"}, {"city": "Bern"}]


@both_apis
@both_modes
def test_an_empty_reply(connect, recite, api, stream):
    recite("")
    with connect(api) as client:
        reply = client.ask(stream)
    assert (reply.output_text if api == "responses" else reply.content[0].text) == ""


@both_modes
def test_previous_response_id_gives_the_prompt_that_the_whole_history_does(connect, stream):
    options = {"tools": TOOLS["responses"], "instructions": "Be brief.", "limit": 60}
    forced = {"tool_choice": {"type": "function", "name": "weather"}, "parallel_tool_calls": False}
    with connect("responses") as client:
        first = client.ask(stream, **options, **forced)
        [call] = first.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
        client.ask(stream, **options, input=[result], previous_response_id=first.id)
        client.ask(False, **options, input=[*QUESTION, call.to_dict(), result])
    opening, by_id, in_full = client.ledger.calls
    assert by_id.prompt_token_ids == in_full.prompt_token_ids != opening.prompt_token_ids


def test_tool_choice_in_each_apis_words(connect):
    clock = {"responses": {"type": "function", "name": "clock"}}
    clock["messages"] = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}
    only = {"type": "allowed_tools", "mode": "required", "tools": [clock["responses"]]}
    once = {"type": "tool", "name": "clock", "disable_parallel_tool_use": True}
    cases = [
        ("responses", {"tool_choice": only, "parallel_tool_calls": False}, ["clock"]),
        ("responses", {"tool_choice": "none", "limit": 5}, []),
        ("messages", {"tool_choice": {"type": "none"}, "limit": 5}, []),
        *[("messages", {"tool_choice": once}, ["clock"])] * 4,
    ]
    for seed, (api, options, names) in enumerate(cases):
        with connect(api, seed) as client:
            client.ask(False, tools=[*TOOLS[api], clock[api]], **options)
        [call] = client.ledger.calls
        assert [c["function"]["name"] for c in call.reply.get("tool_calls", [])] == names
        assert (call.sampling["grammar"] is None) == (not names)


def test_the_structured_output_helpers(connect):
    with connect("responses") as client:
        parsed = client.resource.parse(**client.request({"text_format": Forecast})).output_parsed
        assert isinstance(parsed, Forecast)
        assert isinstance(client.ask(True, text_format=Forecast).output_parsed, Forecast)
    with connect("messages") as client:
        parsed = client.resource.parse(**client.request({"output_format": Forecast})).parsed_output
        assert isinstance(parsed, Forecast)
        assert isinstance(client.ask(True, output_format=Forecast).parsed_output, Forecast)


@both_modes
def test_limits_and_stops_are_reported(connect, stream):
    with connect("responses") as client:
        cut = client.ask(stream, limit=5)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with connect("messages") as client:
        whole = client.ask(stream, limit=60)
    assert (whole.stop_reason, whole.usage.output_tokens) == ("max_tokens", 60)
    text = whole.content[0].text
    stop = next(text[i : i + 3] for i in range(9, len(text)) if text[i : i + 3].isascii())
    with connect("messages") as client:
        stopped = client.ask(stream, limit=60, stop_sequences=["never said", stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert stopped.content[0].text == text[: text.index(stop)]


def saying(content, role="user"):
    return [{"role": role, "content": content}]


PICTURE = {"type": "base64", "media_type": "image/png", "data": "AA=="}


@pytest.mark.parametrize(
    ("api", "options", "words"),
    [
        ("responses", {"input": saying([{"type": "input_image", "image_url": "data:,"}])}, "image"),
        ("responses", {"input": saying([{"type": "input_file", "file_id": "f"}])}, "input_file"),
        ("responses", {"input": [{"type": "item_reference", "id": "i"}]}, "item_reference"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"previous_response_id": "resp_gone"}, "previous_response_id"),
        ("responses", {"conversation": "c"}, "conversation"),
        ("responses", {"background": True}, "background"),
        ("responses", {"input": []}, "'input'"),
        ("responses", {"input": 5}, "'input'"),
        ("responses", {"limit": 0}, "max_output_tokens"),
        ("responses", {"text": {"format": {"type": "xml"}}}, "text.format"),
        ("responses", {"input": "#" * 1100}, "maximum context length"),
        ("messages", {"messages": saying([{"type": "image", "source": PICTURE}])}, "image"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "w"}]}, "web_search_2025"),
        ("messages", {"messages": [*QUESTION, *saying("It", "assistant")]}, "prefill"),
        ("messages", {"stop_sequences": [1]}, "stop_sequences"),
        ("messages", {"tools": TOOLS["messages"], "tool_choice": {"type": "all"}}, "tool_choice"),
        ("messages", {"messages": saying("#" * 1100)}, "prompt is too long"),
    ],
)
def test_refusals_name_their_cause_in_the_apis_format(connect, api, options, words):
    with connect(api) as client:
        for stream in (False, True):
            with pytest.raises(BAD_REQUEST) as raised:
                client.resource.create(**client.request(dict(options)), stream=stream)
            body = raised.value.response.json()
            assert body.get("type") == ("error" if api == "messages" else None)
            assert body["error"]["type"] == "invalid_request_error"
            assert words in body["error"]["message"]


@both_apis
def test_an_engine_fault_midway_reaches_the_client_as_an_error(connect, recite, store, api):
    reciter = recite("It is sunny.")
    healthy = reciter.generate

    async def failing(request):
        yield await anext(healthy(request))
        raise EngineFault("out of memory")

    reciter.generate = failing
    errors = (openai.APIError, anthropic.APIError)
    with art.trajectory(), connect(api) as client, pytest.raises(errors, match="out of memory"):
        client.ask(True)
    assert [call.status for call in store.trajectories()[0].calls] == ["error"]
