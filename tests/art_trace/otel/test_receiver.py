import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import art_trace as art
from art_trace.otel import gaps
from art_trace.otel import receiver as receiving
from art_trace.otel.receiver import Receiver
from art_trace.store import StoreError
from tests.art_trace.capture.agents import bytes_on_disk
from tests.art_trace.otel.support import JSON, PROTOBUF, TRACE, chat, export, root, span
from tests.art_trace.store.support import assistant, exchange, fold, save, shell, user

FIRST, SECOND = chat(2, "q", "a"), chat(3, "q", "a", "more", "done")
DEEP = '[{"a": ' + "[" * 600 + "]" * 600 + "}]"
FAILED_ROOT = root(status={"code": 2, "message": "out of stock"}, fields={"art.reward": 0.25})


def send(receiver, *spans):
    return json.loads(receiver.receive(export(*spans), f"{JSON}; charset=utf-8"))


def only_call(store):
    [trajectory] = store.trajectories()
    [call] = trajectory.calls
    return call


def test_a_trace_becomes_a_trajectory(receiver, store):
    assert send(receiver, FIRST, span(4, name="database"), SECOND, root()) == {}
    [t] = store.trajectories()
    assert (t.id, t.name, t.status, t.output) == (TRACE, "agent", "ok", "done")
    assert (t.started_at, t.ended_at, t.metadata["otel"]["service"]) == (1, 60, "shop")
    assert t.messages == [user("q"), assistant("a"), user("more"), assistant("done")]
    assert [(call.status, call.model) for call in t.calls] == [("ok", "m")] * 2


@pytest.mark.parametrize(
    "order",
    [
        pytest.param(order, marks=[] if order == (2, 1, 0) else pytest.mark.slow, id=str(order))
        for order in itertools.permutations(range(3))
    ],
)
def test_order_repeats_and_restarts_change_nothing(order, receiver, store, tmp_path):
    spans = [FIRST, SECOND, FAILED_ROOT]
    send(receiver, *spans)
    [expected] = store.trajectories()
    assert (expected.status, expected.error, expected.reward) == ("error", "out of stock", 0.25)

    other = art.Store(tmp_path / "other")
    for batch in (*([spans[n]] for n in order), spans * 2):
        restarted = Receiver(other.path)
        send(restarted, *batch)
        restarted.close()
    assert other.trajectories() == [expected]
    assert len(other.sql("FROM rewards")) == 1
    assert not list(other.path.glob("spans/*"))


def test_a_trace_whose_top_never_comes_is_usable(receiver, store):
    send(receiver, FIRST)
    assert [(t.name, t.status, t.output) for t in store.trajectories()] == [("shop", "ok", "a")]


def test_the_first_root_to_start_is_the_top(receiver, store):
    send(receiver, FIRST, span(9, start=1.5, flags=0x300, name="POST /answer"))
    assert store.trajectories()[0].name == "POST /answer"
    send(receiver, root(name="checkout"))
    send(receiver, span(8, start=1.2, flags=0x300, name="gateway"))
    assert store.trajectories()[0].name == "checkout"


def test_traces_with_no_model_call_store_nothing_and_are_forgotten(receiver, store, monkeypatch):
    monkeypatch.setattr(receiving, "EARLY_ROOTS", 2)
    traces = [f"{n:032x}" for n in (1, 2, 3)]
    send(receiver, *(root(trace=trace) for trace in traces))
    assert store.trajectories() == []
    send(receiver, *(chat(2, "q", "a", trace=trace) for trace in traces))
    assert {t.id: t.name for t in store.trajectories()} == dict(
        zip(traces, ["shop", "agent", "agent"], strict=True)
    )


@pytest.mark.slow
def test_many_senders_at_once(receiver, store):
    traces = [f"{n:032x}" for n in range(1, 9)]
    spans = [s | {"traceId": trace} for s in (SECOND, root(), FIRST) for trace in traces]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda one: send(receiver, one), spans))
    [group] = store.groups()
    assert [(t.name, len(t.calls)) for t in group.trajectories] == [("agent", 2)] * 8


def test_spans_wait_on_disk_while_a_shell_holds_the_database(receiver, store, monkeypatch):
    monkeypatch.setattr(receiving, "RETRY_SECONDS", 0.05)
    save(store, "earlier")
    fold(store)
    with shell(store):
        assert send(receiver, FIRST, root()) == {}
        assert len(list(store.path.glob("spans/*"))) == 1
    while list(store.path.glob("spans/*")):
        time.sleep(0.02)
    assert [len(t.calls) for t in store.trajectories("name = 'agent'")] == [1]


def test_a_broken_store_is_not_the_senders_fault(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="Cannot use the store"):
        send(Receiver(tmp_path / "file"), FIRST)


def test_what_capture_recorded_is_left_alone(receiver, store):
    by_trace = save(store, TRACE, exchange("q"), started_at=1.0)
    captured = save(store, "t", exchange("q", response_id="r", started_at=2.1, ended_at=2.4))
    same_call = chat(2, "q", "a", trace="1" * 32, fields={"gen_ai.response.id": "r"})
    send(receiver, FIRST, FAILED_ROOT, same_call, root(trace="1" * 32))
    assert store.trajectories() == [by_trace, captured]

    send(receiver, chat(5, "q", "a", trace="2" * 32, fields={"gen_ai.response.id": "r"}))
    assert len(store.trajectories()) == 3


def test_one_call_seen_by_two_libraries_is_stored_once(receiver, store):
    fields = {"gen_ai.response.id": "r"}
    send(receiver, chat(3, "q", "inner", start=2.1, end=2.2, parent=2, fields=fields))
    send(receiver, chat(2, "q", "outer", fields=fields))
    assert only_call(store).reply == assistant("inner")


# As SDKs that drop the oldest attributes leave a long OpenInference span.
LOST_START = {
    "llm.input_messages.23.message.role": "user",
    "llm.input_messages.23.message.content": "q",
    "llm.output_messages.0.message.content": "a",
}
RESULT = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": "x"}]}


@pytest.mark.parametrize(
    ("faulty", "gap"),
    [
        (span(2, fields={"gen_ai.operation.name": "chat"}), gaps.NO_CONTENT),
        (span(2, fields=LOST_START), gaps.CUT),
        (chat(2, "q", "a", droppedAttributesCount=1), gaps.CUT),
        (chat(2, "q", "a", fields={"gen_ai.input.messages": '[{"role": "us'}), gaps.CUT),
        (chat(2, "q", "a", fields={"gen_ai.input.messages": '[{"role": "user"}]'}), gaps.CUT),
        (chat(2, "q", "a", fields={"gen_ai.input.messages": json.dumps([RESULT])}), gaps.CUT),
    ],
)
def test_a_gap_is_reported_and_keeps_the_call_from_training(faulty, gap, receiver, store, warned):
    response = send(receiver, faulty)
    call = only_call(store)
    assert (call.status, call.error) == ("incomplete", gap)
    assert call.params["art_history_missing"]
    assert store.trajectories()[0].group_id == ""
    assert response == {"partialSuccess": {"errorMessage": f"{gaps.describe(gap, 1)}."}}
    assert gaps.FIXES[gap] in warned()[0]


def test_messages_in_an_event_and_an_operation_of_another_name(receiver, store):
    fields = {"gen_ai.operation.name": "ask", "gen_ai.response.id": "r"}
    details = chat(2, "q", "a", fields=fields)["attributes"]
    event = {"name": "gen_ai.client.inference.operation.details", "attributes": details}
    agent = chat(3, "q", "a", fields=fields | {"gen_ai.operation.name": "invoke_agent"})
    send(receiver, span(2, events=[event]), agent)
    assert (only_call(store).status, only_call(store).reply) == ("ok", assistant("a"))


@pytest.mark.parametrize(("is_streamed", "status"), [(False, "ok"), (True, "incomplete")])
def test_a_reply_with_no_finish_reason(is_streamed, status, receiver, store):
    reply = json.dumps([{"role": "assistant", "parts": [{"type": "text", "content": "a"}]}])
    fields = {"gen_ai.output.messages": reply, "gen_ai.request.stream": is_streamed}
    send(receiver, chat(2, "q", "a", fields=fields))
    assert only_call(store).status == status


def test_credentials_are_not_stored_and_half_a_character_is_no_error(receiver, store):
    given = {"input.value": '{"api_key": "hunter2-hunter2"}', "input.mime_type": JSON}
    send(receiver, chat(2, "my key is sk-abc123def456ghi789jkl0", "a"), root(fields=given))
    send(receiver, span(4, name="cut \ud83d"))
    assert b"sk-abc123" not in bytes_on_disk(store)
    [t] = store.trajectories()
    assert (t.input, t.messages[0]) == ({"api_key": "[secret]"}, user("my key is [secret]"))


def test_a_span_without_ids_is_rejected_and_the_rest_kept(receiver, store):
    response = send(receiver, FIRST, chat(3, "q", "b", trace="0" * 32))
    assert response["partialSuccess"]["rejectedSpans"] == "1"
    assert only_call(store).reply == assistant("a")


@pytest.mark.parametrize(
    ("body", "content_type", "cause"),
    [
        (b"{", JSON, "Expecting"),
        (b"\xff\xff\xff", JSON, "decode"),
        (b"[]", JSON, "not a JSON object"),
        (b"[" * 100_000, JSON, "recursion"),
        (export(chat(2, "q", "a", fields={"gen_ai.tool.definitions": DEEP})), JSON, "too deeply"),
        (b'{"resourceLogs": []}', JSON, "only traces"),
        (b'{"resourceSpans": 3}', JSON, "resourceSpans"),
        (b'{"resourceSpans": [3]}', JSON, "not an OTLP export"),
        (b"\x0a\x05ab", PROTOBUF, "cut off"),
        (b"{}", "text/plain", "not 'text/plain'"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_bad_body(body, content_type, cause, receiver, store):
    with pytest.raises(art.ArtError, match=cause) as raised:
        receiver.receive(body, content_type)
    assert not isinstance(raised.value, StoreError)
    assert not store.path.exists()


def test_an_empty_request_is_fine(receiver):
    assert (receiver.receive(b"", PROTOBUF), receiver.receive(b"{}", JSON)) == (b"", b"{}")
