"""A run's evaluation scenarios, and one of them before and after training."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection

from art_trace.store import tables
from art_trace.store.decode import Row
from art_trace.ui.address import Address, NotFound
from art_trace.ui.pages.trajectories import whole_id
from art_trace.ui.rollouts import load_rollouts
from art_trace.ui.runs import load_run
from art_trace.ui.search import Conditions
from art_trace.ui.summaries import summaries

_PER_PAGE = 50
_CHANGES = ("better", "worse", "same")

# A scenario is its input. Where one ran twice at a step, the latest attempt that counted stands.
_ATTEMPTS = """
    SELECT t.* REPLACE (v.reward AS reward), v.step
    FROM internal.verdicts v JOIN internal.settled_trajectories t ON t.id = v.trajectory_id
    WHERE v.run = ? AND v.split = 'eval'
    QUALIFY row_number() OVER (
        PARTITION BY t.input, v.step ORDER BY v.reward IS NULL, v.written_at DESC, t.id
    ) = 1
"""


def evaluation(db: DuckDBPyConnection, store: Path, address: Address) -> dict[str, Any]:
    run = load_run(db, store, address.required("run"))
    evaluated = "SELECT DISTINCT step FROM verdicts WHERE run = ? AND split = 'eval' ORDER BY step"
    steps = [step for (step,) in db.execute(evaluated, [run.name]).fetchall()]
    before, after = _ends(address, steps) if steps else (0, 0)
    wanted = Conditions()
    wanted.search(address)
    scenarios = tables.fetch(
        db,
        f"""
        SELECT max(id) FILTER (step = {before}) AS before_id,
            max(id) FILTER (step = {after}) AS after_id,
            max(reward) FILTER (step = {before}) AS before,
            max(reward) FILTER (step = {after}) AS after
        FROM ({_ATTEMPTS}) t WHERE step IN ({before}, {after})
        GROUP BY input HAVING bool_or({wanted})
        ORDER BY after - before DESC NULLS LAST, after, input
        """,
        run.name,
        *wanted.parameters,
    )
    by_change = {c: [row for row in scenarios if _change(row) == c] for c in _CHANGES}
    matching = by_change.get(address.choice("change", _CHANGES), scenarios)
    page = address.page(_PER_PAGE, len(matching))
    shown = [row[key] for row in page.of(matching) for key in ("before_id", "after_id") if row[key]]
    return {
        "run": run,
        "steps": steps,
        "before": before,
        "after": after,
        "tally": {change: len(rows) for change, rows in by_change.items()},
        "rows": page.of(matching),
        "attempts": summaries(db, shown),
        "page": page,
    }


def scenario(db: DuckDBPyConnection, store: Path, address: Address) -> dict[str, Any]:
    run = load_run(db, store, address.required("run"))
    rows = tables.fetch(
        db,
        f"SELECT step, id, reward FROM ({_ATTEMPTS}) WHERE input IS NOT DISTINCT FROM"
        " (SELECT input FROM internal.trajectories WHERE id = ?) ORDER BY step",
        run.name,
        whole_id(db, address),
    )
    if not rows:
        raise NotFound("This run did not evaluate that scenario.")
    attempts = {row["step"]: row for row in rows}
    compared = list(dict.fromkeys(_ends(address, list(attempts))))
    rollouts = load_rollouts(db, store, [attempts[step]["id"] for step in compared], run.name)
    return {"run": run, "attempts": attempts, "compared": compared, "rollouts": rollouts}


def _ends(address: Address, steps: list[int]) -> tuple[int, int]:
    """The two evaluations to compare: by default the first and the last."""
    before, after = address.integer("before"), address.integer("after")
    for step in (before, after):
        if step is not None and step not in steps:
            raise NotFound(f"There was no such evaluation at step {step}.")
    return steps[0] if before is None else before, steps[-1] if after is None else after


def _change(row: Row) -> str | None:
    before, after = row["before"], row["after"]
    if before is None or after is None:
        return None
    return "same" if before == after else "better" if after > before else "worse"
