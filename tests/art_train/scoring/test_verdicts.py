import pytest

from art_trace import Call
from art_train.rollout.outcome import Outcome
from art_train.scoring.verdicts import judge_for_evaluation, judge_for_training


def outcome(reward=None, group="g", calls=1, **fields):
    made = [Call() for _ in range(calls)]
    return Outcome(trajectory_id="t", group_id=group, reward=reward, calls=made, **fields)


def judged(*outcomes, penalty=1.0):
    items = judge_for_training(outcomes, penalty)
    return [(i.reward, i.advantage and round(i.advantage, 3), i.dropped) for i in items]


def test_uneven_groups_are_compared_by_id_and_equal_rewards_give_nothing():
    rewards = {"a": [0, 1, 0, 1], "b": [5.0] * 3, "c": [2, 2, 2, 6]}
    interleaved = [outcome(r[n], g) for n in range(4) for g, r in rewards.items() if n < len(r)]
    advantages = {group: [] for group in rewards}
    for item in judge_for_training(interleaved, 1.0):
        advantages[item.outcome.group_id].append(item.advantage)
        assert item.dropped == ("equal_rewards" if item.outcome.group_id == "b" else None)
    assert advantages["a"] == pytest.approx([x * 0.5 / 0.5001 for x in (-1, 1, -1, 1)])
    assert advantages["b"] == [0, 0, 0]
    assert advantages["c"] == pytest.approx([x / (3**0.5 + 1e-4) for x in (-1, -1, -1, 3)])


def test_equal_rewards_that_floats_cannot_average_exactly():
    assert judged(*[outcome(0.1)] * 3) == [(0.1, 0, "equal_rewards")] * 3


def test_a_rollout_that_forks_counts_once_in_the_baseline():
    assert judged(outcome(1, calls=3), outcome(0)) == [(1, 1, None), (0, -1, None)]


def test_a_failure_lands_below_the_lowest_unless_it_has_its_own_reward():
    failed = outcome(failure="timeout"), outcome(7, failure="agent_error")
    assert [row[0] for row in judged(outcome(5), *failed, penalty=0.5)] == [5, 4.5, 7]


def test_failures_can_be_dropped_instead():
    assert judged(outcome(5), outcome(failure="timeout"), penalty=None) == [
        (5, 0, "singleton_group"),
        (None, None, "timeout"),
    ]


def test_a_group_of_failures_has_nothing_to_compare():
    both = outcome(failure="timeout"), outcome(failure="agent_error")
    assert judged(*both) == [(None, None, "timeout"), (None, None, "agent_error")]


@pytest.mark.parametrize(
    ("odd_one", "reason"),
    [
        (outcome(9, exclusion="discarded"), "discarded"),
        (outcome(9, exclusion="engine_fault", failure="agent_error"), "engine_fault"),
        (outcome(9, calls=0), "no_model_call"),
        (outcome(9, calls=0, called_a_model=True), "no_policy_reply"),
        (outcome(calls=0, failure="context_overflow"), "context_overflow"),
        (outcome(), "unscored"),
    ],
)
def test_what_is_dropped_leaves_the_baseline_too(odd_one, reason):
    assert judged(outcome(1), outcome(0), odd_one) == [
        (1, 1, None),
        (0, -1, None),
        (None, None, reason),
    ]


def test_evaluation_counts_failures_as_zero_and_leaves_out_our_faults():
    assert judge_for_evaluation(outcome(1, failure="agent_error")).reward == 0
    assert judge_for_evaluation(outcome(1, exclusion="engine_fault")).reward is None
    assert judge_for_evaluation(outcome()).dropped == "unscored"
