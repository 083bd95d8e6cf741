"""Carries the current trajectory into other threads.

Only our own context variable travels. Copying the whole context would change what the agent's
variables hold there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from art_trace.capture.context import OUTSIDE, Frame, current_frame, enter_frame


class InFrame:
    """Calls `fn` in `frame`, whichever thread gets to it."""

    def __init__(self, fn: Callable[..., Any], frame: Frame) -> None:
        self.fn = fn
        self.frame = frame

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leave = enter_frame(self.frame)
        try:
            return self.fn(*args, **kwargs)
        finally:
            leave()


def patch_threading(threading: Any) -> None:
    original = threading.Thread.start

    @functools.wraps(original)
    def start(thread: Any) -> None:
        frame = current_frame()
        if frame != OUTSIDE and thread.ident is None:
            _run_in(thread, frame._replace(borrowed=True))
        original(thread)

    threading.Thread.start = start


def _run_in(thread: Any, frame: Frame) -> None:
    original = thread.run

    def run() -> None:
        # Left in place, this would tie the thread object into a reference cycle.
        vars(thread).pop("run", None)
        enter_frame(frame)
        original()

    thread.run = run


def patch_thread_pool(module: Any) -> None:
    carry_through_submit(module.ThreadPoolExecutor, InFrame)


def carry_through_submit(executor: Any, carrier: type[InFrame]) -> None:
    original = executor.submit

    @functools.wraps(original)
    def submit(self: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Submitting may start a worker, which belongs to the pool and not to this trajectory.
        work = carrier(fn, current_frame())
        return InFrame(original, OUTSIDE)(self, work, *args, **kwargs)

    executor.submit = submit
