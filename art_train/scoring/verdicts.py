"""The failure rules: which rollouts count, with what reward, and why the others do not."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from art_train.learner.advantages import group_advantages
from art_train.rollout.outcome import Outcome

_EXPLANATIONS = {
    "no_model_call": "The agent made no model call. Calls are seen at httpx2, httpx, requests and "
    "aiohttp, in the agent's process.",
    "no_policy_reply": "The agent read no reply from the policy to its end.",
    "unscored": "Nothing gave a reward. Pass --reward MOD:FN, or call art.reward() in the agent.",
}


@dataclass
class Judged:
    outcome: Outcome
    reward: float | None = None
    """None if it is out of the baseline."""
    advantage: float | None = None
    dropped: str | None = None

    @property
    def complaint(self) -> str | None:
        """What the user should hear about it, if anything."""
        reason = (
            self.outcome.exclusion
            or self.outcome.failure
            or without_a_reply(self.outcome)
            or self.dropped
            or ""
        )
        detail = self.outcome.detail or _EXPLANATIONS.get(reason)
        return f"{reason or 'note'}: {detail}" if detail else None


def judge_for_training(outcomes: Sequence[Outcome], error_penalty: float | None) -> list[Judged]:
    """`error_penalty` is None to drop failed rollouts that have no reward of their own."""
    judged = [Judged(outcome) for outcome in outcomes]
    groups: defaultdict[str, list[Judged]] = defaultdict(list)
    for item in judged:
        item.dropped = _why_it_cannot_train(item.outcome, error_penalty)
        if item.dropped is None:
            item.reward = item.outcome.reward
            groups[item.outcome.group_id].append(item)
    for group in groups.values():
        _compare(group, error_penalty)
    return judged


def judge_for_imitation(outcomes: Sequence[Outcome], min_reward: float | None) -> list[Judged]:
    """Keep the best of each group if it reaches `min_reward`; with None, all that finished."""
    judged = [Judged(outcome, reward=outcome.reward) for outcome in outcomes]
    best: defaultdict[str, float] = defaultdict(lambda: -math.inf)
    for item in judged:
        outcome = item.outcome
        item.dropped = outcome.exclusion or without_a_reply(outcome) or outcome.failure
        if item.dropped is None and item.reward is not None:
            best[outcome.group_id] = max(best[outcome.group_id], item.reward)
    for item in judged:
        if item.dropped is not None or min_reward is None:
            continue
        if item.reward is None:
            item.dropped = "unscored"
        elif item.reward < best[item.outcome.group_id]:
            item.dropped = "not_best"
        elif item.reward < min_reward:
            item.dropped = "below_threshold"
    return judged


def judge_for_evaluation(outcome: Outcome) -> Judged:
    if outcome.exclusion is not None:
        return Judged(outcome, dropped=outcome.exclusion)
    if outcome.failure is not None:
        return Judged(outcome, reward=0.0)
    if outcome.reward is None:
        return Judged(outcome, dropped="unscored")
    return Judged(outcome, reward=outcome.reward)


def without_a_reply(outcome: Outcome) -> str | None:
    if outcome.calls:
        return None
    return outcome.failure or ("no_policy_reply" if outcome.called_a_model else "no_model_call")


def _why_it_cannot_train(outcome: Outcome, error_penalty: float | None) -> str | None:
    # With no reply, nothing that happened was the model's doing, so it is no baseline either.
    if reason := outcome.exclusion or without_a_reply(outcome):
        return reason
    if outcome.reward is not None:
        return None
    if outcome.failure is None:
        return "unscored"
    return outcome.failure if error_penalty is None else None


def _compare(group: list[Judged], error_penalty: float | None) -> None:
    earned = [item.reward for item in group if item.reward is not None]
    if not earned:
        for item in group:
            item.dropped = item.outcome.failure
        return
    penalty = min(earned) - (error_penalty or 0.0)
    rewards = [penalty if item.reward is None else item.reward for item in group]
    for item, reward, advantage in zip(group, rewards, group_advantages(rewards), strict=True):
        item.reward, item.advantage = reward, advantage
        if len(set(rewards)) == 1:
            item.dropped = "singleton_group" if len(group) == 1 else "equal_rewards"
