"""Running rollouts to an outcome: what is tried again, who is to blame, and which replies count."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from art_trace import ArtError
from art_trace.trainer_api import new_id
from art_train.rollout.crew import Crew, CrewPlan, Ending
from art_train.rollout.gateway import Gateway, Ledger
from art_train.rollout.messages import Ready, Run
from art_train.rollout.outcome import Outcome

_MOST_LOSSES = 3
"""A rollout that loses this many nodes may be what brings them down."""


@dataclass(frozen=True, kw_only=True)
class Assignment:
    scenario: dict[str, Any]
    group_id: str
    temperature: float
    seed: int
    metadata: dict[str, Any]


class RolloutRunner:
    def __init__(self, gateway: Gateway, crew: Crew, plan: CrewPlan) -> None:
        self._gateway = gateway
        self._crew = crew
        self._policy_names = plan.policy
        self._timeout = plan.timeout
        self._name = ""
        self._attempts: set[asyncio.Task[Outcome]] = set()

    async def start(self) -> Ready:
        agent = await self._crew.start()
        self._name = agent.name
        return agent

    async def run(
        self, assignments: Sequence[Assignment], on_done: Callable[[], object]
    ) -> tuple[list[Outcome], list[Outcome]]:
        """Return each assignment's outcome, and the attempts that had to be made again."""
        repeated: list[Outcome] = []

        async def settle(assignment: Assignment) -> Outcome:
            alone, losses = False, 0
            while True:
                outcome, ending = await self._attempt(assignment, alone)
                losses += ending.lost
                if ending.blame_unclear and not alone:
                    alone = True
                elif not ending.lost or losses == _MOST_LOSSES:
                    break
                repeated.append(outcome)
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
        await self._crew.close()

    async def _attempt(self, assignment: Assignment, alone: bool) -> tuple[Outcome, Ending]:
        run = Run(
            id=new_id(),
            group_id=assignment.group_id,
            name=self._name,
            scenario=assignment.scenario,
            metadata=assignment.metadata,
        )
        ledger = Ledger(assignment.temperature, assignment.seed, run.group_id)
        ending = await self._crew.perform(run, self._gateway.admitting(run.id, ledger), alone=alone)
        if self._gateway.fatal is not None:
            raise self._gateway.fatal
        if ending.scored is not None and ending.scored.fatal:
            raise ArtError(ending.scored.problem)
        return self._outcome(run, ending, ledger), ending

    def _outcome(self, run: Run, ending: Ending, ledger: Ledger) -> Outcome:
        finished, scored, death = ending.finished, ending.scored, ending.death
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
        if ending.lost:
            outcome.exclusion, outcome.detail = "engine_fault", "Its worker's node was lost."
        elif finished is None:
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
