"""Running rollouts to an outcome: deadlines, dead workers, and which replies count."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from art_trace import ArtError
from art_trace.trainer_api import new_id
from art_train.rollout.gateway import Gateway, Ledger
from art_train.rollout.messages import Ready, Run, Score, Setup
from art_train.rollout.outcome import Outcome
from art_train.rollout.pool import WorkerPool
from art_train.rollout.process import Job

_ISOLATED_WORKERS = 4


@dataclass(frozen=True, kw_only=True)
class Assignment:
    scenario: dict[str, Any]
    group_id: str
    temperature: float
    seed: int
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Ending:
    job: Job
    death: str = ""
    """How its worker ended, if it did."""
    blame_unclear: bool = False


class RolloutRunner:
    def __init__(
        self, gateway: Gateway, setup: Setup, *, python: str, workers: int, timeout: float
    ) -> None:
        self._gateway = gateway
        self._policy_names = setup.policy
        self._timeout = timeout
        self._shared = WorkerPool(python, setup, workers)
        self._isolated = WorkerPool(python, replace(setup, threads=1), _ISOLATED_WORKERS)
        self._name = ""
        self._attempts: set[asyncio.Task[Outcome]] = set()

    async def start(self) -> Ready:
        agent = await self._shared.start()
        self._name = agent.name
        return agent

    async def run(
        self, assignments: Sequence[Assignment], on_done: Callable[[], object]
    ) -> tuple[list[Outcome], list[Outcome]]:
        """Return each assignment's outcome, and the attempts that had to be made again."""
        repeated: list[Outcome] = []

        async def settle(assignment: Assignment) -> Outcome:
            outcome, blame_unclear = await self._attempt(assignment, self._shared)
            if blame_unclear:
                repeated.append(outcome)
                outcome, _ = await self._attempt(assignment, self._isolated)
            on_done()
            return outcome

        tasks = [asyncio.create_task(settle(assignment)) for assignment in assignments]
        self._attempts.update(tasks)
        for task in tasks:
            task.add_done_callback(self._attempts.discard)
        try:
            return await asyncio.gather(*tasks), repeated
        finally:
            for task in tasks:
                task.cancel()

    async def close(self) -> None:
        # Cancelled attempts still have processes to kill, and records to write.
        for task in self._attempts:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*self._attempts, return_exceptions=True)
        await asyncio.gather(self._shared.close(), self._isolated.close())

    async def _attempt(self, assignment: Assignment, pool: WorkerPool) -> tuple[Outcome, bool]:
        run = Run(
            id=new_id(),
            group_id=assignment.group_id,
            name=self._name,
            scenario=assignment.scenario,
            metadata=assignment.metadata,
        )
        ledger = Ledger(assignment.temperature, assignment.seed)
        ending = await self._perform(run, ledger, pool)
        if self._gateway.fatal is not None:
            raise self._gateway.fatal
        if (scored := ending.job.scored) is not None and scored.fatal:
            raise ArtError(scored.problem)
        return self._outcome(run, ending.job, ledger, ending.death), ending.blame_unclear

    async def _perform(self, run: Run, ledger: Ledger, pool: WorkerPool) -> Ending:
        return await self._work(run, pool, self._timeout, self._gateway.admitting(run.id, ledger))

    async def _work(
        self,
        task: Run | Score,
        pool: WorkerPool,
        timeout: float,
        admission: AbstractContextManager[None] | None = None,
    ) -> Ending:
        async with pool.place() as worker:
            with admission or nullcontext():
                job = worker.start(task)
                with suppress(TimeoutError):
                    await asyncio.wait_for(job.over.wait(), timeout)
            worker.retired |= job.scored is None
            death = worker.exit_description
            blame_unclear = job.scored is None and job.had_company and bool(death or worker.frozen)
        return Ending(job, death, blame_unclear)

    def _outcome(self, run: Run, job: Job, ledger: Ledger, death: str) -> Outcome:
        finished, scored = job.finished, job.scored
        # Only the agent's side knows of a reply that was sent but never read.
        seen = finished.call_statuses if finished else {}
        outcome = Outcome(
            trajectory_id=run.id,
            group_id=run.group_id,
            calls=[
                call
                for call in ledger.calls
                if call.status in ("ok", "superseded")
                and call.finish_reason is not None
                and seen.get(call.id, call.status) == "ok"
            ],
            called_a_model=bool(ledger.calls or seen),
            interrupted=finished is None,
        )
        lost = f"its worker {death}" if death else f"it passed --timeout {self._timeout:g}"
        if finished is None:
            outcome.failure = "worker_died" if death else "timeout"
            outcome.detail = f"The agent did not finish: {lost}."
        elif finished.status == "discarded":
            outcome.exclusion, outcome.detail = "discarded", finished.error
        elif finished.status == "error":
            outcome.failure = "context_overflow" if ledger.overflowed else "agent_error"
            outcome.detail = finished.error
        elif scored is None:
            outcome.detail = f"The reward function did not finish: {lost}."
        elif finished.models and not ledger.calls:
            outcome.detail = self._describe_missed_policy(finished.models)
        else:
            outcome.detail = scored.problem
        if scored is not None:
            outcome.reward, outcome.reward_source = scored.reward, scored.source
        if ledger.faults:
            outcome.exclusion, outcome.detail = "engine_fault", ledger.faults[-1].error
        return outcome

    def _describe_missed_policy(self, models: list[str]) -> str:
        called = f"The agent called {', '.join(map(repr, models))}"
        if self._policy_names and not set(models) & set(self._policy_names):
            return f"{called}, but --policy names {', '.join(map(repr, self._policy_names))}."
        return f"{called}, but not in a way that the policy answers."
