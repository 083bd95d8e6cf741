"""One step of online training: roll out, score, update, measure."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from art_trace.trainer_api import new_id
from art_train.engines.contract import Engine
from art_train.learner.replies import SampledReply, sampled_replies
from art_train.rollout.agents import Agents
from art_train.rollout.runner import Assignment
from art_train.runs.metrics import batch_metrics, entropy
from art_train.runs.session import Session
from art_train.scenarios import Scenario
from art_train.scoring.judge import Judge
from art_train.scoring.online_judging import judge_outcomes
from art_train.scoring.verdicts import Judged, judge_for_training
from art_train.seeds import derive_seed
from art_train.settings import OnlineSettings


@dataclass(frozen=True)
class Stepper:
    settings: OnlineSettings
    session: Session
    agents: Agents
    engine: Engine
    judge: Judge | None

    def take(self, step: int, scenarios: Sequence[Scenario]) -> tuple[list[Judged], dict[str, Any]]:
        started = time.perf_counter()
        assignments = self._assignments(step, scenarios)
        with self.session.console.bar("rollouts", len(assignments), "rollout") as bar:
            outcomes, repeated = self.agents.run(assignments, bar.update)
        rolled_out = time.perf_counter()
        if self.judge is not None:
            judge_outcomes(self.judge, outcomes)
        judged = judge_for_training(outcomes, self.settings.penalty)
        replies = self._replies(judged)
        attempts = self.session.logbook.rollouts(judged, repeated)
        metrics = batch_metrics(judged) | {"entropy": entropy(judged)}
        scored = time.perf_counter()
        if replies:
            with self.engine.updating():
                metrics |= self.session.update(replies)
        ended = time.perf_counter()
        return attempts, metrics | {
            "seconds": ended - started,
            "rollout_seconds": rolled_out - started,
            "update_seconds": ended - scored,
        }

    def _assignments(self, step: int, scenarios: Sequence[Scenario]) -> list[Assignment]:
        groups = [(new_id(), scenario) for scenario in scenarios]
        return [
            Assignment(
                scenario=scenario,
                group_id=group_id,
                temperature=self.settings.temperature,
                seed=derive_seed(self.settings.seed, step, group, rollout),
                metadata={"run": self.session.folder.name, "step": step, "split": "train"},
            )
            for group, (group_id, scenario) in enumerate(groups)
            for rollout in range(self.settings.rollouts)
        ]

    def _replies(self, judged: Sequence[Judged]) -> list[SampledReply]:
        replies = []
        for item in judged:
            if item.dropped is not None or item.advantage is None:
                continue
            own = [r for call in item.outcome.calls for r in sampled_replies(call, item.advantage)]
            if any(map(self.session.learner.has_choices, own)):
                replies += own
            else:
                item.dropped = "all_tokens_forced"
        return replies
