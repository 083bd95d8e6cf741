"""Writing the trainer's side of the story to the store."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from art_trace import ArtError
from art_trace.trainer_api import Reward, Step, Verdict, journal_for
from art_train.console import Console
from art_train.rollout.outcome import Outcome
from art_train.scoring.verdicts import Judged

Split = Literal["train", "eval"]


class Logbook:
    def __init__(self, store: Path, run: str, console: Console) -> None:
        self.run = run
        self._journal = journal_for(store)
        self._console = console

    def rollouts(
        self, step: int, split: Split, judged: Sequence[Judged], repeated: Sequence[Outcome]
    ) -> None:
        records: list[Reward | Verdict] = []
        for item in [*judged, *(Judged(outcome, dropped="repeated") for outcome in repeated)]:
            outcome = item.outcome
            verdict = Verdict(
                trajectory_id=outcome.trajectory_id,
                run=self.run,
                step=step,
                split=split,
                reward=item.reward,
                advantage=item.advantage,
                dropped=item.dropped,
            )
            if item.dropped in ("repeated", "engine_fault"):
                verdict.status, verdict.error = "discarded", outcome.detail
            elif outcome.interrupted:
                verdict.status, verdict.error = "error", outcome.detail
            records.append(verdict)
            if outcome.reward is not None:
                source = outcome.reward_source
                records.append(
                    Reward(trajectory_id=outcome.trajectory_id, value=outcome.reward, source=source)
                )
        self._append(records)
        for item in judged:
            if item.complaint:
                self._console.warn(item.complaint)
        if repeated:
            self._console.warn(
                "A worker died or froze, so each of its rollouts was run again in one of its own."
            )

    def step(self, step: int, metrics: dict[str, Any]) -> None:
        self._append([Step(run=self.run, step=step, metrics=metrics)])

    def _append(self, records: Sequence[Reward | Verdict | Step]) -> None:
        try:
            self._journal.append(*records)
        except ArtError as error:  # Training needs nothing from the store.
            self._console.warn(f"Not recorded: {error}")
