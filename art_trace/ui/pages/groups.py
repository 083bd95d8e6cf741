"""The list of groups, and one group's rollouts side by side."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection

from art_trace.store import tables
from art_trace.ui.address import Address, NotFound, quoted
from art_trace.ui.rollouts import load_rollouts
from art_trace.ui.runs import run_starts
from art_trace.ui.search import Conditions, options
from art_trace.ui.summaries import question, summaries

_PER_PAGE = 50
_ROLLOUTS_PER_PAGE = 16
_MOST_DOTS = 32
_ORDERS = {
    "newest": "started_at DESC",
    "oldest": "started_at",
    "best": "mean DESC NULLS LAST, started_at DESC",
    "worst": "mean NULLS LAST, started_at DESC",
    "most varied": "high - low DESC NULLS LAST, started_at DESC",
    "largest": "size DESC, started_at DESC",
}
_REWARDS = {"differ": "high > low", "equal": "high = low", "unscored": "high IS NULL"}
_GROUP = "coalesce(nullif(t.group_id, ''), t.id)"


def groups(db: DuckDBPyConnection, store: Path, address: Address) -> dict[str, Any]:
    members, parameters = _members(address)
    wanted = Conditions()
    wanted.search(address)
    wanted.equal("t.name", address.text("name"))
    order = _ORDERS[address.choice("sort", _ORDERS) or "newest"]
    rewards = _REWARDS.get(address.choice("rewards", _REWARDS), "true")
    offset = address.offset(_PER_PAGE)
    # A replay may come back to a group at each epoch, and each visit is a row of its own.
    visit = ", t.run, t.step" if _of_a_run(address) else ""
    matching = f"""
        SELECT "group" AS id, count(*) AS size, min(started_at) AS started_at,
            min(score) AS low, max(score) AS high, avg(score) AS mean,
            max(score, {_MOST_DOTS}) AS scores, arg_min(t.id, started_at) AS first,
            arg_max(run, judged_at) AS run, arg_max(step, judged_at) AS step,
            count(*) FILTER (run IS NOT NULL AND dropped IS NULL) AS trained,
            min(dropped) AS dropped
        FROM ({members}) t WHERE split IS DISTINCT FROM 'eval'
        GROUP BY "group"{visit}
        HAVING bool_or({wanted}) AND {rewards}
    """
    query = f"SELECT *, count(*) OVER () AS total FROM ({matching}) ORDER BY {order}, id, step"
    parameters += wanted.parameters
    rows = tables.fetch(db, f"{query} LIMIT {_PER_PAGE} OFFSET {offset}", *parameters)
    counted = rows or (offset and tables.fetch(db, f"{query} LIMIT 1", *parameters))
    return {
        "page": address.page(_PER_PAGE, counted[0]["total"] if counted else 0),
        "rows": rows,
        "firsts": summaries(db, [row["first"] for row in rows]),
        "of_a_run": _of_a_run(address),
        "names": options(db, "trajectories", "name"),
        "runs": list(run_starts(db, store)),
        "kinds": list(_REWARDS),
        "orders": list(_ORDERS),
    }


def group(db: DuckDBPyConnection, store: Path, address: Address) -> dict[str, Any]:
    group_id = address.required("id")
    members, parameters = _members(address)
    ranked = db.execute(
        f'SELECT id, score FROM ({members}) WHERE "group" = ?'
        " QUALIFY row_number() OVER (PARTITION BY id ORDER BY judged_at DESC) = 1"
        " ORDER BY score DESC NULLS LAST, started_at, id",
        [*parameters, group_id],
    ).fetchall()
    if not ranked:
        place = "at that run and step" if _of_a_run(address) else "in this store"
        raise NotFound(f"There is no group {quoted(group_id)} {place}.")
    page, scores = address.page(_ROLLOUTS_PER_PAGE, len(ranked)), dict(ranked)
    shown = page.of(list(scores))
    rollouts = load_rollouts(db, store, shown, address.text("run"), address.integer("step"))
    first = rollouts[0].trajectory
    return {
        "group_id": group_id,
        "task": first.input or question(first.calls),
        "rollouts": rollouts,
        "scores": scores,
        "page": page,
    }


def _of_a_run(address: Address) -> bool:
    return bool(address.text("run")) or address.integer("step") is not None


def _members(address: Address) -> tuple[str, list[Any]]:
    """Trajectories with a verdict and a score: as the run counted it, or else as it stands now."""
    where = Conditions()
    where.equal("v.run", address.text("run"))
    where.equal("v.step", address.integer("step"))
    if _of_a_run(address):
        score, latest = "v.reward", ""
    else:
        score = "coalesce(t.reward, v.reward)"
        latest = (
            "QUALIFY row_number() OVER (PARTITION BY trajectory_id ORDER BY written_at DESC) = 1"
        )
    members = f"""
        SELECT t.*, {_GROUP} AS "group", {score} AS score,
            v.run, v.step, v.split, v.dropped, v.written_at AS judged_at
        FROM internal.settled_trajectories t
        LEFT JOIN (SELECT * FROM internal.verdicts {latest}) v ON v.trajectory_id = t.id
        WHERE {where}
    """
    return members, where.parameters
