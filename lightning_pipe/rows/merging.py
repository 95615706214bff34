"""Makes the effects of all microbatches into those of the batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from lightning_pipe.rows.doubt import Doubt, place_of
from lightning_pipe.rows.formulas import Given, Node, Share, contribution, evaluate, merged, outline, walk
from lightning_pipe.rows.replicas import Formula
from lightning_pipe.rows.witness import Effects


class Merger:
    """Keeps the formulas of the first microbatch, and of the others only their parts, so that nothing else travels.

    None stands for the effects of a microbatch that has repeated the first one's calls.
    """

    def __init__(self, given: Sequence[Effects | None], rows: Sequence[int], place: str) -> None:
        effects = [each for each in given if each is not None]
        self._first, self._rows = effects[0], rows
        self._repeats = [microbatch for microbatch, each in enumerate(given) if each is None]
        walks = [list(walk(each.nodes())) for each in effects]
        self._givens = [each for each in walks[0] if isinstance(each, Given) and isinstance(each.value, Tensor)]
        self._parts = [[each for each in nodes if isinstance(each, Share)] for nodes in walks]
        self._known: dict[Node, Any] = {}
        self.doubt: Doubt | None = None
        # The position of each root among the microbatch's own.
        self._roots = [{id(tensor): position for position, tensor in enumerate(each.roots)} for each in effects]
        for each in effects:
            each.roots = []
        answers = [[answer for _, answer, _ in each.claims] for each in effects]
        self.branches_differ = any(each != answers[0] for each in answers)
        if self.branches_differ or not all(_are_alike(walks[0], nodes) for nodes in walks[1:]):
            self.doubt = Doubt("the microbatches log, return or keep different things", place)

    def add_repeats(self, counterpart: Callable[[int, Any], Any], first: int = 0) -> None:
        """`counterpart` gives a repeat's value for one of the leader, which has the place `first` in its schedule."""
        firsts, roots = self._parts[0], self._roots[0]
        for microbatch in self._repeats:
            own = partial(counterpart, first + microbatch)
            parts = [Share(own(each.value), each.merge, own(each.factor), each.dim) for each in firsts]
            self._parts.insert(microbatch, parts)
            pairs = zip(firsts, parts)
            self._roots.insert(microbatch, {id(b.value): roots[id(a.value)] for a, b in pairs if id(a.value) in roots})

    def differentiable(self) -> list[tuple[int, int, Given | Share]]:
        """The leaves that are roots of a backward pass, each with its microbatch and its position there."""
        leaves: list[list[Any]] = [self._givens + self._parts[0], *self._parts[1:]]
        return [
            (microbatch, roots[id(leaf.value)], leaf)
            for microbatch, roots in enumerate(self._roots)
            for leaf in leaves[microbatch]
            if id(leaf.value) in roots
        ]

    def merge(self) -> None:
        """Call once the parts are real."""
        for parts in zip(*self._parts):
            first = parts[0]
            values = [contribution(each.value, each.factor) for each in parts]
            self._known[first] = merged(first.merge, values, self._rows, first.dim)

    def broken_claim(self) -> Doubt | None:
        for node, answer, site in self._first.claims:
            if bool(self._value(node)) != answer:
                return Doubt("the step branches on a value that differs between microbatches", place_of(site))
        return None

    def _value(self, node: Node) -> Any:
        return evaluate([node], sum(self._rows), self._known)[0]

    def apply(self, with_formulas: bool) -> Any:
        """Make the calls that were put off and the changes that were set aside, and give the step's output."""
        for outlet, node in self._first.calls:
            if with_formulas and outlet.explained is not None:
                position, name = outlet.explained
                if (subject := node.args[position] if position < len(node.args) else node.kwargs.get(name)) is not None:
                    self._value(subject)
                    node.kwargs["formula"] = Formula(subject, self._known)
            self._value(node)
        for change in self._first.changes:
            self._value(change)
        return self._value(self._first.output)


def _are_alike(first: Sequence[Node], second: Sequence[Node]) -> bool:
    if outline(first) != outline(second):
        return False
    return all(_is_same(ours.value, theirs.value) for ours, theirs in zip(first, second) if isinstance(ours, Given))  # type: ignore[attr-defined]


def _is_same(first: Any, second: Any) -> bool:
    if first is second or (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    try:
        return bool(first == second) or (first != first and second != second)
    except (RuntimeError, ValueError):  # an object that compares the tensors in it
        return False
