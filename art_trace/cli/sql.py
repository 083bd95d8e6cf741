"""`art-trace sql`"""

from __future__ import annotations

import argparse
import sys

from art_trace.cli.command import Commands, add_command, existing_store
from art_trace.cli.output import as_text, count, escape, note, print_json, print_table

_CELL_WIDTH = 60


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "sql",
        run,
        summary="run a read-only DuckDB query over the store's views",
        example='art-trace sql "SELECT name, avg(reward) FROM trajectories GROUP BY name"\n'
        'art-trace sql "SHOW TABLES"',
    )
    parser.add_argument("query", metavar="QUERY", help="one statement, or - to read it from stdin")


def run(args: argparse.Namespace) -> None:
    from art_trace.store import access, query

    store = existing_store(args)
    text = (
        sys.stdin.buffer.read().decode("utf-8-sig", "replace") if args.query == "-" else args.query
    )
    with access.reading(store.path) as db:
        result = query.run(db, text)
    if args.json:
        print_json(result.as_dicts())
    elif result.columns == ["explain_key", "explain_value"]:
        print(escape("\n".join(str(plan) for _, plan in result.rows)))
    else:
        rows = [["NULL" if cell is None else as_text(cell) for cell in row] for row in result.rows]
        # A single column has no neighbour to push off the screen.
        print_table(result.columns, rows, _CELL_WIDTH if len(result.columns) > 1 else None)
        note(count(len(rows), "row"))
