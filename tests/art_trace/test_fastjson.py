"""msgspec changes how fast JSON is read and written, and never what it says."""

import json
import sys
from collections import OrderedDict

from hypothesis import example, given
from hypothesis import strategies as st

from art_trace import fastjson
from art_trace.records import Call, Trajectory, row_of
from art_trace.store import Store, jsontext
from art_trace.wire.shapes import parse_object
from tests.art_trace.store.support import save, user

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@given(values)
@example([2**64, -(2**63) - 1, 10**400, -0.0, 1e16, 5e-324, 1.0, True])
@example([float("nan"), None])
def test_both_directions_are_exact(value):
    assert repr(json.loads(jsontext.dumps(value))) == repr(value)
    assert repr(jsontext.loads(json.dumps(value))) == repr(value)
    assert repr(parse_object(json.dumps({"v": value}).encode())) == repr({"v": value})


def test_values_that_only_compare_equal_are_stored_apart(tmp_path):
    contents = [1, True, 1.0, None, float("nan"), {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    messages = [user(content) for content in contents]
    store = Store(tmp_path)
    save(store, "t", Call(messages=[*messages, *map(OrderedDict, messages)]))
    assert repr(store.trajectories()[0].calls[0].messages) == repr(messages * 2)


def test_recording_does_not_depend_on_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "msgspec.json", None)
    monkeypatch.setattr(fastjson, "_codec", fastjson._codec.__wrapped__)
    assert parse_object(jsontext.dumps({"a": ["é"]})) == {"a": ["é"]}


def test_a_row_has_every_field_but_the_calls():
    fields = {name: object() for name in Trajectory.__slots__}
    assert row_of(Trajectory(**fields)) == Trajectory(**fields | {"calls": []})
