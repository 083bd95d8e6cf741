"""Telling whether the store has changed, without opening it or taking a turn."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path

from art_trace.store import folder, writers
from art_trace.ui.runs import DESCRIPTIONS


def stamp(store: Path) -> str:
    """Differs whenever a page might."""
    facts: list[object] = []
    with suppress(OSError):  # The read that follows will explain.
        for file in (store / folder.DATABASE, *folder.segments(store), *store.glob(DESCRIPTIONS)):
            with suppress(FileNotFoundError):
                status = file.stat()
                facts.append((file, status.st_size, status.st_mtime_ns))
        # A process that dies writes nothing, yet its running trajectories become errors.
        names = (file.name for file in folder.files_in(store / folder.WRITERS))
        facts += [name for name in names if writers.is_alive(store, name)]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
