"""Performing rollouts on a cluster's actors, and replacing the actors that are lost."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import ray

from art_trace import ArtError
from art_trace.trainer_api import Inbox
from art_train.cluster import actors
from art_train.cluster.actors import INSTALL_EVERYWHERE, STARTS_IN_A_ROW, ActorLost, no_room
from art_train.cluster.code import portable
from art_train.cluster.host_link import HostLink
from art_train.rollout.crew import Admission, CrewPlan, Ending, default_workers
from art_train.rollout.gateway import Gateway
from art_train.rollout.messages import Ready, Run


class ClusterCrew:
    def __init__(
        self,
        plan: CrewPlan,
        gateway: Gateway,
        store: Path,
        workers: int | None,
        warn: Callable[[str], None],
    ) -> None:
        self._plan = replace(plan, agent=portable(plan.agent), reward=portable(plan.reward))
        self._gateway = gateway
        self._inbox = Inbox(store)
        self._size = workers or _default_size()
        self._warn = warn
        self._keepers: list[asyncio.Task[None]] = []
        self._serving: list[HostLink] = []
        self._placed = 0
        self._places = asyncio.Semaphore(0)
        """At least the room that there is. A lost actor's share is discarded as it turns up."""
        self._agent: Ready | None = None
        self._failure: Exception | None = None
        self._has_news = asyncio.Event()

    async def start(self) -> Ready:
        """Return once one actor has imported the agent. The others take rollouts as they follow."""
        self._keepers = [asyncio.create_task(self._keep()) for _ in range(self._size)]
        self._keepers.append(asyncio.create_task(self._watch_for_room()))
        await self._has_news.wait()
        if self._failure is not None:
            raise self._failure
        assert self._agent is not None
        return self._agent

    async def perform(self, run: Run, admission: Admission, *, alone: bool) -> Ending:
        while True:
            await self._places.acquire()
            if self._failure is not None:
                self._places.release()
                raise self._failure
            host = min(self._serving, key=lambda host: host.load, default=None)
            if host is not None and host.load < self._plan.threads:
                break
        try:
            with admission:
                return await host.perform(run, alone)
        finally:
            self._places.release()

    async def close(self) -> None:
        self._fail(ArtError("The run is over."))
        await asyncio.gather(*(host.stop() for host in self._serving))
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def _keep(self) -> None:
        """Keep one actor going."""
        failed_starts = 0
        while self._failure is None:
            host = HostLink(self._gateway, self._inbox, self._warn)
            failed_starts += 1
            try:
                await host.placed()
                self._placed += 1
                try:
                    self._agent = await host.start(self._plan)
                    failed_starts = 0
                    await self._serve(host)
                finally:
                    self._placed -= 1
            except ActorLost as loss:
                if failed_starts == STARTS_IN_A_ROW:
                    self._fail(ArtError(f"A worker did not start: {loss}\n{INSTALL_EVERYWHERE}"))
                elif not failed_starts:
                    self._warn(f"A worker was lost, so its rollouts run again elsewhere: {loss}")
            except Exception as error:  # Whoever waits for a rollout raises it.
                self._fail(error)
            finally:
                host.close()

    async def _serve(self, host: HostLink) -> None:
        self._serving.append(host)
        self._has_news.set()
        for _ in range(self._plan.threads):
            self._places.release()
        try:
            await host.serve()
        finally:
            self._serving.remove(host)

    async def _watch_for_room(self) -> None:
        """Some of the workers are enough to go on with. None, for long, is an error."""
        tick, with_none, was_short = actors.SLOW_PLACEMENT_SECONDS, 0.0, False
        while True:
            await asyncio.sleep(tick)
            if self._placed < self._size and not was_short:
                self._warn(no_room(f"{self._size - self._placed} of {self._size} workers"))
            was_short = self._placed < self._size
            with_none = 0.0 if self._placed else with_none + tick
            if with_none >= actors.PLACEMENT_SECONDS:
                self._fail(ArtError(f"{no_room('any worker')} Each needs a CPU, so add nodes."))

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._has_news.set()
        self._places.release()


def _default_size() -> int:
    cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    return sum(default_workers(count) for count in cores if count) or 1
