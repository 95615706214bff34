"""What audits have shown about the calls of a step: where the rows are in each result, and which numbers count them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from lightning_pipe.replay.placeholder import Spec

Dims = tuple[int, ...]  # the dimensions of a tensor whose size depends on the count of rows
# Smaller whole numbers may name dimensions, so a rule holds only for those that it was made with.
_LARGEST_DIMENSION = 5


class Behaviour(Enum):
    ROWS = "each row's part of it comes from that row alone"
    SAME = "it is the same for any rows"
    ADDS = "it is the sum of what each row gives"
    MIXES = "none of these"


class Result(NamedTuple):
    behaviour: Behaviour
    dims: Dims
    ndim: int
    is_view: bool  # of the call's first tensor


class Rule(NamedTuple):
    powers: tuple[int, ...] | None  # of the count of rows, in each number given. None if one follows no such law.
    small: tuple[Any, ...]
    results: tuple[Result, ...]

    def fits(self, numbers: Sequence[Any]) -> bool:
        return self.powers is None or small_numbers(numbers, self.powers) == self.small

    def and_also(self, other: "Rule") -> "Rule":
        """What holds for a call that was seen twice."""
        if self.powers != other.powers or len(self.results) != len(other.results):
            return Rule(None, (), self.results)
        results = tuple(
            ours._replace(
                behaviour=ours.behaviour if ours[:3] == theirs[:3] else Behaviour.MIXES,
                is_view=ours.is_view or theirs.is_view,
            )
            for ours, theirs in zip(self.results, other.results)
        )
        return self._replace(results=results)


def dims_of(shapes: Sequence[Sequence[int]]) -> Dims | None:
    """The dimensions in which the shapes differ. None if they have different numbers of them."""
    if len(set(map(len, shapes))) > 1:
        return None
    return tuple(dim for dim, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1)


def small_numbers(numbers: Sequence[Any], powers: Sequence[int]) -> tuple[Any, ...] | None:
    if len(numbers) != len(powers):
        return None
    return tuple(
        number if not power and isinstance(number, int) and abs(number) <= _LARGEST_DIMENSION else None
        for number, power in zip(numbers, powers)
    )


@dataclass
class Rules:
    """For one kind of step. A path says where in the batch, or among the step's effects, a value lies."""

    calls: dict[Hashable, list[Rule]] = field(default_factory=dict)
    fields: dict[Hashable, Dims] = field(default_factory=dict)  # by path in the batch
    numbers: dict[Hashable, frozenset[str]] = field(default_factory=dict)  # the ways to merge one that fit, by path
    answers: dict[Hashable, tuple[bytes | None, list[Spec]]] = field(default_factory=dict)  # of calls that are put off
    changing: set[Hashable] = field(default_factory=set)  # the paths of the containers that the step writes to

    def find(self, key: Hashable, numbers: Sequence[Any]) -> Rule | None:
        for rule in self.calls.get(key, ()):
            if rule.fits(numbers):
                return rule
        return None

    def add(self, key: Hashable, rule: Rule) -> None:
        known = self.calls.setdefault(key, [])
        for position, each in enumerate(known):
            if (each.powers, each.small) == (rule.powers, rule.small):
                known[position] = each.and_also(rule)
                return
        known.append(rule)
        # Numbers that look alike but count differently would make the choice between two rules a guess.
        if len({each.powers for each in known if each.powers is None or len(each.powers) == len(rule.small)}) > 1:
            known[:] = [Rule(None, (), rule.results)]

    def learn(self, other: "Rules") -> None:
        for key, rules in other.calls.items():
            for rule in rules:
                self.add(key, rule)
        self.fields |= other.fields
        self.numbers |= other.numbers
        self.answers |= other.answers
        self.changing |= other.changing
