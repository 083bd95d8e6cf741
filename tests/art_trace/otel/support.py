"""A loopback collector, spans built by hand, and `art-trace proxy` as a process."""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from art_trace.otel.otlp import _attributes
from tests.art_trace.store.support import ENVIRONMENT

JSON = "application/json"
PROTOBUF = "application/x-protobuf"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.requests.append((self.path, self.headers, body))
        receiver = self.server.receiver
        reply = receiver.receive(body, self.headers["content-type"]) if receiver else b""
        self.send_response(200)
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


class Collector(ThreadingHTTPServer):
    """Keeps what exporters send, and passes it to `receiver` if that is set."""

    receiver = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    @property
    def bodies(self):
        return [body for _, _, body in self.requests]

    def spans(self):
        """In the order they began."""
        sent = ExportTraceServiceRequest.FromString(b"".join(self.bodies)).resource_spans
        found = [span for resource in sent for s in resource.scope_spans for span in s.spans]
        return sorted(found, key=lambda span: span.start_time_unix_nano)


def attributes(span):
    return _attributes(span.attributes)


def span(number, *, parent=1, start=None, end=None, trace=TRACE, name="s", fields=(), **extra):
    """A span as OTLP's JSON has it. Unless told otherwise, span n runs in second n."""
    start = number if start is None else start
    kinds = {str: "stringValue", int: "intValue", float: "doubleValue", bool: "boolValue"}
    return {
        "traceId": trace,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "startTimeUnixNano": str(int(start * 1e9)),
        "endTimeUnixNano": str(int((end or start + 0.5) * 1e9)),
        "attributes": [{"key": k, "value": {kinds[type(v)]: v}} for k, v in dict(fields).items()],
        **extra,
    }


def root(**options):
    return span(1, **{"parent": None, "end": 60, "name": "agent", **options})


def chat(number, *texts, fields=(), **options):
    """A GenAI span of a conversation that the user opens and whose last text is the reply."""
    turns = [
        {"role": ("user", "assistant")[n % 2], "parts": [{"type": "text", "content": text}]}
        for n, text in enumerate(texts)
    ]
    content = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.input.messages": json.dumps(turns[:-1]),
        "gen_ai.output.messages": json.dumps([turns[-1] | {"finish_reason": "stop"}]),
    }
    return span(number, fields=content | dict(fields), **options)


def export(*spans):
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "shop"}}]}
    document = {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": spans}]}]}
    return json.dumps(document).encode()


@contextmanager
def proxy(store, upstream, **environment):
    command = ["proxy", "--port", "0", "--upstream", upstream, "--store", store.path]
    with subprocess.Popen(
        [sys.executable, "-m", "art_trace", *command],
        env={**os.environ, "PYTHONPATH": ENVIRONMENT["PYTHONPATH"], **environment},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
        finally:
            process.terminate()
            process.communicate()
