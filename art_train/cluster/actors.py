"""Starting actors, and telling a lost one from one that refuses."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from art_trace import ArtError
from art_train.engines.contract import EngineFault

Actor = Any

STARTS_IN_A_ROW = 3
SLOW_PLACEMENT_SECONDS = 20.0
PLACEMENT_SECONDS = 600.0
"""Long enough for an autoscaler to add a node."""

INSTALL_EVERYWHERE = "Check that every node has this version of art-trace, and enough memory."

# Our children end their whole process groups once the actor is gone. Ray would SIGKILL them first,
# and so leave behind vLLM and whatever the agent has started.
_SPARE_THE_CHILDREN = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}


class ActorLost(Exception):
    """Its process or its node is gone. The message is Ray's account of why."""


def spawn(kind: type, *arguments: object, **options: Any) -> Actor:
    """Ray's own restarts are left off: they would replay arguments that are out of date."""
    options = {"scheduling_strategy": "SPREAD", "runtime_env": _SPARE_THE_CHILDREN} | options
    return ray.remote(kind).options(**options).remote(*arguments)


@contextmanager
def calling() -> Iterator[None]:
    """Our own errors come through as they were raised, without Ray's traceback."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, ArtError | EngineFault):
            raise error.cause from None
        if not isinstance(error.cause, RayError):
            raise
        raise ActorLost(_reason(error.cause)) from None
    except RayError as error:
        raise ActorLost(_reason(error)) from None


def no_room(what: str) -> str:
    def counted(kind: str) -> str:
        free, total = ray.available_resources(), ray.cluster_resources()
        return f"{free.get(kind, 0):g} of {total.get(kind, 0):g} {kind}s"

    return f"Ray has no room for {what}: {counted('CPU')} and {counted('GPU')} are free."


class Post:
    """A place for one actor that holds a model. Another is started when that one is lost."""

    def __init__(
        self,
        create: Callable[[], Actor],
        prepare: Callable[[Actor], Future[Any]],
        warn: Callable[[str], None],
    ) -> None:
        self._create = create
        self._prepare = prepare
        self._warn = warn
        self._failed_starts = 0
        self._fill()

    @property
    def abandoned(self) -> bool:
        return self._failed_starts >= STARTS_IN_A_ROW

    def is_ready(self) -> bool:
        if self.abandoned or not self.prepared.done():
            return False
        if (error := self.prepared.exception()) is None:
            self._failed_starts = 0
            return True
        self._failed_starts += 1
        if self.abandoned:
            self._warn(f"A replacement could not start: {_reason(error)}")
            self.close()
        else:
            self.replace()
        return False

    def prepare_again(self) -> None:
        self.prepared = self._prepare(self.actor)

    def replace(self) -> None:
        self.close()
        self._fill()

    def close(self) -> None:
        ray.kill(self.actor)

    def _fill(self) -> None:
        self.actor = self._create()
        self.prepare_again()


def wait_for_all(posts: Sequence[Post], flag: str, warn: Callable[[str], None]) -> None:
    """Finding room has a deadline. Loading a model has none, as in the trainer."""
    what, started = f"all of {flag}", time.monotonic()
    placed = [post.actor.__ray_ready__.remote().future() for post in posts]
    if wait(placed, SLOW_PLACEMENT_SECONDS).not_done:
        warn(f"{no_room(what)} Waiting for up to {PLACEMENT_SECONDS:.0f} seconds.")
    if wait(placed, PLACEMENT_SECONDS - (time.monotonic() - started)).not_done:
        raise ArtError(f"{no_room(what)} Lower it, or add nodes.")
    try:
        with calling():
            for prepared in wait([post.prepared for post in posts], None, FIRST_EXCEPTION).done:
                prepared.result()
    except ActorLost as loss:
        raise ArtError(f"One of {flag} did not start: {loss}\n{INSTALL_EVERYWHERE}") from None
    except ArtError as error:
        raise ArtError(f"One of {flag} did not start on its node. {error}") from None
    except RayTaskError as error:
        raise ArtError(
            f"One of {flag} did not start: {_reason(error)}\n{INSTALL_EVERYWHERE}"
        ) from None


def _reason(error: BaseException) -> str:
    """Ray puts the cause last, after ids and tracebacks."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip()[:400]
