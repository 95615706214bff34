"""Gives each microbatch its own view of the attributes that the step uses as working space.

Microbatches overlap, so without this a step that writes `self.penalty` early and reads it late would read another's.
"""

import operator
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

ABSENT = object()
CONTAINERS = (list, dict, set, deque)
# An attribute's value, and its contents if it is a container.
View = tuple[Any, list[Any] | None]


class Slot(NamedTuple):
    holder: dict[Any, Any]
    key: Any
    # The step leaves it as it found it, so every microbatch starts from the same contents.
    resets: bool = False


def contents(item: Any) -> list[Any] | None:
    if isinstance(item, dict):
        return [*item, *item.values()]
    return list(item) if isinstance(item, CONTAINERS) else None


def refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(items) // 2
        for key, value in zip(items[:half], items[half:]):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def identical(first: list[Any] | None, second: list[Any] | None) -> bool:
    if first is None or second is None:
        return first is second
    return len(first) == len(second) and all(map(operator.is_, first, second))


def read(slot: Slot) -> View:
    item = slot.holder.get(slot.key, ABSENT)
    return item, contents(item)


def same(first: View, second: View) -> bool:
    return first[0] is second[0] and identical(first[1], second[1])


def write(slot: Slot, view: View) -> None:
    item, items = view
    if item is ABSENT:
        slot.holder.pop(slot.key, None)
        return
    slot.holder[slot.key] = item
    if items is not None and not identical(contents(item), items):
        refill(item, items)


class Scratch:
    """A slot becomes a run's own once that run has written it."""

    def __init__(self, slots: Sequence[Slot] = ()) -> None:
        self._slots = slots
        self._start = [read(slot) for slot in slots]
        self._latest = list(self._start)
        self._entered: list[View] = []

    def enter(self, own: dict[int, View]) -> None:
        for index, slot in enumerate(self._slots):
            view = own.get(index) or (self._start if slot.resets else self._latest)[index]
            write(slot, view)
            self._entered.append(view)

    def leave(self, own: dict[int, View]) -> None:
        for index, slot in enumerate(self._slots):
            if not same(view := read(slot), self._entered[index]):
                own[index] = self._latest[index] = view
        self._entered.clear()

    def close(self) -> None:
        """Leave what was written last, and let go of the rest."""
        for slot, view in zip(self._slots, self._latest):
            write(slot, view)
        self._slots, self._start, self._latest = (), [], []
