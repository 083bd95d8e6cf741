"""Giving a step's fresh rollouts the judge's scores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from art_trace import Trajectory
from art_train.rollout.outcome import Outcome
from art_train.scoring.judge import Judge


def judge_outcomes(judge: Judge, outcomes: Sequence[Outcome]) -> None:
    groups: defaultdict[str, list[Trajectory]] = defaultdict(list)
    by_id = {outcome.trajectory_id: outcome for outcome in outcomes}
    for outcome in outcomes:
        outcome.reward = None  # The agent's own rewards are on another scale.
        if outcome.calls and not outcome.failure and not outcome.exclusion:
            groups[outcome.group_id].append(
                Trajectory(id=outcome.trajectory_id, calls=outcome.calls)
            )
    for (alone,) in (group for group in groups.values() if len(group) == 1):
        outcome = by_id[alone.id]
        outcome.reward, outcome.reward_source = 1.0, judge.source + alone.id[:12]
        outcome.reward_reason = "It was the only rollout of its group to finish."
    comparable = [group for group in groups.values() if len(group) > 1]
    for rewards in judge.judge_all(comparable, keep=lambda _: None):
        for reward in rewards:
            outcome = by_id[reward.trajectory_id]
            outcome.reward, outcome.reward_source = reward.value, reward.source
            outcome.reward_reason = reward.reason
            outcome.detail = reward.reason if reward.value is None else None
