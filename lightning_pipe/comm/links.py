"""Which ranks of a group are connected: all in a small one, and in a large one the neighbours on a ring and a tree."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

FAN_OUT = 8  # up to this size every rank talks to every other; beyond it, a rank has this many children at most
_LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"


class TreePlace(NamedTuple):
    """A rank's parent and children in the tree for collectives. Its subtree is the ranks from itself to `end`."""

    rank: int
    end: int
    parent: int | None
    children: range

    @property
    def neighbours(self) -> list[int]:
        return [*self.children] if self.parent is None else [self.parent, *self.children]

    def towards(self, other: int) -> int | None:
        """The neighbour on the way to another rank."""
        if other == self.rank:
            return None
        return max(child for child in self.children if child <= other) if self.rank < other < self.end else self.parent


def is_small(size: int) -> bool:
    return size <= FAN_OUT


def tree_node(rank: int, size: int) -> TreePlace:
    root, end, parent = 0, size, None
    while True:
        step = max(-((root + 1 - end) // FAN_OUT), 1)
        if root == rank:
            return TreePlace(rank, end, parent, range(root + 1, end, step))
        parent, root = root, rank - (rank - root - 1) % step
        end = min(end, root + step)


def meeting_round(one: int, other: int) -> int:
    """The round in which two neighbours on a ring connect. Three rounds do, and none gives a rank two partners."""
    return min(one, other) % 2 if abs(one - other) == 1 else 2


def linked_peers(rank: int, size: int) -> list[int]:
    """The ranks that this one connects to, in an order that forms no long queue when all ranks follow theirs."""
    if is_small(size):
        return [peer for peer in range(size) if peer != rank]
    ring = sorted({(rank + 1) % size, (rank - 1) % size}, key=lambda peer: meeting_round(rank, peer))
    return list(dict.fromkeys([*ring, *tree_node(rank, size).neighbours]))


@contextmanager
def connecting_on_demand(size: int, backend: str) -> Iterator[None]:
    """A context in which a new gloo group connects lazily. Left alone, gloo joins every rank to every other."""
    if backend != "gloo" or is_small(size) or _LAZY_GLOO in os.environ:
        yield
        return
    os.environ[_LAZY_GLOO] = "1"
    try:
        yield
    finally:
        del os.environ[_LAZY_GLOO]
