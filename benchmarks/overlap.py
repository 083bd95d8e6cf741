"""Trained groups a minute with and without --max-staleness, when tools take as long as updates."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from statistics import fmean, median
from typing import Any

import art_train
from art_trace import Store
from art_train.model.loading import load_tokenizer
from art_train.policy.template import ChatTemplate
from benchmarks import agents, machine
from benchmarks.report import Row, main
from benchmarks.workloads import Workload

_WORKLOAD = Workload(system=100, size=4)


def measure(model: str | None = None, steps: int = 8, rounds: int = 2) -> Iterator[Row]:
    model = model or machine.model()
    scenarios = agents.scenarios(ChatTemplate(load_tokenizer(model)), _WORKLOAD)
    update = _run(model, scenarios, steps=2)[-1]["update_seconds"]
    scenarios = [scenario | {"tool_seconds": update} for scenario in scenarios]
    runs = [
        [_run(model, scenarios, steps=steps, max_staleness=limit) for limit in (0, 2)]
        for _ in range(rounds)
    ]
    in_turn, ahead = zip(*([_groups_a_minute(run) for run in pair] for pair in runs), strict=True)
    stale = fmean(sum(step["groups"] - step["trained_groups"] for step in run) for _, run in runs)
    yield Row(
        "Trained groups a minute at --max-staleness 2",
        "times",
        [a / b for a, b in zip(ahead, in_turn, strict=True)],
        f"{median(ahead):.1f} against {median(in_turn):.1f}; tools take {update:.1f} s; "
        f"{stale:.1f} groups a run too old",
        at_least=1.5,
    )


def _run(model: str, scenarios: list[dict[str, Any]], **options: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as store:
        art_train.online(
            agents.two_turns,
            scenarios=scenarios,
            reward=agents.arbitrary_reward,
            model=model,
            store=store,
            groups=_WORKLOAD.groups,
            rollouts=_WORKLOAD.size,
            lr=1e-6,
            **options,
        )
        return Store(store).sql("SELECT *, epoch(created_at) AS ended FROM steps ORDER BY step")


def _groups_a_minute(steps: list[dict[str, Any]]) -> float:
    """From the first rollout to the last checkpoint, so filling the pipeline counts too."""
    seconds = steps[-1]["ended"] - steps[0]["ended"] + steps[0]["seconds"]
    return 60 * sum(step["trained_groups"] for step in steps) / seconds


if __name__ == "__main__":
    main(measure, __doc__)
