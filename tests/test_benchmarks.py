"""The benchmarks still run, and both sides of the comparison get the same work."""

import sys

import pytest

from art_train.learner.tree import PrefixTree
from benchmarks import machine, sides
from benchmarks.report import Row, table
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize(
    ("name", "rows", "distinct"),
    [("short", 8032, 1612), ("long", 33632, 3212), ("unshared", 8032, 8032)],
)
def test_the_workloads_have_their_stated_sizes(name, rows, distinct):
    rollouts = WORKLOADS[name].rollouts()
    merged = [rollout.prompt + rollout.merged()[0] for rollout in rollouts]
    assert merged == [prompt + reply for prompt, reply in (r.calls()[-1] for r in rollouts)]
    assert (sum(map(len, merged)), len(PrefixTree.of(merged).tokens)) == (rows, distinct)


def test_a_target_is_judged_by_the_median():
    rows = [Row("a", "times", [1, 2, 9], at_least=3), Row("b", "%", [1, 2, 9], at_most=3)]
    _, _, first, second = table(row.plain() for row in rows).splitlines()
    assert "≥ 3, missed" in first and "≤ 3, met" in second


@pytest.mark.slow
def test_each_side_updates_and_samples(tmp_path):
    machine.save_random_model(tmp_path, hidden_size=48, intermediate_size=32, num_hidden_layers=1)
    with sides.started("trl_peer", str(tmp_path), sys.executable) as trl:
        assert trl("sample", workload="warm-up", tokens=2) > 0
    with sides.started("ours", str(tmp_path)) as ours:
        assert ours("update", workload="short")["tokens"] == 1612 - 16
        ours("start_engine", engine="torch")
        assert ours("sample", engine="torch", workload="warm-up", tokens=2) > 0
