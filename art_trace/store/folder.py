"""Where things lie in a store's folder."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from art_trace.errors import ArtError

DATABASE = "store.duckdb"
JOURNAL = "journal"
WRITERS = "writers"
LOCKS = "locks"
SCRATCH = "scratch"
SPANS = "spans"

OPEN_SUFFIX = ".jsonl"
SEALED_SUFFIX = ".sealed"


class StoreError(ArtError):
    """The store cannot be read or written. The message names the cause and the fix."""


def locate(path: str | os.PathLike[str] | None) -> Path:
    chosen = path or os.environ.get("ART_STORE") or ".art-trace"
    return Path(os.path.abspath(os.path.expanduser(chosen)))


def exists(store: Path) -> bool:
    """Raises OSError for a folder that we may not look into, which is not the same as no store."""
    return (store / DATABASE).exists() or (store / JOURNAL).is_dir()


def create(store: Path) -> None:
    """Make the folder if need be. Prompts are private, so keep them from other users and git."""
    try:
        store.mkdir(mode=0o700, parents=True)
    except FileExistsError:
        pass
    else:
        _hide_from_git(store)
    for name in (JOURNAL, WRITERS):
        (store / name).mkdir(mode=0o700, exist_ok=True)


def _hide_from_git(store: Path) -> None:
    try:
        (store / ".gitignore").write_text("*\n")
    except OSError:
        # Undo the folder, or the next attempt would take it for the user's own.
        (store / ".gitignore").unlink(missing_ok=True)
        store.rmdir()
        raise


def files_in(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
    except FileNotFoundError:
        return []


def segments(store: Path) -> list[Path]:
    """The journal files that no fold has finished with."""
    return [p for p in files_in(store / JOURNAL) if p.suffix in (OPEN_SUFFIX, SEALED_SUFFIX)]


def explain(store: Path, error: OSError) -> StoreError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        fix = "Free some space, or set ART_STORE to a folder on another disk."
    elif error.errno in (errno.EMFILE, errno.ENFILE):
        fix = "Raise the limit on open files (ulimit -n)."
    else:
        fix = "Make it a folder that you can read and write, or set ART_STORE to one."
    return StoreError(f"Cannot use the store at {store}: {error.strerror or error}. {fix}")
