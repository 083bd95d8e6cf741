"""A set of workers that replaces the ones that hang or die."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from art_train.rollout.messages import Ready, Setup
from art_train.rollout.process import WorkerProcess


class WorkerPool:
    def __init__(self, python: str, setup: Setup, size: int) -> None:
        self._python = python
        self._setup = setup
        self._size = size
        self._places = asyncio.Semaphore(size * setup.threads)
        self._workers: list[WorkerProcess] = []

    async def start(self) -> Ready:
        """Start one worker, to find out what the agent takes. The rest start when needed."""
        return await self._least_loaded().ready()

    @asynccontextmanager
    async def place(self) -> AsyncIterator[WorkerProcess]:
        """Wait for room for one rollout."""
        async with self._places:
            worker = self._least_loaded()
            worker.load += 1
            try:
                await worker.ready()
                yield worker
            finally:
                worker.load -= 1
                # A thread cannot be killed, so its process is, once the others in it are done.
                if worker.retired and not worker.load:
                    worker.kill()

    async def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            await worker.wait()

    def _least_loaded(self) -> WorkerProcess:
        self._workers = [worker for worker in self._workers if not worker.gone]
        healthy = [worker for worker in self._workers if not worker.retired]
        if len(healthy) < self._size and all(worker.load for worker in healthy):
            self._workers.append(WorkerProcess(self._python, self._setup))
            return self._workers[-1]
        return min(healthy, key=lambda worker: worker.load)
