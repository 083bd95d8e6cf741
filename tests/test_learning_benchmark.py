"""The figures that the learning benchmark reports. Its runs need Java and take minutes."""

import pytest

from benchmarks import learning


def test_a_half_solved_game_scores_but_does_not_count_as_solved():
    result = learning.summarise([1.0] * 8 + [0.5] * 2)
    assert (result["games"], result["score"], result["solved"]) == (10, 0.9, 0.8)
    assert result["solved_interval"] == pytest.approx([0.4902, 0.9433], abs=1e-4)
    assert result["score_interval"] == pytest.approx([0.7693, 1.0307], abs=1e-4)


def test_a_lost_game_scores_nothing_as_in_the_published_figures():
    assert learning.summarise([1.0, -1.0, 0.5, -1.0])["score"] == 0.375


def test_the_table_averages_over_seeds_and_keeps_budgets_apart():
    def tested(seed, budget, rollouts, solved):
        run = {"game": "twc", "arm": "new", "seed": seed, "budget": budget, "seconds": 90}
        scores = [1.0] * solved + [0.0] * (10 - solved)
        return run | {"rollouts": rollouts} | learning.summarise(scores)

    results = [tested(2, 384, 392, 8), tested(0, 768, 768, 9), tested(0, 384, 400, 5)]
    lines = learning.table(results).splitlines()[2:]
    assert [[cell.strip() for cell in line.split("|")[2:-1]] for line in lines] == [
        ["`new`", "396", "1.5", "0.65", "0.50, 0.80", "65.0%", "50.0%, 80.0%"],
        ["`new`", "768", "1.5", "0.90", "one seed", "90.0%", "one seed"],
        ["DRRN, published", "", "", "0.57", "", "", ""],
        ["T5-base, published", "", "", "0.90", "", "", ""],
    ]


def test_the_whole_comparison_runs_each_arm_after_those_that_it_needs():
    for arms in learning.COMPARISON.values():
        done = set()
        for name, seeds, _ in arms:
            arm = learning.ARMS[name]
            needs = {(a, seed) for a in (arm.after, arm.as_long_as) if a for seed in seeds}
            assert needs | ({("teacher", 0)} if arm.taught else set()) <= done, name
            done |= {(name, seed) for seed in seeds}
