import gzip
import json

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.art_trace.proxy.support import API_KEY, HELLO, proxy_command, proxy_in_process
from tests.provider import SUNNY, Answer, Provider

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def exports_of_a_conversation(provider, store, **environment):
    """Two turns under a caller's span, then a call in no trace."""
    headers = {"traceparent": f"00-{TRACE}-{CALLER}-01", "Authorization": f"Bearer {API_KEY}"}
    with Provider() as collector:
        collector.script += [Answer(raw=b"")] * 10
        environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.origin
        with proxy_command(store, "--upstream", provider.url, **environment) as proxy:
            first = proxy.chat(HELLO, headers)
            proxy.chat([*HELLO, first.message, {"role": "user", "content": API_KEY}], headers)
            proxy.chat()
    assert {seen.path for seen in collector.requests} == {"/v1/traces"}
    return [seen.body for seen in collector.requests]


def test_spans_reach_a_receiver_with_the_right_parents_and_no_content(provider, store):
    bodies = exports_of_a_conversation(provider, store.path)
    spans = [
        span
        for body in bodies
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]
    calls = [span for span in spans if span.name == "chat m"]
    joined, alone = sorted((s for s in spans if s not in calls), key=lambda s: not s.parent_span_id)
    assert (joined.trace_id.hex(), joined.parent_span_id.hex()) == (TRACE, CALLER)
    assert alone.trace_id.hex() != TRACE and not alone.parent_span_id
    assert [(call.trace_id, call.parent_span_id) for call in calls] == [
        (parent.trace_id, parent.span_id) for parent in (joined, joined, alone)
    ]
    assert SUNNY.encode() not in b"".join(bodies)


def test_one_proxys_spans_rebuild_its_conversations_in_another(provider, store, tmp_path):
    bodies = exports_of_a_conversation(provider, tmp_path / "first", **{CONTENT: "span_only"})
    assert API_KEY.encode() not in b"".join(bodies)
    headers = {"Content-Type": "application/x-protobuf", "Content-Encoding": "gzip"}
    with proxy_in_process(provider.url, store.path) as proxy:
        for body in bodies:
            got = proxy.send("/v1/traces", gzip.compress(body), headers)
            assert (got.status, got.headers["content-type"]) == (200, "application/x-protobuf")
        empty = proxy.send("/v1/traces", {}, {"Content-Type": "application/json"})
        assert (empty.status, json.loads(empty.body)) == (200, {})
    original = type(store)(tmp_path / "first").trajectories()
    assert [t.messages for t in store.trajectories()] == [t.messages for t in original]
    assert len(original) == 2
