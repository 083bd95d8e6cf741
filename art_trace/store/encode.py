"""Records to journal lines. Within one segment, nothing that a call repeats is written twice."""

from __future__ import annotations

import hashlib
import math
from array import array
from collections import OrderedDict, deque
from typing import Any

from art_trace.records import Call, Reward, Step, Trajectory, Verdict
from art_trace.store import lines
from art_trace.store.jsontext import dumps

Record = Call | Trajectory | Reward | Verdict | Step

KINDS = {
    Call: "call",
    Trajectory: "trajectory",
    Reward: "reward",
    Verdict: "verdict",
    Step: "step",
}
_SHORT_TEXT_BYTES = 24
_PLAIN_BYTES_REMEMBERED = 4 << 20
_BRANCHES_REMEMBERED = 4
_SEQUENCE_BYTES_REMEMBERED = 32 << 20


class Encoder:
    """The state of one segment. If what it returned was not written, it must be thrown away."""

    def __init__(self) -> None:
        self._lines = [dumps([lines.HEADER, lines.VERSION])]
        self._texts: dict[bytes, int] = {}
        self._plain_messages: dict[tuple[str, ...], int] = {}
        self._plain_bytes = 0
        self._sequence_count = 0
        self._recent: OrderedDict[tuple[str, str], deque[tuple[int, bytes]]] = OrderedDict()
        self._recent_bytes = 0

    def add(self, record: Record, written_at: int) -> None:
        kind = kind_of(record)
        parts = [dumps([kind, written_at, *(getattr(record, f) for f in lines.FIELDS[kind])])[:-1]]
        parts += [self._text_field(getattr(record, field)) for field in lines.TEXT_FIELDS[kind]]
        if isinstance(record, Call):
            parts.append(dumps(self._call_content(record))[1:-1])
        self._lines.append(b",".join(parts) + b"]")

    def take(self) -> bytes:
        data = b"\n".join([*self._lines, b""])
        self._lines.clear()
        return data

    def _text_field(self, value: Any) -> bytes:
        if value is None:
            return b"[null]"
        text = dumps(value)
        return b"[%b]" % text if len(text) <= _SHORT_TEXT_BYTES else b"%d" % self._number(text)

    def _number(self, text: bytes) -> int:
        digest = hashlib.sha256(text).digest()
        number = self._texts.get(digest)
        if number is None:
            number = self._texts[digest] = len(self._texts)
            self._lines.append(b'["text",%d,%b]' % (number, text))
        return number

    def _message_number(self, message: Any) -> int:
        """Every call repeats the history, so spare its plain messages the JSON and the digest."""
        # Only strings: nothing can change them later, and equal ones are spelled the same.
        key = (*message, *message.values()) if type(message) is dict else ()
        if set(map(type, key)) != {str}:
            return self._number(dumps(message))
        number = self._plain_messages.get(key)
        if number is None:
            text = dumps(message)
            number = self._plain_messages[key] = self._number(text)
            self._plain_bytes += len(text)
            if self._plain_bytes > _PLAIN_BYTES_REMEMBERED:
                self._plain_messages, self._plain_bytes = {}, 0
        return number

    def _call_content(self, call: Call) -> list[Any]:
        owner = str(call.trajectory_id)
        listed = call.messages if isinstance(call.messages, list | tuple) else [call.messages]
        numbers = array("i", [self._message_number(message) for message in listed])
        history = self._sequence((owner, "messages"), numbers.tobytes())

        prompt, sampled = _token_bytes(call.prompt_token_ids), _token_bytes(call.token_ids)
        if prompt is None and sampled is None and call.logprobs is None:
            return [history]
        # The next prompt usually starts with this one plus what was sampled.
        tokens = self._sequence((owner, "tokens"), (prompt or b"") + (sampled or b""))
        counts = [None if ids is None else len(ids) // lines.INT_BYTES for ids in (prompt, sampled)]
        return [history, tokens, *counts, _packed_logprobs(call.logprobs)]

    def _sequence(self, key: tuple[str, str], ints: bytes) -> int:
        """Write integers as an extension of the trajectory's earlier ones, and number them."""
        recent = self._recent.get(key, ())
        shared, base = max(
            ((_shared_bytes(ints, earlier), number) for number, earlier in recent), default=(0, 0)
        )
        number = self._sequence_count
        self._sequence_count += 1
        kept, added = shared // lines.INT_BYTES, lines.pack_ints(ints[shared:]).encode()
        self._lines.append(b'["ints",%d,%d,%d,"%b"]' % (number, base, kept, added))
        self._remember(key, number, ints)
        return number

    def _remember(self, key: tuple[str, str], number: int, ints: bytes) -> None:
        recent = self._recent.setdefault(key, deque())
        self._recent.move_to_end(key)
        # One that this extends is of no further use, and would crowd out a sub-agent's branch.
        for entry in [entry for entry in recent if ints.startswith(entry[1])]:
            recent.remove(entry)
            self._recent_bytes -= len(entry[1])
        recent.append((number, ints))
        self._recent_bytes += len(ints)
        if len(recent) > _BRANCHES_REMEMBERED:
            self._recent_bytes -= len(recent.popleft()[1])
        while self._recent_bytes > _SEQUENCE_BYTES_REMEMBERED and len(self._recent) > 2:
            _, oldest = self._recent.popitem(last=False)
            self._recent_bytes -= sum(len(ints) for _, ints in oldest)


def kind_of(record: Record) -> str:
    for record_type, kind in KINDS.items():
        if isinstance(record, record_type):
            return kind
    raise TypeError(f"{type(record).__name__} is not a record")


def _shared_bytes(a: bytes, b: bytes) -> int:
    """The length of the common prefix, in bytes of whole integers."""
    if a.startswith(b):
        return len(b)
    view = memoryview(b)
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a.startswith(view[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low - low % lines.INT_BYTES


def _token_bytes(ids: list[int] | None) -> bytes | None:
    try:
        return None if ids is None else array("i", ids).tobytes()
    except (TypeError, OverflowError):
        return None  # A server sent something other than token ids; the text is still worth having.


def _packed_logprobs(logprobs: list[float] | None) -> str | None:
    try:
        if logprobs is None:
            return None
        return lines.pack_floats([math.nan if p is None else p for p in logprobs])
    except (TypeError, OverflowError):
        return None
