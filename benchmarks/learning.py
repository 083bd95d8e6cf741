"""How much each way of training learns of TextWorldExpress's games.

    python -m benchmarks.learning run ARM [--seed N] [--game twc|arithmetic]
    python -m benchmarks.learning table
    python -m benchmarks.learning plot

`run` trains one arm on one thread, tests it on the game's test fold, and appends a line to
results.jsonl. The same command goes on where a stopped one left off. It needs Java, and the
packages of benchmarks/learning.txt.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import NormalDist, fmean, stdev
from typing import Any

import art_trace as art
import art_train
from art_trace.core.records import Reward
from art_trace.store.journal import journal_for
from benchmarks.peers import ROOT
from benchmarks.report import markdown

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
PUBLISHED = {"twc": {"DRRN": 0.57, "T5-base": 0.90}, "arithmetic": {"DRRN": 0.17, "T5-base": 0.56}}
"""Scores from arXiv 2210.07382, table 2, which allows more steps."""

_AGENT = f"{Path(__file__).with_name('game_agent.py')}"
_LOGS = "source = 'import'"
_SCRIPT_ERRORS = 0.25
_Z = NormalDist().inv_cdf(0.975)
_FULL_BATCHES = {"spare_groups": 8, "skip_settled": True}

Result = dict[str, Any]


@dataclass(frozen=True)
class Arm:
    about: str
    command: str | None
    """`online`, which is tested after each of --rollouts; `replay`; or None for no training."""
    flags: dict[str, Any] = field(default_factory=dict)
    reward: str = "final_score"
    after: str | None = None
    """The arm, of the same seed, whose adapter it starts from."""
    as_long_as: str | None = None
    """The arm, of the same seed, whose seconds of training it gets."""
    taught: bool = False


ARMS = {
    "untrained": Arm("the model as it is", None),
    "defaults": Arm("online, with no flags", "online"),
    "full": Arm("online, with full batches", "online", _FULL_BATCHES),
    "by-turn": Arm("online, with a reward for each turn", "online", reward="score_by_turn"),
    "new": Arm("online, with both", "online", _FULL_BATCHES, reward="score_by_turn"),
    "sft": Arm("one pass of sft over the script's logs", "replay", {"method": "sft"}),
    "turns": Arm("sft, then turns", "replay", {"method": "turns"}, after="sft"),
    "more-sft": Arm(
        "sft, then more of it for as long as turns took",
        "replay",
        {"method": "sft", "epochs": 100},
        after="sft",
        as_long_as="turns",
    ),
    "teacher": Arm("the larger model, after sft", "replay", {"method": "sft", "model": LARGER}),
    "distilled": Arm(
        "online, from the teacher of seed 0 alone",
        "online",
        {"teacher_weight": 1.0, "groups": 16, "rollouts": 2},
        taught=True,
    ),
    "mixed": Arm("online, from that teacher and the reward", "online", taught=True),
}


class Experiment:
    def __init__(self, options: argparse.Namespace) -> None:
        from benchmarks import game_agent

        self._game_agent = game_agent
        self._options = options
        self._arm = ARMS[options.arm]
        self._run = f"{options.arm}-{options.seed}"
        self._store = art.Store(options.folder / options.game)
        self._shared = {"store": self._store.path, "device": "cpu"}
        self._playing = {"agent": f"{_AGENT}:play", "workers": 1, "cache_gb": 1.0}

    def carry_out(self) -> None:
        arm, options = self._arm, self._options
        for needed, seed in [(arm.after, options.seed), ("teacher" if arm.taught else None, 0)]:
            if needed and not (self._store.path / "runs" / f"{needed}-{seed}" / "adapter").exists():
                sys.exit(f"error: first run the arm {needed} with --seed {seed}.")
        tested = {r["budget"] for r in self._results(options.arm) if r["games"] == options.games}
        for budget in options.rollouts if arm.command == "online" else [0]:
            if budget in tested:
                continue
            if arm.command == "online":
                self._train_until("rollouts", budget)
            elif arm.as_long_as:
                if not (others := self._results(arm.as_long_as)):
                    sys.exit(f"error: first run the arm {arm.as_long_as} with this --seed.")
                self._train_until("seconds", others[-1]["seconds"])
            elif arm.command:
                self._train(options.steps)
            self._test(budget)

    def _results(self, arm: str) -> list[Result]:
        key = (self._options.game, arm, self._options.seed)
        return [r for r in _read(self._options.folder) if (r["game"], r["arm"], r["seed"]) == key]

    def _scenarios(self, fold: str, count: int | None = None) -> list[dict[str, Any]]:
        game = self._options.game
        seeds = self._game_agent.seeds(game, fold)[:count]
        return [{"game": game, "fold": fold, "seed": seed} for seed in seeds]

    def _steps(self) -> list[dict[str, Any]]:
        if not self._store.path.exists():
            return []
        rows = self._store.sql("SELECT metrics FROM steps WHERE run = ? ORDER BY step", [self._run])
        return [row["metrics"] for row in rows]

    def _train_until(self, metric: str, total: float) -> None:
        """Steps differ in size, so the run is extended by what its steps so far suggest."""
        steps = self._steps()
        # Later steps need more spare groups than early ones, and would carry the run past `total`.
        caution = 0.6 if "spare_groups" in self._arm.flags else 1.0
        while (spent := sum(step[metric] for step in steps)) < total:
            more = round((total - spent) * len(steps) / spent * caution) if steps else 2
            wanted = min(len(steps) + max(more, 1), self._options.steps or math.inf)
            self._train(wanted)
            if len(steps := self._steps()) < wanted or wanted == self._options.steps:
                return

    def _train(self, steps: int | None) -> None:
        arm, options = self._arm, self._options
        flags = self._shared | {"run": self._run, "seed": options.seed, "steps": steps}
        flags |= {"from_run": f"{arm.after}-{options.seed}"} if arm.after else {"model": STUDENT}
        flags |= arm.flags | ({"teacher": "teacher-0"} if arm.taught else {}) | options.flags
        if arm.command == "replay":
            self._write_logs()
            art_train.replay(where=_LOGS, holdout=0, **flags)
        else:
            reward, scenarios = f"{_AGENT}:{arm.reward}", self._scenarios("train")
            art_train.online(scenarios=scenarios, reward=reward, **self._playing | flags)

    def _write_logs(self) -> None:
        """Record the script on training games, as an import of a hosted model's logs would."""
        count = self._options.logs
        found = self._store.trajectories(_LOGS) if self._store.path.exists() else []
        played = {trajectory.input["seed"] for trajectory in found}
        for scenario in self._scenarios("train", count):
            if scenario["seed"] not in played:
                self._write_log(scenario)

    def _write_log(self, scenario: dict[str, Any]) -> None:
        agent, dice, calls = self._game_agent, random.Random(scenario["seed"]), []
        # With fixed ids, two arms that start together write the same logs.
        name = f"{scenario['seed']:016x}"
        log = art.Trajectory(id=name * 2, group_id=name, name="play", source="import", status="ok")

        def ask(request: dict[str, Any], moves: tuple[str, ...]) -> str:
            move = agent.scripted_move(**scenario, moves=moves, errors=_SCRIPT_ERRORS, dice=dice)
            reply = json.dumps({"action": move})
            calls.append(
                art.Call(
                    id=f"{name}{len(calls):016x}",
                    trajectory_id=log.id,
                    model=agent.MODEL,
                    messages=request["messages"],
                    params={"response_format": request["response_format"]},
                    reply={"role": "assistant", "content": reply},
                )
            )
            return reply

        log.input, log.output = scenario, agent.episode(**scenario, ask=ask)
        reward = Reward(trajectory_id=log.id, value=log.output[-1], source="game")
        journal_for(self._store.path).append(*calls, reward, log)

    def _test(self, budget: int) -> None:
        options, steps = self._options, self._steps()
        policy = {"run": self._run} if self._arm.command else {"model": STUDENT}
        evaluation = art_train.evaluate(
            scenarios=self._scenarios("test", options.games),
            reward=f"{_AGENT}:final_score",
            **self._shared | self._playing | policy,
        )
        query = "SELECT reward FROM verdicts WHERE run = ? AND reward IS NOT NULL"
        scores = [row["reward"] for row in self._store.sql(query, [evaluation["name"]])]
        result = {"game": options.game, "arm": options.arm, "seed": options.seed, "budget": budget}
        result |= {"flags": options.flags, "evaluation": evaluation["name"], "steps": len(steps)}
        played = sum(step["rollouts"] for step in steps) if self._arm.command == "online" else 0
        result |= {"rollouts": played, "seconds": sum(step["seconds"] for step in steps)}
        line = json.dumps(result | summarise(scores))
        with (options.folder / "results.jsonl").open("a") as file:
            file.write(line + "\n")
        print(line)


def summarise(scores: list[float]) -> Result:
    """The mean score with its normal 95% interval, and the share solved with Wilson's."""
    n, score, solved = len(scores), fmean(scores), fmean(score >= 1 for score in scores)
    margin = _Z * stdev(scores) / math.sqrt(n)
    centre = (solved + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * math.sqrt(solved * (1 - solved) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return {
        "games": n,
        "score": score,
        "score_interval": [score - margin, score + margin],
        "solved": solved,
        "solved_interval": [centre - half, centre + half],
    }


def _read(folder: Path) -> list[Result]:
    file = folder / "results.jsonl"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def table(results: list[Result]) -> str:
    """One row for each test. The intervals are over games; seeds show the rest of the spread."""
    lines = [["Game", "Arm", "Seed", "Rollouts", "Minutes", "Games", "Score", "Solved"]]
    for r in sorted(
        results, key=lambda r: (r["game"], list(ARMS).index(r["arm"]), r["budget"], r["seed"])
    ):
        score = "{:.2f} ({:.2f} to {:.2f})".format(r["score"], *r["score_interval"])
        solved = "{:.0%} ({:.0%} to {:.0%})".format(r["solved"], *r["solved_interval"])
        counts = r["seed"], r["rollouts"], f"{r['seconds'] / 60:.1f}", r["games"]
        lines.append([r["game"], r["arm"], *map(str, counts), score, solved])
    for game in sorted({r["game"] for r in results}):
        for name, score in PUBLISHED[game].items():
            lines.append([game, f"{name}, published", "", "", "", "", f"{score:.2f}", ""])
    return markdown(lines)


def plot(results: list[Result], file: Path) -> None:
    """Both measures against the games that training played. Each seed is a dot."""
    from matplotlib.figure import Figure

    games = sorted({r["game"] for r in results})
    figure = Figure(figsize=(11, 4 * len(games)), layout="constrained")
    for game, row in zip(games, figure.subplots(len(games), 2, squeeze=False), strict=True):
        arms: dict[str, dict[int, list[Result]]] = defaultdict(lambda: defaultdict(list))
        for r in (r for r in results if r["game"] == game):
            arms[r["arm"]][r["budget"]].append(r)
        for measure, axes in zip(("score", "solved"), row, strict=True):
            for number, (arm, budgets) in enumerate(arms.items()):
                tests, colour = [budgets[b] for b in sorted(budgets)], f"C{number}"
                means = [[fmean(r[key] for r in t) for t in tests] for key in ("rollouts", measure)]
                axes.plot(*means, "o-", color=colour, label=arm)
                dots = [[r[key] for t in tests for r in t] for key in ("rollouts", measure)]
                axes.plot(*dots, ".", color=colour, alpha=0.4)
            axes.set(title=game, xlabel="rollouts", ylabel=measure)
        for (name, score), style in zip(PUBLISHED[game].items(), ("--", ":"), strict=True):
            row[0].axhline(score, color="grey", linestyle=style, label=f"{name}, published")
        row[0].legend(fontsize="small")
    figure.savefig(file)


def main() -> None:
    arms = "\n".join(f"  {name:<11}{arm.about}" for name, arm in ARMS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.learning",
        description=f"{__doc__}\narms:\n{arms}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("action", choices=("run", "table", "plot"))
    add("arm", nargs="?", choices=ARMS, metavar="ARM")
    add("--seed", type=int, default=0)
    add("--game", choices=PUBLISHED, default="twc")
    add("--rollouts", type=int, nargs="+", default=[384, 768], help="online is tested after each")
    add("--steps", type=int, help="the most steps that the arm may take")
    add("--games", type=int, default=200, help="of the test fold")
    add("--logs", type=int, default=200, help="games that the script plays")
    add("--flags", type=json.loads, default={}, help="more keywords for the arm, as JSON")
    add("--folder", type=Path, default=ROOT / "build" / "learning")
    options = parser.parse_args()
    if options.action == "run":
        if options.arm is None or options.games < 2:
            parser.error("run needs an ARM, and at least 2 --games")
        os.environ["OMP_NUM_THREADS"] = "1"  # Before torch is imported.
        options.folder.mkdir(parents=True, exist_ok=True)
        Experiment(options).carry_out()
    elif not (results := _read(options.folder)):
        sys.exit(f"error: {options.folder} has no results yet.")
    elif options.action == "table":
        print(table(results))
    else:
        plot(results, options.folder / "learning.svg")
        print(f"Wrote {options.folder / 'learning.svg'}")


if __name__ == "__main__":
    main()
