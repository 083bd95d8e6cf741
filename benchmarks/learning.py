"""How much each way of training learns of TextWorldExpress's games.

    python -m benchmarks.learning
    python -m benchmarks.learning run ARM [--seed N] [--game twc|arithmetic]
    python -m benchmarks.learning table
    python -m benchmarks.learning plot

`run` trains one arm on one thread, tests it on the game's test fold, and appends a line to
results.jsonl. With no action, it runs every test of the manual's table, which takes hours, and
then makes the table and the plot. Either goes on where a stopped one left off. It needs Java, and
the packages of benchmarks/learning.txt.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import sys
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import NormalDist, fmean, stdev
from typing import TYPE_CHECKING, Any

import art_trace as art
import art_train
from art_trace.core.intervals import mean_interval
from art_trace.core.records import Reward
from art_trace.store.journal import journal_for
from benchmarks.peers import ROOT
from benchmarks.report import markdown

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
    "turns-kl": Arm("the same, held near sft", "replay", {"method": "turns", "kl": 1}, after="sft"),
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

_SEEDS = (0, 1, 2)
_FROM_LOGS = [("sft", _SEEDS, {}), ("turns", _SEEDS, {"steps": 16}), ("more-sft", _SEEDS, {})]
COMPARISON: dict[str, list[tuple[str, tuple[int, ...], dict[str, Any]]]] = {
    "twc": [
        ("untrained", (0,), {}),
        ("defaults", _SEEDS, {"rollouts": [128, 384, 768]}),
        ("new", _SEEDS, {"rollouts": [384]}),
        *_FROM_LOGS,
        ("turns-kl", _SEEDS, {"steps": 16}),
        ("teacher", (0,), {}),
        ("distilled", _SEEDS, {"rollouts": [128]}),
        ("distilled", (0,), {"rollouts": [384]}),
    ],
    "arithmetic": [
        ("untrained", (0,), {}),
        ("defaults", _SEEDS, {"rollouts": [192]}),
        ("new", _SEEDS, {"rollouts": [192]}),
        *_FROM_LOGS,
    ],
}
"""For each game: an arm, its seeds and its options, each after the arms that it needs."""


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
        for budget in sorted(options.rollouts) if arm.command == "online" else [0]:
            if budget in tested:
                continue
            if budget < max(tested, default=0):
                sys.exit(f"error: {self._run} is past {budget} rollouts. Use another --folder.")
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
    scores = [max(score, 0.0) for score in scores]  # A lost game is -1, and 0 in `PUBLISHED`.
    n, score, solved = len(scores), fmean(scores), [float(score >= 1) for score in scores]
    margin = _Z * stdev(scores) / math.sqrt(n)
    return {
        "games": n,
        "score": score,
        "score_interval": [score - margin, score + margin],
        "solved": fmean(solved),
        "solved_interval": list(mean_interval(solved)),
    }


def _read(folder: Path) -> list[Result]:
    file = folder / "results.jsonl"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def _across_seeds(results: list[Result]) -> list[list[Result]]:
    """The tests that differ only in their seed, by game, arm and budget."""

    def place(r: Result) -> tuple[int, int, int]:
        return list(PUBLISHED).index(r["game"]), list(ARMS).index(r["arm"]), r["budget"]

    ordered = sorted(results, key=lambda r: (place(r), r["seed"]))
    return [list(tests) for _, tests in groupby(ordered, place)]


def _games(results: list[Result]) -> list[str]:
    return [game for game in PUBLISHED if any(r["game"] == game for r in results)]


def _mean(tests: list[Result], key: str) -> float:
    return fmean(r[key] for r in tests)


def table(results: list[Result]) -> str:
    """Means over the seeds, and each seed's own. results.jsonl has the intervals over games."""
    lines = [["Game", "Arm", "Rollouts", "Minutes", "Score", "By seed", "Solved", "By seed"]]
    for tests in _across_seeds(results):
        line = [tests[0]["game"], f"`{tests[0]['arm']}`", f"{_mean(tests, 'rollouts'):.0f}"]
        line.append(f"{_mean(tests, 'seconds') / 60:.1f}")
        for measure, form in (("score", ".2f"), ("solved", ".1%")):
            each = ", ".join(format(r[measure], form) for r in tests)
            line += [format(_mean(tests, measure), form), each if len(tests) > 1 else "one seed"]
        lines.append(line)
    for game in _games(results):
        for name, score in PUBLISHED[game].items():
            lines.append([game, f"{name}, published", "", "", f"{score:.2f}", "", "", ""])
    return markdown(lines)


def plot(results: list[Result], file: Path) -> None:
    """Each measure against the games that training played, beside the arms that played none."""
    import matplotlib
    from matplotlib.figure import Figure

    games = _games(results)
    figure = Figure(figsize=(12, 3.8 * len(games)), layout="constrained")
    panels = figure.subfigures(len(games), 2, squeeze=False)
    for game, row in zip(games, panels, strict=True):
        tests = _across_seeds([r for r in results if r["game"] == game])
        for measure, panel in zip(("score", "solved"), row, strict=True):
            online, offline = panel.subplots(1, 2, sharey=True, width_ratios=(3, 2))
            _draw(tests, measure, online, offline)
            panel.suptitle(f"{game}: {measure}")
            if measure == "solved":
                online.set_ylim(-0.03, 1)
                online.yaxis.set_major_formatter("{x:.0%}")
                continue
            for (name, score), style in zip(PUBLISHED[game].items(), ("--", ":"), strict=True):
                for axes in (online, offline):
                    axes.axhline(score, color="grey", linestyle=style, label=f"{name}, published")
            online.set_ylim(top=1)
            online.legend(fontsize="small", loc="best")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "learning"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})


def _draw(tests: list[list[Result]], measure: str, online: Axes, offline: Axes) -> None:
    """A large dot is the mean over the seeds, and a small one is a seed."""
    start = [seeds for seeds in tests if seeds[0]["arm"] == "untrained"]
    for arm, found in groupby(tests, lambda seeds: seeds[0]["arm"]):
        points = list(found)
        each = [r for seeds in points for r in seeds]
        if ARMS[arm].command == "online":
            colour = f"C{list(ARMS).index(arm)}"
            means = ([_mean(t, key) for t in start + points] for key in ("rollouts", measure))
            online.plot(*means, "o-", color=colour, label=arm)
            axes, places = online, [r["rollouts"] for r in each]
        else:
            colour = "black"
            offline.plot([arm], [_mean(each, measure)], "o", color=colour)
            axes, places = offline, [arm] * len(each)
        axes.plot(places, [r[measure] for r in each], ".", color=colour, alpha=0.45)
    online.set_xlabel("rollouts")
    offline.set_xlabel("no rollouts")
    offline.margins(x=0.15)
    offline.tick_params("x", labelrotation=45, labelsize="small")


def _whole_comparison() -> list[dict[str, Any]]:
    return [
        {"game": game, "arm": arm, "seed": seed, **options}
        for game, arms in COMPARISON.items()
        for arm, seeds, options in arms
        for seed in seeds
    ]


def main() -> None:
    arms = "\n".join(f"  {name:<11}{arm.about}" for name, arm in ARMS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.learning",
        description=f"{__doc__}\narms:\n{arms}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("action", nargs="?", choices=("run", "table", "plot"))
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
    if options.games < 2 or (options.action == "run" and options.arm is None):
        parser.error("run needs an ARM, and at least 2 --games")
    os.environ["OMP_NUM_THREADS"] = "1"  # Before torch is imported.
    if options.action in (None, "run"):
        options.folder.mkdir(parents=True, exist_ok=True)
        for changes in [{}] if options.action else _whole_comparison():
            Experiment(argparse.Namespace(**vars(options) | changes)).carry_out()
    if not (results := _read(options.folder)):
        sys.exit(f"error: {options.folder} has no results yet.")
    if options.action in (None, "table"):
        print(table(results))
    if options.action in (None, "plot"):
        plot(results, options.folder / "learning.svg")
        print(f"Wrote {options.folder / 'learning.svg'}")


if __name__ == "__main__":
    main()
