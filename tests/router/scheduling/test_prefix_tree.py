from array import array

from hypothesis import given
from hypothesis import strategies as st

from warmpod_router.scheduling.state.prefix_tree import PrefixTree, held_blocks

chains = st.lists(st.integers(0, 1), max_size=9).map(
    lambda blocks: array("Q", [int("1" + "".join(map(str, blocks[: end + 1])), 2) for end in range(len(blocks))])
)


@given(st.lists(st.tuples(st.sampled_from("ab"), chains, st.none() | st.integers(0, 50), chains), max_size=40))
def test_the_tree_agrees_with_a_plain_list_of_chains(steps):
    tree, held = PrefixTree(), []
    for holder, chain, to_remove, query in steps:
        if to_remove is not None and held:
            owner, _, handle = held.pop(to_remove % len(held))
            tree.remove(handle, owner)
        else:
            held.append((holder, chain, tree.add(chain, holder)))
        path = tree.path(query)
        for owner in "ab":
            blocks = {key for other, keys, _ in held if other == owner for key in keys}
            assert tree.blocks.get(owner, 0) == len(blocks)
            assert held_blocks(path, owner) == len(blocks.intersection(query))
        for depth, node in path:
            assert node.chains == sum(query[depth - 1] in keys for _, keys, _ in held)


def test_forks_that_have_gone_leave_no_nodes_behind():
    tree, trunk = PrefixTree(), array("Q", range(1, 201))
    tree.add(trunk, "a")
    for fork in range(1, 200):
        tree.remove(tree.add(trunk[:fork] + array("Q", [1000 + fork]), "b"), "b")
    assert [depth for depth, _ in tree.path(trunk)] == [200]
