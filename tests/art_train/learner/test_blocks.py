import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from art_train.model.blocks import Branch, blocks


def decoding(prefix, lengths):
    """Replies with a common prefix, each with one token to compute."""
    branches, used = [], prefix
    for length in lengths:
        slots = np.concatenate([np.arange(prefix), np.arange(used, used := used + length)])
        branches.append(Branch(slots, len(slots) - 1))
    return branches


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 500),
    st.lists(st.tuples(st.integers(1, 600), st.sampled_from([1, 1, 1, 5, 600])), max_size=12),
    st.sampled_from(["cpu", "cuda"]),
)
def test_each_query_sees_its_ancestors_at_their_distances_and_nothing_else(prefix, replies, device):
    paths = decoding(prefix, [length for length, _ in replies])
    branches = [
        Branch(slots, len(slots) - min(reply))
        for (slots, _), reply in zip(paths, replies, strict=True)
    ]
    expected = [slots[: end + 1] for slots, start in branches for end in range(start, len(slots))]
    seen = [
        (keys[distance >= 0], distance[distance >= 0])
        for block in blocks(branches, device)
        for keys, row in zip(*block, strict=True)
        for distance in row
    ]
    for path, (keys, distances) in zip(expected, seen, strict=True):
        assert len(keys) == len(path) and (path[::-1][distances] == keys).all()


def test_few_pairs_are_computed_that_the_mask_rules_out():
    def pairs(branches):
        return sum(block.distance.size for block in blocks(branches, "cpu"))

    assert pairs(decoding(0, [100] * 32)) == 32 * 100
    siblings = [Branch(slots, 400) for slots, _ in decoding(400, [70] * 100)]
    assert pairs(siblings) <= 1.2 * 100 * sum(range(401, 471))
