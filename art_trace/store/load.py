"""Rows to records."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from duckdb import DuckDBPyConnection

from art_trace.records import Call, Choice, Message, Trajectory
from art_trace.store import content, lines, query, tables
from art_trace.store.decode import Row
from art_trace.store.folder import StoreError

_TRAJECTORIES_PER_QUERY = 1000


def select_ids(db: DuckDBPyConnection, where: str | None, limit: int | None = None) -> list[str]:
    """The ids of the trajectories that match, oldest first."""
    if limit is not None and limit < 0:
        raise StoreError(f"limit must be 0 or more, not {limit}.")
    rows = query.run_where(
        db,
        "SELECT id FROM internal.trajectories WHERE id IN (SELECT id FROM trajectories WHERE {})"
        " ORDER BY started_at, first_written_at, id LIMIT ?",
        where,
        [limit],
    ).rows
    return [trajectory_id for (trajectory_id,) in rows]


def trajectories(db: DuckDBPyConnection, ids: Sequence[str]) -> list[Trajectory]:
    """Those of `ids` that exist, whole and in that order. Memory follows `ids`, not the store."""
    found: dict[str, Trajectory] = {}
    for start in range(0, len(ids), _TRAJECTORIES_PER_QUERY):
        some = tables.as_json(list(ids[start : start + _TRAJECTORIES_PER_QUERY]))
        calls_of = defaultdict(list)
        for call in calls(db, f"trajectory_id {tables.AMONG}", some):
            calls_of[call.trajectory_id].append(call)
        selection = f"SELECT * FROM internal.settled_trajectories WHERE id {tables.AMONG}"
        for row in tables.fetch(db, selection, some):
            found[row["id"]] = Trajectory(
                **_fields("trajectory", row), reward=row["reward"], calls=calls_of[row["id"]]
            )
    return [found[trajectory_id] for trajectory_id in ids if trajectory_id in found]


def calls(db: DuckDBPyConnection, condition: str, *params: Any) -> list[Call]:
    rows = tables.fetch(
        db,
        f"SELECT * FROM internal.calls WHERE {condition} ORDER BY started_at, first_written_at, id",
        *params,
    )
    content.restore(db, rows)
    # As in the agent, a trajectory's calls share their messages, which keeps memory linear.
    parsed: dict[str, dict[str, Message]] = defaultdict(dict)
    return [call_from_row(row, parsed[row["trajectory_id"]]) for row in rows]


def call_from_row(row: Row, parsed: dict[str, Message]) -> Call:
    for text in row["messages"]:
        if text not in parsed:
            parsed[text] = json.loads(text)
    fields = _fields("call", row)
    fields["usage"] = json.loads(row["usage"] or "null")
    fields["other_choices"] = _choices(fields.get("other_choices"))
    return Call(
        **fields,
        messages=[parsed[text] for text in row["messages"]],
        prompt_token_ids=row["prompt_token_ids"],
        token_ids=row["token_ids"],
        logprobs=row["logprobs"],
    )


def _fields(kind: str, row: Row) -> dict[str, Any]:
    texts = {name: json.loads(row[name]) for name in lines.TEXT_FIELDS[kind] if row[name]}
    return {name: row[name] for name in lines.FIELDS[kind]} | texts


def _choices(stored: Any) -> list[Choice]:
    return [
        Choice(
            reply=choice.get("reply", {}),
            finish_reason=choice.get("finish_reason"),
            token_ids=choice.get("token_ids"),
            logprobs=choice.get("logprobs"),
        )
        for choice in (stored if isinstance(stored, list) else [])
        if isinstance(choice, dict)
    ]
