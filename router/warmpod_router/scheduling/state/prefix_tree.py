"""A radix tree over chains of block keys, which says how much of a chain each holder has."""

from array import array
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from typing import Generic, TypeAlias, TypeVar

Keys: TypeAlias = "array[int]"
Holder = TypeVar("Holder", bound=Hashable)


class Node(Generic[Holder]):
    """A run of blocks. It keeps its end when it is split or merged, so it serves as the handle of a chain."""

    __slots__ = ("chains", "children", "holders", "keys", "parent")

    def __init__(self, keys: Keys, parent: "Node[Holder] | None") -> None:
        self.keys = keys
        self.parent = parent
        self.children: dict[int, Node[Holder]] = {}
        self.holders: dict[Holder, int] = {}
        """How many of each holder's chains contain this run."""
        self.chains = 0


class PrefixTree(Generic[Holder]):
    """The cost of each operation grows with the number of forks along a chain, not with its length."""

    def __init__(self) -> None:
        self._root: Node[Holder] = Node(array("Q"), None)
        self.blocks: dict[Holder, int] = {}
        """The distinct blocks of each holder."""

    def path(self, keys: Keys) -> list[tuple[int, Node[Holder]]]:
        """The nodes of ever longer prefixes of `keys`, each with the length of that prefix in blocks."""
        return [(depth, node) for node, depth, _ in self._walk(keys)] if self.blocks else []

    def add(self, keys: Keys, holder: Holder) -> Node[Holder]:
        """Returns the handle with which to remove this chain."""
        end, reached = self._root, 0
        for node, depth, whole in self._walk(keys):
            end, reached = node if whole else self._split(node, depth - reached), depth
        if reached < len(keys):
            end = Node(keys[reached:], parent := end)
            parent.children[keys[reached]] = end
        node = end
        while node.parent is not None:
            node.chains += 1
            copies = node.holders.get(holder, 0)
            node.holders[holder] = copies + 1
            if not copies:
                self.blocks[holder] = self.blocks.get(holder, 0) + len(node.keys)
            node = node.parent
        return end

    def remove(self, handle: Node[Holder], holder: Holder) -> None:
        node = handle
        while (parent := node.parent) is not None:
            node.chains -= 1
            node.holders[holder] -= 1
            if not node.holders[holder]:
                del node.holders[holder]
                self.blocks[holder] -= len(node.keys)
                if not self.blocks[holder]:
                    del self.blocks[holder]
            if not node.chains:
                del parent.children[node.keys[0]]
            elif len(node.children) == 1:
                (child,) = node.children.values()
                if child.chains == node.chains:
                    parent.children[node.keys[0]] = child
                    child.keys, child.parent = node.keys + child.keys, parent
            node = parent

    def _walk(self, keys: Keys) -> Iterator[tuple[Node[Holder], int, bool]]:
        """Each node that `keys` enters, the blocks matched so far, and whether all of the node matched."""
        node, depth = self._root, 0
        while depth < len(keys) and (child := node.children.get(keys[depth])) is not None:
            matched = common_length(child.keys, keys, depth)
            node, depth, whole = child, depth + matched, matched == len(child.keys)
            yield node, depth, whole
            if not whole:
                return

    @staticmethod
    def _split(node: Node[Holder], length: int) -> Node[Holder]:
        assert node.parent is not None
        head = Node(node.keys[:length], node.parent)
        head.holders, head.chains = dict(node.holders), node.chains
        node.parent.children[head.keys[0]] = head
        node.keys, node.parent = node.keys[length:], head
        head.children[node.keys[0]] = node
        return head


def held_blocks(path: list[tuple[int, Node[Holder]]], holder: Holder) -> int:
    held = 0
    for depth, node in path:
        if holder not in node.holders:
            break
        held = depth
    return held


def common_length(run: Keys, keys: Keys, start: int = 0) -> int:
    """A key stands for its whole prefix, so `run` agrees with `keys[start:]` up to some point and nowhere after it."""
    most = min(len(run), len(keys) - start)
    if not most or run[most - 1] == keys[start + most - 1]:
        return most
    return bisect_left(range(most), True, key=lambda block: run[block] != keys[start + block])
