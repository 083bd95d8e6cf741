"""Which writing processes are alive.

Each holds a lock on a file of its own. Unlike a process id, that cannot be reused, and it means the
same in every container that mounts the store. A process on another host has a lease instead: a file
that an inbox touches whenever it hears from that process.
"""

from __future__ import annotations

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from art_trace.store import folder
from art_trace.store.locks import FileLock

NAME_PATTERN = r"[0-9]{1,10}_[0-9a-f]{16}"

LEASE_SECONDS = 3600.0
"""Long, because it runs out only if no inbox is listening, and then silence says little."""


def new_name() -> str:
    return f"{os.getpid()}_{os.urandom(8).hex()}"


def remote_name(sender: str, writer: str) -> str:
    return f"{sender}@{writer}"


def is_remote(writer: str) -> bool:
    return "@" in writer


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
        if is_remote(writer):
            return time.time() - (store / folder.WRITERS / writer).stat().st_mtime < LEASE_SECONDS
        probe = FileLock(store / folder.WRITERS / writer, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        return not probe.try_acquire(fcntl.LOCK_SH)
    finally:
        probe.close()


def live_remote(store: Path) -> list[str]:
    names = (file.name for file in folder.files_in(store / folder.WRITERS))
    return [name for name in names if is_remote(name) and is_alive(store, name)]


def sweep(store: Path) -> None:
    """Delete the files of writers that have ended."""
    for file in folder.files_in(store / folder.WRITERS):
        with suppress(OSError):
            if not is_alive(store, file.name):
                file.unlink()
