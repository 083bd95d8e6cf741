"""Summaries of trajectories that leave their calls unread."""

from __future__ import annotations

from duckdb import DuckDBPyConnection

from art_trace.store import query, tables
from art_trace.store.decode import Row
from art_trace.store.tables import AMONG


def newest(db: DuckDBPyConnection, where: str | None, limit: int | None) -> tuple[list[Row], int]:
    """Rows of the trajectories view, newest first, and how many match in all."""
    [(total,)] = query.run_where(db, "SELECT count(*) FROM trajectories WHERE {}", where).rows
    # Ids first, so that inputs and outputs are read only for the rows that are shown.
    order = "ORDER BY started_at DESC, id"
    chosen = query.run_where(
        db, f"SELECT id FROM trajectories WHERE {{}} {order} LIMIT ?", where, [limit]
    )
    ids = tables.as_json([trajectory_id for (trajectory_id,) in chosen.rows])
    rows = query.run(db, f"SELECT * FROM trajectories WHERE id {AMONG} {order}", [ids])
    return rows.as_dicts(), total


def rewards_of(db: DuckDBPyConnection, trajectory_id: str) -> list[Row]:
    """The log of a trajectory's rewards; the last one counts."""
    return tables.fetch(
        db,
        "SELECT value, source, reason, created_at FROM internal.rewards"
        " WHERE trajectory_id = ? ORDER BY created_at, written_at",
        trajectory_id,
    )


def verdicts_of(db: DuckDBPyConnection, trajectory_id: str) -> list[Row]:
    return tables.fetch(
        db,
        "SELECT * EXCLUDE (trajectory_id) FROM verdicts"
        " WHERE trajectory_id = ? ORDER BY run, step, split",
        trajectory_id,
    )
