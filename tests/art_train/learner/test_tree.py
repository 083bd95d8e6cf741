from hypothesis import given, settings
from hypothesis import strategies as st

from art_train.learner.tree import prefix_trees

paths = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=20)
quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def prefixes(members):
    return {tuple(path[: end + 1]) for path in members for end in range(len(path))}


@quick
@given(paths, st.integers(1, 40), st.booleans())
def test_every_path_is_in_one_tree_and_no_token_is_there_twice(paths, budget, fork):
    trees = list(prefix_trees(paths, budget, fork=fork))
    assert sorted(member for tree in trees for member in tree.members) == list(range(len(paths)))
    for tree in trees:
        members = [paths[member] for member in tree.members]
        assert [tree.tokens[branch.slots].tolist() for branch in tree.branches] == members
        assert tree.size == len(tree.tokens) == len(prefixes(members))
        longest = max(map(len, members))
        assert tree.size <= (budget if longest <= budget else longest + budget)
        assert fork or tree.size == longest


@quick
@given(paths)
def test_what_fits_the_budget_is_one_tree(paths):
    assert len(list(prefix_trees(paths, len(prefixes(paths))))) == 1
