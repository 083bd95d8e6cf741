"""One step of online training: roll out, judge, update, measure."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, pstdev
from typing import Any

from art_trace.trainer_api import new_id
from art_train.console import Console
from art_train.engines.contract import Engine
from art_train.learner.replies import SampledReply, sampled_replies
from art_train.learner.update import Learner
from art_train.logbook import Logbook
from art_train.rollout.agents import Agents
from art_train.rollout.runner import Assignment
from art_train.scenarios import Scenario
from art_train.scoring.verdicts import Judged, judge_for_training
from art_train.seeds import derive_seed
from art_train.settings import OnlineSettings


@dataclass(frozen=True)
class Stepper:
    settings: OnlineSettings
    agents: Agents
    engine: Engine
    learner: Learner
    logbook: Logbook
    console: Console

    def take(self, step: int, scenarios: Sequence[Scenario]) -> tuple[list[Judged], dict[str, Any]]:
        started = time.perf_counter()
        assignments = self._assignments(step, scenarios)
        with self.console.bar("rollouts", len(assignments), "rollout") as bar:
            outcomes, repeated = self.agents.run(assignments, bar.update)
        rolled_out = time.perf_counter()

        penalty = self.settings.error_penalty if self.settings.on_error == "penalize" else None
        judged = judge_for_training(outcomes, penalty)
        replies = self._replies(judged)
        self.logbook.rollouts(step, "train", judged, repeated)
        metrics = _rollout_metrics(judged, replies)
        if metrics["trained_rollouts"]:
            with self.engine.updating():
                metrics |= asdict(self.learner.update(replies))
        if metrics.get("recomputed_batches"):
            self.console.warn(
                f"Some calls are longer than --token-budget {self.settings.token_budget}, so their "
                "activations are recomputed to save memory. Raise it to go faster."
            )
        ended = time.perf_counter()
        return judged, metrics | {
            "seconds": ended - started,
            "rollout_seconds": rolled_out - started,
            "update_seconds": ended - rolled_out,
        }

    def _assignments(self, step: int, scenarios: Sequence[Scenario]) -> list[Assignment]:
        groups = [(new_id(), scenario) for scenario in scenarios]
        return [
            Assignment(
                scenario=scenario,
                group_id=group_id,
                temperature=self.settings.temperature,
                seed=derive_seed(self.settings.seed, step, group, rollout),
                metadata={"run": self.logbook.run, "step": step, "split": "train"},
            )
            for group, (group_id, scenario) in enumerate(groups)
            for rollout in range(self.settings.rollouts)
        ]

    def _replies(self, judged: Sequence[Judged]) -> list[SampledReply]:
        replies = []
        for item in judged:
            if item.advantage is None:
                continue
            own = [r for call in item.outcome.calls for r in sampled_replies(call, item.advantage)]
            if item.dropped is None and not any(map(self.learner.has_choices, own)):
                item.dropped = "all_tokens_forced"
            replies += own
        return replies


def _rollout_metrics(judged: Sequence[Judged], replies: Sequence[SampledReply]) -> dict[str, Any]:
    rewards = [item.reward for item in judged if item.reward is not None]
    trained = [item for item in judged if item.dropped is None]
    calls = [call for item in judged for call in item.outcome.calls]
    # The mean surprise of sampled tokens estimates entropy. Forced ones, at 0, would dilute it.
    surprises = [-logprob for call in calls for logprob in call.logprobs or [] if logprob]
    return {
        "reward_mean": fmean(rewards) if rewards else None,
        "reward_std": pstdev(rewards) if rewards else None,
        "entropy": fmean(surprises) if surprises else None,
        "rollouts": len(judged),
        "trained_rollouts": len(trained),
        "groups": len({item.outcome.group_id for item in judged}),
        "trained_groups": len({item.outcome.group_id for item in trained}),
        "sampled_tokens": sum(len(reply.token_ids) for reply in replies),
        "replies": len(calls),
        "cut_replies": sum(call.finish_reason == "length" for call in calls),
        "tokens_before_sharing": 0,
        "tokens_after_sharing": 0,
        "drops": dict(Counter(item.dropped for item in judged if item.dropped)),
        "failures": dict(Counter(i.outcome.failure for i in judged if i.outcome.failure)),
    }
