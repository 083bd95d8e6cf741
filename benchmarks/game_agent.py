"""An ordinary agent for TextWorldExpress's games, and a script that plays them imperfectly."""

from __future__ import annotations

import functools
import json
import random
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import openai
from textworld_express import TextWorldExpressEnv

PARAMETERS = {
    "twc": "numLocations=1,numItemsToPutAway=1,includeDoors=0,limitInventorySize=0",
    "arithmetic": "",
}
MAX_TURNS = {"twc": 6, "arithmetic": 8}
LISTS_ACTIONS = {"twc": True, "arithmetic": False}
"""Arithmetic has dozens of actions a turn, which would dwarf the rest. The schema has them all."""
MODEL = "player"

_NOT_OFFERED = {"look around", "inventory"}
"""They change nothing, and the conversation holds what they would show."""
_LONGEST_PLAN = 4
_lock = threading.Lock()

Request = dict[str, Any]


class State(NamedTuple):
    task: str
    observation: str
    actions: list[str]
    score: float
    done: bool
    gold: list[str]


@functools.cache
def _simulator() -> TextWorldExpressEnv:
    return TextWorldExpressEnv()


@functools.lru_cache(maxsize=20_000)
def state_after(game: str, fold: str, seed: int, moves: tuple[str, ...]) -> State:
    """Games are deterministic, so one Java process serves all episodes by replaying their moves."""
    with _lock:
        simulator = _simulator()
        if simulator.gameName != game:
            simulator.load(game, PARAMETERS[game])
        observation, info = simulator.reset(seed=seed, gameFold=fold, generateGoldPath=True)
        gold = simulator.getGoldActionSequence()
        for move in moves:
            observation, _, _, info = simulator.step(move)
    actions = sorted(set(info["validActions"]) - _NOT_OFFERED)
    return State(
        info["taskDescription"], observation.strip(), actions, info["score"], info["done"], gold
    )


def seeds(game: str, fold: str) -> list[int]:
    """The game's own seeds for the fold `train` or `test`."""
    with _lock:
        simulator = _simulator()
        simulator.load(game, PARAMETERS[game])
        return simulator.getValidSeedsTrain() if fold == "train" else simulator.getValidSeedsTest()


def episode(
    game: str, fold: str, seed: int, ask: Callable[[Request, tuple[str, ...]], str]
) -> list[float]:
    """Return the score after each turn. `ask` gets a chat request, and the moves so far."""
    moves: tuple[str, ...] = ()
    state, scores = state_after(game, fold, seed, moves), []
    messages = [{"role": "system", "content": f"{state.task} Answer with one action, as JSON."}]
    while not state.done and len(moves) < MAX_TURNS[game]:
        shown = state.observation
        if LISTS_ACTIONS[game]:
            shown += f"\nActions: {', '.join(state.actions)}"
        messages = [*messages, {"role": "user", "content": shown}]
        schema = {
            "type": "object",
            "properties": {"action": {"enum": state.actions}},
            "required": ["action"],
            "additionalProperties": False,
        }
        form = {"type": "json_schema", "json_schema": {"name": "move", "schema": schema}}
        reply = ask({"messages": messages, "response_format": form}, moves)
        messages = [*messages, {"role": "assistant", "content": reply}]
        moves += (json.loads(reply)["action"],)
        state = state_after(game, fold, seed, moves)
        scores.append(state.score)
    return scores


@functools.cache
def _client() -> openai.OpenAI:
    return openai.OpenAI()


def play(game: str, fold: str, seed: int) -> list[float]:
    def ask(request: Request, moves: tuple[str, ...]) -> str:
        reply = _client().chat.completions.create(model=MODEL, **request)
        return reply.choices[0].message.content

    return episode(game, fold, seed, ask)


def final_score(trajectory: Any) -> float:
    return trajectory.output[-1]


def score_by_turn(trajectory: Any) -> list[float]:
    scores = trajectory.output
    return [now - before for before, now in zip([0.0, *scores], scores, strict=False)]


def scripted_move(
    game: str, fold: str, seed: int, moves: Sequence[str], errors: float, dice: random.Random
) -> str:
    """The next move of a shortest win, or with the probability `errors` any other."""
    moves = tuple(moves)
    actions = state_after(game, fold, seed, moves).actions
    plan = _shortest_win(game, fold, seed, moves)
    if plan and dice.random() >= errors:
        return plan[0]
    return dice.choice([action for action in actions if action not in plan[:1]] or actions)


def _shortest_win(game: str, fold: str, seed: int, moves: tuple[str, ...]) -> tuple[str, ...]:
    """Only the moves of the game's own solution are tried, which is enough to undo a mistake."""
    plans: deque[tuple[str, ...]] = deque([()])
    while plans:
        state = state_after(game, fold, seed, moves + (plan := plans.popleft()))
        if state.score >= 1:
            return plan
        if not state.done and len(plan) < _LONGEST_PLAN:
            # The arithmetic game also accepts the answer first, which no model could imitate.
            actions = sorted(state.actions, key=lambda action: "math problem" not in action)
            useful = (action for action in actions if action in state.gold)
            plans.extend((*plan, action) for action in useful if action not in plan)
    return ()
