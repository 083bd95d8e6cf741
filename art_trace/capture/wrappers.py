"""Wraps each kind of function in one of the same kind, so that frameworks treat it as before."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from art_trace.capture.run import Run

Function = Callable[..., Any]
Start = Callable[[tuple[Any, ...], dict[str, Any]], Run]

_LAZY_TYPES = (CoroutineType, GeneratorType, AsyncGeneratorType)
_MAX_ITEMS = 100_000
"""How many yielded items are kept as the output; a generator may never end."""


def wrap(fn: Function, start: Start) -> Function:
    kinds = (fn, type(fn).__call__)
    if any(map(inspect.isasyncgenfunction, kinds)):
        wrapper = _async_generator(fn, start)
    elif any(map(inspect.isgeneratorfunction, kinds)):
        wrapper = _generator(fn, start)
    elif any(map(inspect.iscoroutinefunction, kinds)):
        wrapper = _coroutine(fn, start)
    else:
        wrapper = _plain(fn, start)
    return functools.wraps(fn)(wrapper)


def _plain(fn: Function, start: Start) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        run = start(args, kwargs)
        try:
            with run:
                result = fn(*args, **kwargs)
        except BaseException as error:
            run.finish(error)
            raise
        # Another decorator may hide the function's kind; its work is then still to come.
        if type(result) in _LAZY_TYPES and run.is_in_trajectory:
            return _follow(run, result)
        run.set_output(result)
        run.finish()
        return result

    return wrapper


def _follow(run: Run, lazy: Any) -> Any:
    followed: Any
    if isinstance(lazy, CoroutineType):
        followed = _await(run, lambda: lazy)
    elif isinstance(lazy, GeneratorType):
        followed = _iterate(run, lambda: lazy)
    else:
        followed = _async_generator(lambda: lazy, lambda *_: run)()
    # If it is dropped unstarted, none of its own code runs to end the trajectory.
    weakref.finalize(followed, run.abandon)
    return followed


def _coroutine(fn: Function, start: Start) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await _await(start(args, kwargs), lambda: fn(*args, **kwargs))

    return wrapper


async def _await(run: Run, call: Callable[[], Awaitable[Any]]) -> Any:
    try:
        with run:
            result = await call()
    except BaseException as error:
        run.finish(error)
        raise
    run.set_output(result)
    await run.finish_async()
    return result


def _generator(fn: Function, start: Start) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from _iterate(start(args, kwargs), lambda: fn(*args, **kwargs)))

    return wrapper


def _iterate(run: Run, call: Callable[[], Generator[Any, Any, Any]]) -> Generator[Any, Any, Any]:
    """Like `yield from`, but the consumer's code between items is outside the trajectory."""
    items: list[Any] = []
    run.set_output(items)
    try:
        inner = call()
        resume: Function = inner.send
        message = None
        while True:
            with run:
                item = resume(message)
            if run.owns_trajectory and len(items) < _MAX_ITEMS:
                items.append(item)
            try:
                resume, message = inner.send, (yield item)
            except GeneratorExit:
                with run:
                    inner.close()
                raise
            except BaseException as thrown:
                resume, message = inner.throw, thrown
    except StopIteration as stop:
        result = stop.value
    except BaseException as error:
        run.finish(error)
        raise
    if result is not None:
        run.set_output(result)
    run.finish()
    return result


def _async_generator(fn: Function, start: Start) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        run = start(args, kwargs)
        items: list[Any] = []
        run.set_output(items)
        try:
            inner = fn(*args, **kwargs)
            resume, message = inner.asend, None
            while True:
                with run:
                    item = await resume(message)
                if run.owns_trajectory and len(items) < _MAX_ITEMS:
                    items.append(item)
                try:
                    resume, message = inner.asend, (yield item)
                except GeneratorExit:
                    with run:
                        await inner.aclose()
                    raise
                except BaseException as thrown:
                    resume, message = inner.athrow, thrown
        except StopAsyncIteration:
            pass
        except BaseException as error:
            run.finish(error)
            raise
        await run.finish_async()

    return wrapper
