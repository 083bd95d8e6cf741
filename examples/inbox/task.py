"""The questions to ask about the inbox, and the reward for an attempt at one."""

import random

from inbox import INBOX

HELD_OUT_TOPICS = 20
QUESTIONS = {
    "day": "What day is the {} meeting?",
    "room": "Which room is the {} meeting in?",
    "host": "Who is the host of the {} meeting?",
}


def _scenarios(emails):
    return [
        {"question": text.format(email.topic), "email": str(email), "answer": getattr(email, fact)}
        for email in emails
        for fact, text in QUESTIONS.items()
    ]


_shuffled = random.Random(0).sample(INBOX, len(INBOX))
HELD_OUT = _scenarios(_shuffled[:HELD_OUT_TOPICS])
TRAINING = _scenarios(_shuffled[HELD_OUT_TOPICS:])
TRUTH = {scenario["question"]: scenario for scenario in TRAINING + HELD_OUT}


def score(t) -> float:
    """1 for the right answer from the right email. A lucky guess earns nothing.

    Finding the email earns a little on its own. The untrained model hardly ever gets both turns
    right, and a group whose rollouts all score 0 teaches nothing.
    """
    truth = TRUTH[t.input["question"]]
    if not any(m["role"] == "tool" and m["content"] == truth["email"] for m in t.messages):
        return 0.0
    return 1.0 if t.output.lower() == truth["answer"].lower() else 0.25
