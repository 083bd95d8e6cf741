"""Folding for a process that only ever writes.

It happens in a process of its own, so that the agent shares neither its interpreter lock nor its
memory with DuckDB.
"""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from art_trace.store.folder import StoreError


class BackgroundFold:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Does nothing while the last one is still going."""
        if self._thread is None or not self._thread.is_alive():
            self._thread = thread = threading.Thread(
                target=run_fold_process, args=(self._store,), name="art-trace-fold", daemon=True
            )
            with suppress(RuntimeError):  # No thread to be had; a later fold catches up.
                thread.start()


def run_fold_process(store: Path) -> None:
    import subprocess

    # In a frozen program or an embedding server, the executable is the application itself.
    if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name.lower():
        return
    search_path = [str(Path(__file__).parents[2]), *(str(entry) for entry in sys.path if entry)]
    with suppress(OSError):
        subprocess.run(
            [sys.executable, "-P", "-m", __name__, str(store)],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=False,
        )


def _fold(store: Path) -> None:
    from art_trace.store.access import reading

    os.nice(10)
    # Whoever has the database now has just folded, and any other trouble is a reader's to report.
    with suppress(StoreError), reading(store, wait=0):
        pass


if __name__ == "__main__":
    _fold(Path(sys.argv[1]))
