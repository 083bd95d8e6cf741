"""OTLP files: export requests as JSON or protobuf, such as a collector's file exporter writes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from art_trace.formats.jsonstream import MAX_VALUE_CHARACTERS, Values
from art_trace.formats.report import BadFile, Report
from art_trace.formats.scratch import Scratch
from art_trace.otel import otlp
from art_trace.otel.merge import Merged, merge
from art_trace.otel.sightings import Sighting, sighting_of
from art_trace.store import access

Spans = Iterator[tuple[str, otlp.Span]]

_RESOURCE_SPANS_TAG = b"\x0a"
_LENGTH_BYTES = 4
_BATCH_BYTES = 8 << 20
_FIX = "Give a file of OTLP traces, whole"


def in_json(values: Values) -> Spans:
    for where, value in values:
        try:
            spans = otlp.from_json(value)
        except otlp.BadOtlp as error:
            raise BadFile(where, f"not an OTLP export: {error}", _FIX) from None
        yield from ((where, span) for span in spans)


def in_protobuf(name: str, file: IO[bytes]) -> Spans:
    """Requests one after another, bare or each after its length in four bytes."""
    offset = 0
    while start := file.read(1):
        where = f"{name}, byte {offset}"
        if start == _RESOURCE_SPANS_TAG:
            # A request is just this field repeated, so each one of them is a request too.
            length, spelled = _varint(file)
            head, offset = start + spelled, offset + 1 + len(spelled) + length
        else:
            length = int.from_bytes(start + file.read(_LENGTH_BYTES - 1))
            head, offset = b"", offset + _LENGTH_BYTES + length
        body = file.read(length) if length <= MAX_VALUE_CHARACTERS else b""
        try:
            if len(body) < length:
                raise otlp.BadOtlp("it is cut off, or one request is over 256 MB")
            spans = otlp.from_protobuf(head + body)
        except otlp.BadOtlp as error:
            raise BadFile(where, f"not an OTLP export: {error}", _FIX) from None
        yield from ((where, span) for span in spans)


def _varint(file: IO[bytes]) -> tuple[int, bytes]:
    spelled = file.read(1)
    while 0 < len(spelled) < 10 and spelled[-1] & 0x80 and (more := file.read(1)):
        spelled += more
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(spelled)), spelled


def gather(spans: Spans, scratch: Scratch, report: Report) -> None:
    """A trace's spans may lie anywhere in any of the files, so they wait until all are read."""
    for where, span in spans:
        if not (span.trace_id and span.span_id):
            raise BadFile(where, f"the span {span.name!r} has no valid traceId or spanId", _FIX)
        if sighting := sighting_of(span):
            scratch.add_span(sighting.trace_id, sighting.trajectory.id, sighting.to_line())
        else:
            report.skip("the span is no model call", where)


def merged(store: Path, scratch: Scratch) -> Iterator[Merged]:
    for batch in _whole_traces(scratch):
        with access.reading(store) as db:
            outcome = merge(db, batch)
        yield outcome


def _whole_traces(scratch: Scratch) -> Iterator[list[Sighting]]:
    batch: list[Sighting] = []
    size = 0
    for _, spans in itertools.groupby(scratch.spans_by_trace(), key=lambda span: span[0]):
        for _, line in spans:
            batch.append(Sighting.from_line(line))
            size += len(line)
        if size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
