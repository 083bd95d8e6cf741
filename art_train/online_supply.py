"""Supplying each step with groups: strictly in turn with the updates, or ahead of them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from art_train.online_groups import Group, GroupMaker
from art_train.rollout.agents import Agents
from art_train.rollout.outcome import Outcome
from art_train.runs.session import Session
from art_train.settings import OnlineSettings

_TRIES_PER_PLACE = 4
"""When nearly every group has equal rewards, a step makes do with what it has found."""

_Rollouts = Future[tuple[list[Outcome], list[Outcome]]]


class Supply(Protocol):
    def take(self) -> list[Group]:
        """Return the groups of the next step, those that were dropped included."""

    def finish(self) -> list[Group]:
        """Return the groups that were begun for steps that will not be taken."""

    def close(self) -> None: ...


class InTurn:
    """Every reply is sampled by the weights that it will train."""

    def __init__(
        self, settings: OnlineSettings, session: Session, agents: Agents, maker: GroupMaker
    ) -> None:
        self._groups = settings.groups
        self._console = session.console
        self._agents = agents
        self._maker = maker

    def take(self) -> list[Group]:
        assignments = [one for _ in range(self._groups) for one in self._maker.draw()]
        with self._console.bar("rollouts", len(assignments), "rollout") as bar:
            outcomes, repeated = self._agents.run(assignments, bar.update)
        return self._maker.score(outcomes, repeated)

    def finish(self) -> list[Group]:
        return []

    def close(self) -> None:
        """Nothing runs between steps."""


class Ahead:
    """Keeps the groups of this step and the next `--max-staleness` under way, from a thread.

    Any more would be too old by the time their turn came. A step takes whichever finish first.
    """

    def __init__(
        self, settings: OnlineSettings, session: Session, agents: Agents, maker: GroupMaker
    ) -> None:
        self._settings = settings
        self._session = session
        self._agents = agents
        self._maker = maker
        self._changed = threading.Condition()
        self._running: set[_Rollouts] = set()
        self._scored: deque[Group] = deque()
        self._places = 0
        """How many more groups the steps in sight need."""
        self._tries = 0
        """How many more those steps would look at."""
        self._last_step_in_sight = session.progress.step
        self._error: BaseException | None = None
        self._closed = False
        threading.Thread(target=self._work, name="art-supply", daemon=True).start()

    def take(self) -> list[Group]:
        size, taken, full = self._settings.groups, list[Group](), 0
        with self._changed, self._session.console.bar("rollouts", size, "group") as bar:
            self._look_ahead()
            while full < size and len(taken) < _TRIES_PER_PLACE * size:
                self._wait_for(lambda: bool(self._scored))
                taken.append(group := self._scored.popleft())
                if group.replies and self._is_stale(group):
                    group.drop("stale")
                    self._places += 1
                    self._changed.notify_all()
                full += bool(group.replies)
                bar.update(bool(group.replies))
            # What this step left unfilled, or did not need to try, is not for later ones.
            self._places -= size - full
            self._tries -= _TRIES_PER_PLACE * size - len(taken)
        return taken

    def finish(self) -> list[Group]:
        with self._changed:
            self._tries = 0
            self._wait_for(lambda: not self._running)
        for group in self._scored:
            group.drop("unused")
        return list(self._scored)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            running = list(self._running)
        for rollouts in running:
            rollouts.cancel()

    def _look_ahead(self) -> None:
        settings = self._settings
        last = min(self._session.progress.step + 1 + settings.max_staleness, settings.steps)
        groups = (last - self._last_step_in_sight) * settings.groups
        self._last_step_in_sight = last
        self._places += groups
        self._tries += _TRIES_PER_PLACE * groups
        self._changed.notify_all()

    def _is_stale(self, group: Group) -> bool:
        return self._session.progress.updates - group.version > self._settings.max_staleness

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._error is not None or condition())
        if self._error is not None:
            raise self._error

    def _work(self) -> None:
        try:
            while finished := self._next_finished():
                results = [rollouts.result() for rollouts in finished]
                # Outside the lock, since a judge takes its time.
                groups = self._maker.score(
                    [outcome for outcomes, _ in results for outcome in outcomes],
                    [outcome for _, repeated in results for outcome in repeated],
                )
                with self._changed:
                    self._running.difference_update(finished)
                    self._scored += groups
                    self._places += sum(not group.replies for group in groups)
                    self._changed.notify_all()
        except BaseException as error:  # The training thread raises it.
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _next_finished(self) -> list[_Rollouts]:
        """Start groups whenever there is room, until some have finished or the run is over."""
        with self._changed:
            while not self._closed:
                while self._places > 0 and self._tries > 0:
                    self._places -= 1
                    self._tries -= 1
                    rollouts = self._agents.start(self._maker.draw(), lambda: None)
                    self._running.add(rollouts)
                    rollouts.add_done_callback(self._wake)
                if finished := [rollouts for rollouts in self._running if rollouts.done()]:
                    return finished
                self._changed.wait()
        return []

    def _wake(self, _: _Rollouts) -> None:
        with self._changed:
            self._changed.notify_all()
