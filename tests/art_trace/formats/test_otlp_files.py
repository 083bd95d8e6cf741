import base64
import json

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from art_trace.formats import traces
from art_trace.otel import gaps
from art_trace.otel.receiver import Receiver
from art_trace.store import Store
from tests.art_trace.formats.support import nonzero, write
from tests.art_trace.otel.support import JSON, chat, export, root, span

OTHER = "1" * 32
SPANS = [
    chat(3, "q", "a", "more", "done"),
    chat(2, "q", "b", trace=OTHER),
    root(fields={"art.reward": 1}),
    chat(2, "q", "a"),
]


def as_protobuf(one):
    names = ("traceId", "spanId", "parentSpanId")
    ids = {name: base64.b64encode(bytes.fromhex(one[name])).decode() for name in names}
    return json_format.Parse(export(one | ids), ExportTraceServiceRequest()).SerializeToString()


@pytest.mark.parametrize(
    "files",
    [
        [json.dumps(json.loads(export(*SPANS)), indent=2).encode("utf-16")],
        [b"\n".join(map(export, SPANS))],
        [b"".join(map(as_protobuf, SPANS))],
        [b"".join(len(body).to_bytes(4) + body for body in map(as_protobuf, SPANS))],
        [export(*SPANS[:2]), *map(as_protobuf, SPANS[1:])],
    ],
    ids=["one document", "lines", "protobuf", "protobuf with lengths", "several files"],
)
def test_files_give_what_the_receiver_does(files, store, report, tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "_BATCH_BYTES", 1)
    names = [write(f"spans{n}", content) for n, content in enumerate(files)]
    done = report("import", *names)
    assert {file["format"] for file in done["files"]} == {"otlp"}
    assert nonzero(done["stored"]) == {"trajectories": 2, "calls": 3, "rewards": 1}
    Receiver(tmp_path / "received").receive(export(*SPANS), JSON)
    assert store.groups()[0].trajectories == Store(tmp_path / "received").trajectories()


def test_a_trace_is_completed_by_a_later_import(store, report):
    report("import", write("a", export(SPANS[0])))
    done = report("import", "a", write("b", export(*SPANS[2:])))
    assert nonzero(done["stored"]) == {"calls": 1, "rewards": 1}
    assert nonzero(done["already_stored"]) == {"trajectories": 1, "calls": 1}
    assert nonzero(report("import", "a", "b")["stored"]) == {}
    assert [(t.name, len(t.calls)) for t in store.trajectories()] == [("agent", 2)]


def test_what_is_skipped_or_will_not_train_is_reported(report):
    bare = span(2, fields={"gen_ai.operation.name": "chat"})
    done = report("import", write("a", export(bare, span(3), span(4), root(trace=OTHER))))
    assert done["skipped"] == [
        {"reason": "the span is no model call", "count": 2, "first": "a, line 1"},
        {"reason": "the trace has no new model call", "count": 1, "first": f"trace {OTHER}"},
    ]
    reason = f"{gaps.NO_CONTENT}: {gaps.FIXES[gaps.NO_CONTENT]}"
    assert done["untrainable"] == [{"reason": reason, "count": 1}]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (as_protobuf(SPANS[0])[:-5], "bad, byte 0: not an OTLP export: it is cut off"),
        (export(SPANS[0]) + b'\n{"resourceLogs": []}', "bad, line 2: not an OTLP export"),
        (export(root(trace="abcd")), "bad, line 1: the span 'agent' has no valid traceId"),
    ],
    ids=["cut", "logs", "id"],
)
def test_a_bad_file(content, expected, store, refusal):
    assert expected in refusal("import", write("bad", content))
    assert not store.path.exists()
