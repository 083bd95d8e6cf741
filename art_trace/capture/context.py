"""Which trajectory, if any, the running code belongs to."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from art_trace.capture.scope import Scope


class Frame(NamedTuple):
    scope: Scope | None = None
    untraced: bool = False
    unsampled: bool = False
    """Inside a trajectory that is not being recorded, so nested ones must not open either."""
    borrowed: bool = False
    """Inherited by a bare thread, which may outlive the trajectory and go on to serve others."""


OUTSIDE = Frame()
_frame: ContextVar[Frame] = ContextVar("art_trace_frame", default=OUTSIDE)


def current_frame() -> Frame:
    frame = _frame.get()
    if frame.borrowed and frame.scope is not None and frame.scope.closed:
        return OUTSIDE
    return frame


def swap_frame(frame: Frame) -> Frame:
    """Make `frame` current and return the one it replaced.

    A token is no use here, since a generator can be entered in one context and left in another.
    """
    previous = _frame.get()
    _frame.set(frame)
    return previous


@contextmanager
def untraced() -> Iterator[None]:
    """Calls made in this block are neither recorded nor re-routed."""
    previous = swap_frame(current_frame()._replace(untraced=True))
    try:
        yield
    finally:
        swap_frame(previous)


def caller_id() -> tuple[int, int]:
    """Identify the thread and the asyncio task that are running, without importing asyncio."""
    asyncio = sys.modules.get("asyncio")
    loop = getattr(asyncio, "_get_running_loop", lambda: None)()
    task = asyncio.current_task(loop) if asyncio and loop else None
    return threading.get_ident(), id(task)
