"""Scoring with the user's reward function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from art_trace import Trajectory, untraced
from art_trace.trainer_api import BadReward, checked_reward, function_name
from art_train.rollout.functions import describe
from art_train.rollout.messages import Scored


def score(
    function: Callable[[Trajectory], Any], trajectory: Trajectory, resolve: Callable[[Any], Any]
) -> Scored:
    """`resolve` waits for the result of an async function."""
    name = function_name(function)
    scored = Scored(id=trajectory.id, reward=None, source=name)
    try:
        with untraced():
            value = resolve(function(trajectory))
        scored.reward = checked_reward(value, f"The reward function {name}")
    except BadReward as error:
        scored.problem, scored.fatal = str(error), error.fatal
    except BaseException as error:
        scored.problem = f"The reward function {name} raised {describe(error)}"
    if scored.reward is None and scored.problem is None:
        scored.problem = f"The reward function {name} returned None."
    return scored
