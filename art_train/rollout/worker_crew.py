"""Performing rollouts in this machine's worker processes."""

from __future__ import annotations

import asyncio
from contextlib import nullcontext, suppress
from dataclasses import replace

from art_train.rollout.crew import Admission, Ending
from art_train.rollout.messages import Ready, Run, Score, Setup
from art_train.rollout.pool import WorkerPool

_ISOLATED_WORKERS = 4


class WorkerCrew:
    def __init__(self, setup: Setup, *, python: str, workers: int, timeout: float) -> None:
        self._timeout = timeout
        self._shared = WorkerPool(python, setup, workers)
        self._isolated = WorkerPool(python, replace(setup, threads=1), _ISOLATED_WORKERS)

    async def start(self) -> Ready:
        return await self._shared.start()

    async def perform(self, run: Run, admission: Admission, *, alone: bool) -> Ending:
        return await self._work(run, alone, self._timeout, admission)

    async def close(self) -> None:
        await asyncio.gather(self._shared.close(), self._isolated.close())

    async def _work(
        self, task: Run | Score, alone: bool, timeout: float, admission: Admission | None = None
    ) -> Ending:
        async with (self._isolated if alone else self._shared).place() as worker:
            with admission or nullcontext():
                job = worker.start(task)
                try:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(job.over.wait(), timeout)
                finally:
                    # One that was cancelled goes on in its thread too, and would delay the next.
                    worker.retired |= job.scored is None
            death = worker.exit_description
            blame_unclear = job.scored is None and job.had_company and bool(death or worker.frozen)
        return Ending(job.finished, job.scored, death, blame_unclear)
