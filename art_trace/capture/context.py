"""Which trajectory, if any, the running code belongs to."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from art_trace.capture.scope import Scope


class Unsampled:
    """Marks a trajectory that is not being recorded, so that nested ones do not open either."""

    closed = False


class Frame(NamedTuple):
    scope: Scope | None = None
    untraced: bool = False
    unsampled: Unsampled | None = None
    borrowed: bool = False
    """Inherited by a bare thread, which may outlive the trajectory and go on to serve others."""

    @property
    def is_open(self) -> bool:
        trajectory = self.scope or self.unsampled
        return trajectory is not None and not trajectory.closed


OUTSIDE = Frame()
_frame: ContextVar[Frame] = ContextVar("art_trace_frame", default=OUTSIDE)


def current_frame() -> Frame:
    frame = _frame.get()
    if frame.borrowed and frame.scope is not None and frame.scope.closed:
        return OUTSIDE
    return frame


def enter_frame(frame: Frame) -> Callable[[], Frame]:
    """Make `frame` current. The returned function undoes that, and returns the frame it found."""
    previous = _frame.get()
    token = _frame.set(frame)

    def leave() -> Frame:
        last = _frame.get()
        try:
            _frame.reset(token)
        except ValueError:
            # Another context: a generator has moved there, or the garbage collector is closing a
            # coroutine in the middle of unrelated code, whose frame is not ours to change.
            if last is frame:
                _frame.set(previous)
        return last

    return leave


@contextmanager
def untraced() -> Iterator[None]:
    """Calls made in this block are neither recorded nor re-routed."""
    leave = enter_frame(current_frame()._replace(untraced=True))
    try:
        yield
    finally:
        leave()


def caller_id() -> tuple[int, int]:
    """Identify the thread and the asyncio task that are running, without importing asyncio."""
    asyncio = sys.modules.get("asyncio")
    loop = getattr(asyncio, "_get_running_loop", lambda: None)()
    task = asyncio.current_task(loop) if asyncio and loop else None
    return threading.get_ident(), id(task)
