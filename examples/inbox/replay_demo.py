"""Record a teacher, score the traces, train on them without the agent, and evaluate.

The teacher is scripted and often wrong (see teacher.py). Its traces have no token ids or logprobs,
just like those of a hosted model.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import task
import teacher
from results import accuracy, evaluated

import art_trace as art
import art_train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = 90
ATTEMPTS = 4


def record(seed):
    """Run the agent as it runs in production. Attempts at one question form a group."""
    with teacher.serving(seed) as url:
        os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="unused")
        from agent import answer

        for scenario in task.TRAINING[:QUESTIONS] * ATTEMPTS:
            answer(scenario["question"])


def held_out_accuracy(**policy):
    agent = f"{Path(__file__).with_name('agent.py')}:answer"
    result = art_train.evaluate(agent, scenarios=task.HELD_OUT, reward=task.score, **policy)
    return accuracy(evaluated(result["name"], step=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=["sft", "grpo"], default="sft")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    just_recorded = f"epoch(started_at) >= {time.time()}"
    record(options.seed)
    print(f"Scored {art_train.score(reward=task.score, where=just_recorded)['scored']} traces.")
    result = art_train.replay(
        model=MODEL, method=options.method, where=just_recorded, seed=options.seed
    )
    before, after = held_out_accuracy(model=MODEL), held_out_accuracy(run=result["run"])
    print(
        f"\nHeld-out accuracy: {before:.0%} → {after:.0%} on {len(task.HELD_OUT)} questions about "
        f"unseen topics, after {result['seconds']:.0f} seconds of {options.method}."
    )
    print(f"Adapter: {result['adapter']}")


if __name__ == "__main__":
    try:
        main()
    except art.ArtError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
