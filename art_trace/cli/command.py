"""What subcommands have in common."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Callable
from typing import TypeAlias

from art_trace.store import Store, StoreError, folder

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_command(
    commands: Commands,
    name: str,
    run: Callable[[argparse.Namespace], int | None],
    *,
    summary: str,
    example: str,
    reports: bool = True,
) -> argparse.ArgumentParser:
    """Add a subcommand with `--store`, and `--json` if it reports. `run` returns an exit status."""
    parser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"example:\n{textwrap.indent(example, '  ')}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "--store", metavar="DIR", help="the store's folder (default: $ART_STORE, else ./.art-trace)"
    )
    if reports:
        parser.add_argument("--json", action="store_true", help="print one JSON document")
    return parser


def existing_store(args: argparse.Namespace) -> Store:
    store = Store(args.store)
    try:
        found = folder.exists(store.path)
    except OSError as error:
        raise folder.explain(store.path, error) from error
    if not found:
        raise StoreError(
            f"There is no store at {store.path}. Run an agent under @art.trajectory first, "
            "or name another folder with --store or ART_STORE."
        )
    return store
