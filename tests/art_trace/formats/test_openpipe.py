"""Files in the layout of OpenPipe ART's writer, made with pyarrow as it makes them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.art_trace.formats.support import FORECAST, WEATHER, nonzero
from tests.art_trace.store.support import assistant, user
from tests.provider import ENCODERS, Answer


def save(name, rows, version=None):
    metadata = version and {"art.trajectory_parquet.version": str(version)}
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), name, compression="zstd")
    return name


def row(group, trajectory, version=2):
    return {
        "format_version": version,
        "group_index": group,
        "trajectory_index": None if trajectory is None else 0,
        "trajectory_json": json.dumps(trajectory) if isinstance(trajectory, dict) else trajectory,
        "group_metadata": '{"scenario": "weather"}',
        "reward": None,
        "messages": None,
    }


def choice(message, **fields):
    return {"finish_reason": "stop", "index": 0, "logprobs": None, "message": message, **fields}


def exchange(api, second, request, key="k"):
    times = {f"{end}_time": f"2026-01-01T00:00:0{second}Z" for end in ("start", "end")}
    return {**times, "request": request, "response": ENCODERS[api](Answer(api), key)[0]}


def test_version_2_with_messages_and_choices(store, report):
    example = [user("1+1"), assistant("2"), user("2+2")]
    sampled = choice(assistant("4"), token_ids=[7], logprobs={"content": [{"logprob": -0.5}]})
    first = {
        "messages_and_choices": [*example, sampled],
        "additional_histories": [{"messages_and_choices": [user("Sure?"), choice(assistant("Y"))]}],
        "tools": [WEATHER],
        "reward": 1.0,
        "metrics": {"correct": True},
        "metadata": {"city": "東京"},
    }
    unscored = {"messages_and_choices": [user("2+2"), assistant("5")]}
    rows = [row(0, first), row(0, unscored), row(1, None), row(2, unscored), row(2, {})]
    done = report("import", save("0001.parquet", rows, 2))
    assert done["files"][0]["format"] == "openpipe-art"
    assert [(s["reason"], s["first"]) for s in done["skipped"]] == [
        ("the group is empty", "0001.parquet, row 3"),
        ("the trajectory has no reply from a model", "0001.parquet, row 5"),
    ]
    assert [[t.reward for t in g.trajectories] for g in store.groups()] == [[1, 0], [0]]
    t = store.trajectories()[0]
    assert (t.metrics, t.metadata["city"]) == ({"correct": 1}, "東京")
    assert t.metadata["group"] == {"scenario": "weather"}
    assert [(c.messages, c.tools, c.token_ids, c.logprobs) for c in t.calls] == [
        (example, [WEATHER], [7], [-0.5]),
        ([user("Sure?")], None, None, None),
    ]

    assert nonzero(report("import", "0001.parquet")["stored"]) == {}
    report("import", save("0002.parquet", rows[1:2], 2))
    assert len(store.groups()) == 3


def test_version_2_with_captured_calls(store, report):
    asked = {"model": "m", "messages": [user("q")]}
    exchanges = {
        "chat_completions": [exchange("chat", 4, asked)],
        "completions": [exchange("chat", 5, {"prompt": "q"})],
        "responses": [
            exchange("responses", 1, {"input": "q"}, "1"),
            exchange("responses", 3, {"input": "more", "previous_response_id": "resp_1"}),
        ],
        "messages": [exchange("messages", 2, asked)],
    }
    done = report("import", save("a.parquet", [row(0, {"exchanges": exchanges})], 2))
    assert done["skipped"][0]["reason"] == "a call to the completions API is no conversation"
    assert done["untrainable"] == []
    [t] = store.trajectories()
    assert [c.reply["content"] for c in t.calls] == ["responses", "messages", "responses", "chat"]
    assert t.calls[2].messages == [user("q"), assistant("responses"), user("more")]
    assert t.ended_at - t.started_at == 3


@pytest.mark.parametrize("is_marked", [True, False])
def test_version_1(is_marked, store, report):
    messages = [
        {
            "role": m["role"],
            "content": m["content"],
            "tool_calls": json.dumps(m["tool_calls"]) if "tool_calls" in m else None,
            "tool_call_id": m.get("tool_call_id"),
            "trainable": is_marked and m["role"] == "assistant",
        }
        for m in FORECAST
    ]
    fields = {"metrics": '{"hops": 2}', "metadata": None, "tools": json.dumps([WEATHER])}
    rows = [
        {"group_index": 0, "reward": reward, **fields, "logs": ["note"], "messages": messages}
        for reward in (0.25, -1.0)
    ]
    report("import", save("old.parquet", rows))
    [group] = store.groups()
    assert [(t.reward, len(t.calls)) for t in group.trajectories] == [(0.25, 2), (-1, 2)]
    t = group.trajectories[0]
    assert (t.messages, t.calls[0].tools, t.metrics) == (FORECAST, [WEATHER], {"hops": 2})


@pytest.mark.parametrize(
    ("rows", "version", "expected"),
    [
        ([row(0, {}, 3)], 3, "bad.parquet: this is OpenPipe ART's format 3"),
        ([row(0, {}, 3)], None, "bad.parquet, row 1: this is OpenPipe ART's format 3"),
        ([row(0, {}), row(0, "{")], 2, "bad.parquet, row 2: trajectory_json is not valid JSON"),
        ([{"question": "q"}], None, "the columns ['question'] are of no known format"),
    ],
)
def test_a_bad_file(rows, version, expected, store, refusal):
    assert expected in refusal("import", save("bad.parquet", rows, version))
    assert not store.path.exists()
