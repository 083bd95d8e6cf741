"""The update and the whole step against TRL's GRPOTrainer, and how the update grows."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch

from benchmarks import machine, peers, sides
from benchmarks.report import Row, main

_TARGETS = {"short": 4.5, "long": 9.0, "unshared": 1.0}
_SLOW_ROUNDS = 2


def measure() -> Iterator[Row]:
    return compare(machine.model(), peers.environment("trl", with_torch=True))


def compare(model: str, trl_python: Path, rounds: int = 3) -> Iterator[Row]:
    with sides.started("ours", model) as ours, sides.started("trl_peer", model, trl_python) as trl:
        ours("update", workload="short")
        trl("update", workload="short", rows=1)
        sizes = {name: _best_micro_batch(trl, name) for name in ("short", "long")}
        sizes["unshared"] = sizes["short"]  # Its rows have the same length.
        updates = {}
        for name, target in _TARGETS.items():
            pairs = [
                (
                    ours("update", workload=name),
                    trl("update", workload=name, micro_batch=sizes[name]),
                )
                for _ in range(rounds if name == "short" else _SLOW_ROUNDS)
            ]
            updates[name] = [update for update, _ in pairs]
            yield _speed_up(f"Update against TRL, {name}", pairs, target, sizes[name])
        steps = [
            (ours("step"), trl("step", micro_batch=sizes["short"])) for _ in range(_SLOW_ROUNDS)
        ]
        yield _speed_up("Whole step against TRL, short", steps, 4.0, sizes["short"])
        limit = ours("matmul_flops")
    for name, done in updates.items():
        shares = [100 * update["flops"] / update["seconds"] / limit for update in done]
        yield Row(f"Share of the matmul rate, {name}", "%", shares, f"of {limit / 1e9:.0f} GFLOP/s")

    peak = _alone(model, "short")["peak"]
    for name, size, target in (("short", sizes["short"], 1.0), ("at its leanest", 1, None)):
        with sides.started("trl_peer", model, trl_python) as trl:
            trl("update", workload="short", micro_batch=size)
            theirs = trl("peak_gigabytes")
        detail = f"{peak:.2f} GB against {theirs:.2f} GB, at a micro-batch of {size}"
        measure = f"Peak memory against TRL, {name}"
        yield Row(measure, "times", [peak / theirs], detail, at_most=target)
    yield from _growth(model, updates["short"])


def _best_micro_batch(trl: sides.Side, workload: str) -> int:
    """Time TRL on as many rows as the largest size has. A CPU gains nothing past 4,000 tokens."""
    largest = 16 if torch.cuda.is_available() else 2 if workload == "long" else 8
    return min(
        (size for size in (1, 2, 4, 8, 16) if size <= largest),
        key=lambda size: trl("update", workload=workload, micro_batch=size, rows=largest),
    )


def _speed_up(name: str, pairs: list[tuple[dict, float]], target: float, micro_batch: int) -> Row:
    ours, theirs = median(a["seconds"] for a, _ in pairs), median(b for _, b in pairs)
    ratios = [b / a["seconds"] for a, b in pairs]
    detail = f"{ours:.3g} s against {theirs:.3g} s, at a micro-batch of {micro_batch}"
    return Row(name, "times", ratios, detail, target)


def _alone(model: str, workload: str) -> dict:
    """One update in a fresh process, with its peak memory."""
    with sides.started("ours", model) as ours:
        return ours("update", workload=workload) | {"peak": ours("peak_gigabytes")}


def _growth(model: str, short: list[dict]) -> Iterator[Row]:
    tokens, seconds = short[0]["tokens"], median(update["seconds"] for update in short)
    for name in ("10 times the rollouts", "10 times the turns"):
        update = _alone(model, name)
        more = update["tokens"] / tokens
        detail = f"{update['seconds']:.3g} s for {more:.1f} times the distinct tokens"
        ratio = update["seconds"] / seconds / more
        yield Row(f"Time for a distinct token at {name}", "times", [ratio], detail)
        peak, allowed = update["peak"], update["budget_gigabytes"]
        detail = f"{peak:.2f} GB, where {update['budget']:,} tokens may take {allowed:.2f} GB"
        measure = f"Memory against the budget at {name}"
        yield Row(measure, "times", [peak / allowed], detail, at_most=1.0)


if __name__ == "__main__":
    main(measure, __doc__)
