"""`art-trace ls`"""

from __future__ import annotations

import argparse
from typing import Any

from art_trace.cli.command import Commands, add_command, existing_store
from art_trace.cli.output import as_text, count, note, one_line, print_json, print_table

_DEFAULT_LIMIT = 50
_CELL_WIDTH = 48
_HEADER = ("ID", "STARTED (UTC)", "NAME", "STATUS", "CALLS", "REWARD", "INPUT")


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "ls",
        run,
        summary="list trajectories, newest first",
        example='art-trace ls --where "reward < 0.5" --limit 10',
    )
    parser.add_argument("--where", metavar="SQL", help="a condition on the trajectories view")
    parser.add_argument(
        "--limit",
        metavar="N",
        type=_limit,
        default=_DEFAULT_LIMIT,
        help=f"how many to list, or 'all' (default: {_DEFAULT_LIMIT})",
    )


def run(args: argparse.Namespace) -> None:
    from art_trace.store import access, ids, listing

    with access.reading(existing_store(args).path) as db:
        rows, total = listing.newest(db, args.where, args.limit)
        short = {} if args.json else ids.shorten(db, [row["id"] for row in rows])
    if args.json:
        print_json(rows)
    elif rows:
        # Ids are for pasting, so their column is never cut.
        print_table(_HEADER, [[short[row["id"]], *_cells(row)] for row in rows], width=None)
    if not total:
        note("No trajectory matches." if args.where else "The store has no trajectories yet.")
    elif total > len(rows):
        shown = f"{len(rows):,} of {count(total, 'trajectory', 'trajectories')}"
        note(f"Showing the newest {shown}. Raise --limit for more.")


def _cells(row: dict[str, Any]) -> list[str]:
    arguments = row["input"]
    if isinstance(arguments, dict):
        arguments = " ".join(f"{name}={as_text(value)}" for name, value in arguments.items())
    reward = "-" if row["reward"] is None else f"{row['reward']:.4g}"
    cells = (row["started_at"], row["name"], row["status"], row["n_calls"], reward, arguments)
    return [one_line(as_text(cell), _CELL_WIDTH) for cell in cells]


def _limit(text: str) -> int | None:
    if text == "all":
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 18):
        raise argparse.ArgumentTypeError(f"expected a count or 'all', not {text!r}")
    return int(text)
