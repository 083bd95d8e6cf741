"""All runs, with some of them on shared charts, and one run in full."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection

from art_trace.ui import charts
from art_trace.ui.address import Address, BadRequest
from art_trace.ui.runs import load_run, load_runs, run_starts

_RUNS_PER_PAGE = 15
_STEPS_PER_PAGE = 15
_CHARTED_AT_FIRST = 4


def runs(db: DuckDBPyConnection, store: Path, address: Address) -> dict[str, Any]:
    starts, chosen = run_starts(db, store), address.every("run")
    if len(chosen) > charts.COLOURS:
        raise BadRequest(f"One chart holds up to {charts.COLOURS} runs, not {len(chosen)}.")
    matching = [name for name in starts if address.text("q").strip().lower() in name.lower()]
    page = address.page(_RUNS_PER_PAGE, len(matching))
    loaded = load_runs(db, store, starts, [*page.of(matching), *chosen])
    listed = [loaded[name] for name in page.of(matching)]
    trained = [run for run in listed if run.steps]
    newest = ([run for run in trained if not run.is_replay] or trained)[:_CHARTED_AT_FIRST]
    # Oldest first, so that a run keeps its colour when a newer one joins it.
    charted = sorted([loaded[name] for name in chosen] or newest, key=lambda run: run.started_at)
    [(trajectories,)] = db.execute("SELECT count(*) FROM internal.trajectories").fetchall()
    return {
        "runs": listed,
        "page": page,
        "has_runs": bool(starts),
        "trajectories": trajectories,
        "colours": {run.name: colour for colour, run in enumerate(charted)},
        "charts": charts.of_several_runs(charted),
    }


def run(db: DuckDBPyConnection, store: Path, address: Address) -> dict[str, Any]:
    found = load_run(db, store, address.required("name"))
    page = address.page(_STEPS_PER_PAGE, len(found.steps))
    return {
        "run": found,
        "charts": charts.of_one_run(found) if found.steps else [],
        "page": page,
        "steps": page.of(list(reversed(found.steps.items()))),
    }
