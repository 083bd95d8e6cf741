from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from art_train.learner import plan as planning
from art_train.learner.plan import Batch, Close, Row, Stem, plan
from art_train.learner.tree import PrefixTree

# Runs of one token, so that there are long stretches between forks.
runs = st.lists(
    st.tuples(st.integers(0, 1), st.sampled_from([1, 1, 4, 15])), min_size=1, max_size=6
)
path = runs.map(lambda pairs: [token for token, length in pairs for _ in range(length)])
paths = st.lists(path, min_size=1, max_size=20)
quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def prefixes(members):
    return {tuple(path[: end + 1]) for path in members for end in range(len(path))}


@quick
@given(paths)
def test_every_path_is_on_one_leaf_and_no_token_is_there_twice(paths):
    tree = PrefixTree.of(paths)
    assert len(tree.tokens) == len(prefixes(paths))
    assert sorted(m for leaf in tree.leaves for m in leaf.members) == list(range(len(paths)))
    for leaf in tree.leaves:
        for member in leaf.members:
            assert tree.tokens[leaf.nodes[: len(paths[member])]].tolist() == paths[member]


@quick
@given(paths, st.integers(1, 40), st.integers(1, 40), st.sampled_from([20, 99, 99]))
@example([[1, 0, 0], [0] * 5 + [1], [0], [0] * 9 + [1, 1], [1] * 4], 4, 4, 99)
def test_a_plan_computes_each_node_once_and_stays_in_the_budget(paths, budget, size, longest):
    tree, opened, computed, finished = PrefixTree.of(paths), [], Counter(), []

    def run(branches, keeps_activations=True):
        known = {node for stem in opened for node in stem.nodes}
        new = [node for slots, first_new in branches for node in slots[first_new:]]
        assert new and {node for slots, _ in branches for node in slots} <= known | set(new)
        held = sum(len(stem.nodes) for stem in opened if stem.held)
        assert not keeps_activations or held + len(new) <= budget
        return new

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "MAX_FORKED_PATH", longest)
        moves = list(plan(tree.leaves, budget, size, fork=True))
    for move in moves:
        if isinstance(move, Stem):
            computed.update(run([move.branch], move.held))
            opened.append(move)
        elif isinstance(move, Close):
            opened.remove(move.stem)
            run([move.stem.branch])
            assert not any(move.stem.nodes[0] in other.branch.slots for other in opened)
        elif isinstance(move, Batch):
            computed.update(run(move.branches))
            finished += [member for leaf in move.leaves for member in leaf.members]
        else:
            assert len(move.leaf.nodes) > longest
            finished += move.leaf.members
    assert not opened and set(computed.values()) <= {1}
    assert sorted(finished) == list(range(len(paths)))


@quick
@given(paths)
def test_what_fits_the_budget_is_one_pass_and_without_forks_all_are_rows(paths):
    tree = PrefixTree.of(paths)
    size = len(tree.tokens)
    assert [type(move) for move in plan(tree.leaves, size, size, fork=True)] == [Batch]
    assert {type(move) for move in plan(tree.leaves, size, size, fork=False)} == {Row}


def test_a_prefix_that_fits_the_budget_is_held_for_all_its_micro_batches():
    system = list(range(2000))
    tree = PrefixTree.of(
        [system + [group] * 30 + [n] * 70 for group in (0, 1) for n in range(2, 99)]
    )
    moves = list(plan(tree.leaves, 3072, 512, fork=True))
    assert sum(isinstance(move, Batch) for move in moves) > 20
    assert all(move.held for move in moves if isinstance(move, Stem))


def test_passes_end_between_groups_where_that_saves_a_stem():
    system = list(range(300))
    tree = PrefixTree.of(
        [system + [g] * 20 + [n] * 60 for g in range(1000, 1003) for n in range(6)]
    )
    moves = list(plan(tree.leaves, 3072, 512, fork=True))
    assert [len(move.leaves) for move in moves if isinstance(move, Batch)] == [6, 6, 6]
    assert sum(isinstance(move, Stem) for move in moves) == 1
