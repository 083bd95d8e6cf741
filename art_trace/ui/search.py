"""Filters as SQL over trajectories aliased `t`. What a user typed travels only as a parameter."""

from __future__ import annotations

import math
import re
from typing import Any

from duckdb import DuckDBPyConnection

from art_trace.store.tables import as_json
from art_trace.ui.address import Address, BadRequest, quoted

_COMPARISON = re.compile(r"(<=|>=|<|>|!=|=?)\s*(\S+)")
_MOST_OPTIONS = 200

_WITH_A_MATCHING_MESSAGE = """
    WITH found AS MATERIALIZED (SELECT id FROM internal.texts WHERE contains(lower(body), lower(?)))
    SELECT trajectory_id FROM (
        SELECT trajectory_id, unnest(list_append(message_tail, reply_id)) AS id FROM internal.calls
    ) SEMI JOIN found USING (id)
    UNION ALL
    SELECT trajectory_id FROM (
        SELECT trajectory_id, unnest(message_blocks) AS block FROM internal.calls
    ) WHERE block IN (
        SELECT block FROM (
            SELECT id AS block, unnest(items) AS id FROM internal.blocks
            WHERE block IN (SELECT unnest(message_blocks) FROM internal.calls)
        ) SEMI JOIN found USING (id)
    )
"""


class Conditions:
    def __init__(self) -> None:
        self._parts: list[str] = []
        self.parameters: list[Any] = []

    def __str__(self) -> str:
        return " AND ".join(f"({part})" for part in self._parts) or "true"

    def add(self, condition: str, *parameters: Any) -> None:
        self._parts.append(condition)
        self.parameters += parameters

    def equal(self, column: str, value: str | int | None) -> None:
        if value not in (None, ""):
            self.add(f"{column} = ?", value)

    def search(self, address: Address) -> None:
        if not (text := address.text("q").strip()):
            return
        in_json = as_json(text)[1:-1]
        places = {
            "starts_with(t.id, ?)": text,
            "contains(lower(concat_ws(' ', t.name, t.group_id, t.error)), lower(?))": text,
            "contains(lower(concat_ws(' ', t.input, t.output, t.metadata)), lower(?))": in_json,
        }
        if address.choice("messages", ["on"]):
            places[f"t.id IN ({_WITH_A_MATCHING_MESSAGE})"] = in_json
        self.add(" OR ".join(places), *places.values())

    def reward(self, column: str, text: str) -> None:
        if not (text := text.strip()):
            return
        if text.lower() == "none":
            self.add(f"{column} IS NULL")
            return
        match = _COMPARISON.fullmatch(text)
        if match is None or (value := parse_number(match[2])) is None:
            raise BadRequest(f"A reward filter is like 1, < 0.5, >= 0 or none, not {quoted(text)}.")
        self.add(f"{column} {match[1] or '='} ?", value)


def parse_number(text: str) -> float | None:
    try:
        return value if math.isfinite(value := float(text)) else None
    except ValueError:
        return None


def options(db: DuckDBPyConnection, table: str, column: str) -> list[str]:
    """The commonest values of a column, to choose a filter from."""
    rows = db.execute(
        f"SELECT {column} FROM internal.{table} WHERE {column} != ''"
        f" GROUP BY ALL ORDER BY count(*) DESC, 1 LIMIT {_MOST_OPTIONS}"
    )
    return sorted(value for (value,) in rows.fetchall())
