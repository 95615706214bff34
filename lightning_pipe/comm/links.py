"""Chooses which ranks of a group connect to each other, so that a large job does not open a socket for every pair.

Up to eight ranks all do. In a larger group, a rank connects to its neighbours on a ring and on a tree.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

FAN_OUT = 8  # up to this size every rank talks to every other; beyond it, a rank has this many children at most
_LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"


class TreeNode(NamedTuple):
    """A rank's parent and children in the tree along which a large group broadcasts and reduces objects.

    Its subtree consists of the ranks in `range(rank, end)`.
    """

    rank: int
    end: int
    parent: int | None
    children: range

    @property
    def neighbours(self) -> list[int]:
        return [*self.children] if self.parent is None else [self.parent, *self.children]

    def towards(self, other: int) -> int | None:
        """The parent or child through which this rank reaches rank `other` in the tree, or None for itself."""
        if other == self.rank:
            return None
        return max(child for child in self.children if child <= other) if self.rank < other < self.end else self.parent


def is_small(size: int) -> bool:
    return size <= FAN_OUT


def tree_node(rank: int, size: int) -> TreeNode:
    root, end, parent = 0, size, None
    while True:
        step = max(-((root + 1 - end) // FAN_OUT), 1)
        if root == rank:
            return TreeNode(rank, end, parent, range(root + 1, end, step))
        parent, root = root, rank - (rank - root - 1) % step
        end = min(end, root + step)


def connection_round(one: int, other: int) -> int:
    """In which of three rounds two adjacent ranks connect at setup, so that no rank has two partners in a round."""
    return min(one, other) % 2 if abs(one - other) == 1 else 2


def linked_peers(rank: int, size: int) -> list[int]:
    """The ranks of a group that `rank` connects to: all others, or in a large group its ring and tree neighbours.

    They are ordered so that many pairs can connect at the same time.
    """
    if is_small(size):
        return [peer for peer in range(size) if peer != rank]
    ring = sorted({(rank + 1) % size, (rank - 1) % size}, key=lambda peer: connection_round(rank, peer))
    return list(dict.fromkeys([*ring, *tree_node(rank, size).neighbours]))


@contextmanager
def connecting_on_demand(size: int, backend: str) -> Iterator[None]:
    """A context in which a large new gloo group opens a connection only at its first use, and not to all ranks."""
    if backend != "gloo" or is_small(size) or _LAZY_GLOO in os.environ:
        yield
        return
    os.environ[_LAZY_GLOO] = "1"
    try:
        yield
    finally:
        del os.environ[_LAZY_GLOO]
