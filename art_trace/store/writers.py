"""Which writing processes are alive.

Each holds a lock on a file of its own. Unlike a process id, that cannot be reused, and it means the
same in every container that mounts the store.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from art_trace.store import folder
from art_trace.store.locks import FileLock


def new_name() -> str:
    return f"{os.getpid()}_{os.urandom(8).hex()}"


def announce(store: Path, writer: str) -> FileLock:
    """Count as alive until the lock is closed or the process ends."""
    # The file takes its name only once locked, or it could be swept away in between.
    hidden = store / folder.WRITERS / f".{writer}"
    lock = FileLock(hidden)
    try:
        lock.try_acquire()
        hidden.rename(hidden.with_name(writer))
    except BaseException:
        lock.close()
        raise
    return lock


def is_alive(store: Path, writer: str) -> bool:
    try:
        probe = FileLock(store / folder.WRITERS / writer, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        return not probe.try_acquire(fcntl.LOCK_SH)
    finally:
        probe.close()


def sweep(store: Path) -> None:
    """Delete the files of writers that have ended."""
    for file in folder.files_in(store / folder.WRITERS):
        with suppress(OSError):
            if not is_alive(store, file.name):
                file.unlink()
