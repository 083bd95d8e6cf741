"""Writing the trainer's side of the story to the store."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from art_trace import ArtError
from art_trace.trainer_api import Reward, Step, Verdict, journal_for
from art_train.console import Console
from art_train.rollout.outcome import Outcome
from art_train.scoring.verdicts import Judged


class Logbook:
    def __init__(self, store: Path, run: str, console: Console) -> None:
        self.run = run
        self._journal = journal_for(store)
        self._console = console

    def rollouts(self, judged: Sequence[Judged], repeated: Sequence[Outcome]) -> list[Judged]:
        """Store fresh rollouts' rewards and tell their troubles. Return all that need a verdict."""
        self.append(
            [
                Reward(
                    trajectory_id=outcome.trajectory_id,
                    value=outcome.reward,
                    source=outcome.reward_source,
                    reason=outcome.reward_reason,
                )
                for outcome in (item.outcome for item in judged)
                if outcome.reward is not None or outcome.reward_reason
            ]
        )
        for item in judged:
            if item.complaint:
                self._console.warn(item.complaint)
        if any(outcome.exclusion is None for outcome in repeated):  # A lost node has been told of.
            self._console.warn(
                "A worker died or froze, so each of its rollouts was run again in one of its own."
            )
        return [*judged, *(Judged(outcome, dropped="repeated") for outcome in repeated)]

    def verdicts(
        self, step: int, split: Literal["train", "eval"], judged: Sequence[Judged]
    ) -> list[Verdict]:
        verdicts = []
        for item in judged:
            verdict = Verdict(
                trajectory_id=item.outcome.trajectory_id,
                run=self.run,
                step=step,
                split=split,
                reward=item.reward,
                advantage=item.advantage,
                dropped=item.dropped,
            )
            if item.dropped in ("repeated", "engine_fault"):
                verdict.status, verdict.error = "discarded", item.outcome.detail
            elif item.outcome.interrupted:
                verdict.status, verdict.error = "error", item.outcome.detail
            verdicts.append(verdict)
        return verdicts

    def append(self, records: Sequence[Reward | Verdict | Step]) -> None:
        try:
            self._journal.append(*records)
        except ArtError as error:  # Training needs nothing from the store.
            self._console.warn(f"Not recorded: {error}")
