"""The rollouts that both sides train on, as token ids. It needs only the standard library."""

from __future__ import annotations

import random
from dataclasses import dataclass

TASK, REPLY, RESULT = 30, 16, 40
LORA_RANK, LORA_ALPHA = 8, 32


@dataclass(frozen=True)
class Rollout:
    prompt: list[int]
    replies: list[list[int]]
    results: list[list[int]]
    """The tool's, one between each two replies."""
    advantage: float

    def calls(self) -> list[tuple[list[int], list[int]]]:
        """Each call's prompt and reply."""
        calls, history = [], self.prompt
        for reply, result in zip(self.replies, [*self.results, []], strict=True):
            calls.append((history, reply))
            history = history + reply + result
        return calls

    def merged(self) -> tuple[list[int], list[int]]:
        """All that follows the prompt as one completion, and which of its tokens were sampled."""
        completion, sampled = [], []
        for reply, result in zip(self.replies, [*self.results, []], strict=True):
            completion += reply + result
            sampled += [1] * len(reply) + [0] * len(result)
        return completion, sampled


@dataclass(frozen=True)
class Workload:
    system: int = 400
    shared: bool = True
    groups: int = 2
    size: int = 8
    turns: int = 2

    def rollouts(self) -> list[Rollout]:
        generator = random.Random(0)

        def text(length: int) -> list[int]:
            return [generator.randrange(100, 20_000) for _ in range(length)]

        system, rollouts = text(self.system), []
        for _ in range(self.groups):
            task = text(TASK)
            rollouts += [
                Rollout(
                    prompt=(system if self.shared else text(self.system)) + task,
                    replies=[text(REPLY) for _ in range(self.turns)],
                    results=[text(RESULT) for _ in range(self.turns - 1)],
                    advantage=(-1.0) ** index,
                )
                for index in range(self.size)
            ]
        return rollouts


WORKLOADS = {
    "short": Workload(),
    "long": Workload(system=2000),
    "unshared": Workload(shared=False),
    "10 times the rollouts": Workload(groups=20),
    "10 times the turns": Workload(turns=20),
    "32 shared prompts": Workload(groups=4),
    "32 distinct prompts": Workload(shared=False, groups=4),
    "warm-up": Workload(system=40, groups=1, size=4),
}
