"""Train an existing agent with GRPO. Importing this package loads nothing heavy."""

from art_train.api import evaluate, online, replay, score

__all__ = ["evaluate", "online", "replay", "score"]
