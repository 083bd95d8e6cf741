"""File locks. The kernel drops them when their process dies, however it dies."""

from __future__ import annotations

import fcntl
import functools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from art_trace.store import folder
from art_trace.store.folder import StoreError

_POLL_SECONDS = 0.003


class StoreBusy(StoreError):
    """Another process has the database for now."""


class FileLock:
    """A lock on one file, which a forked child does not inherit."""

    def __init__(self, path: Path, flags: int = os.O_RDWR | os.O_CREAT) -> None:
        self._open = _open_locks()
        self.fd = os.open(path, flags, 0o600)
        self._open.add(self)

    def try_acquire(self, mode: int = fcntl.LOCK_EX) -> bool:
        try:
            fcntl.flock(self.fd, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        if self in self._open:
            self._open.discard(self)
            with suppress(OSError):
                os.close(self.fd)


@functools.cache
def _open_locks() -> set[FileLock]:
    locks: set[FileLock] = set()

    def close_inherited() -> None:
        # A lock lasts while any copy of its descriptor is open, so a child would outlast us.
        for lock in list(locks):
            lock.close()

    os.register_at_fork(after_in_child=close_inherited)
    return locks


@contextmanager
def database_turn(store: Path, wait: float) -> Iterator[None]:
    """Wait for this thread's turn with the database."""
    deadline = time.monotonic() + wait
    turn_file = store / folder.LOCKS / "turn"
    turn_file.parent.mkdir(mode=0o700, exist_ok=True)
    turn = FileLock(turn_file)
    try:
        # Whoever is next holds the queue, so a reader in a loop cannot keep jumping back in.
        queue = FileLock(store / folder.LOCKS / "queue")
        try:
            for lock in (queue, turn):
                while not lock.try_acquire():
                    if time.monotonic() >= deadline:
                        raise _busy(store, turn_file, wait)
                    time.sleep(_POLL_SECONDS)
        finally:
            queue.close()
        with suppress(OSError):  # A full disk must not stop a read.
            os.pwrite(turn.fd, b"%-12d" % os.getpid(), 0)
        yield
    finally:
        turn.close()


def _busy(store: Path, turn_file: Path, waited: float) -> StoreBusy:
    holder = turn_file.read_text(errors="replace").strip() or "unknown"
    return StoreBusy(
        f"The store at {store} is still in use by another art-trace reader (PID {holder}) "
        f"after {waited:g} s. Let it finish, or stop it, and try again."
    )
