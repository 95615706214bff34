"""Gives each microbatch its own view of the attributes that the step uses as working space.

Microbatches overlap, so without this a step that writes `self.penalty` early and reads it late would read another's.
"""

import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from lightning_pipe.replay.views import LiveDict

ABSENT = object()
CONTAINERS = (list, dict, set, deque)
# An attribute's value, and its contents if it is a container.
SlotView = tuple[Any, list[Any] | None]


class Slot(NamedTuple):
    holder: dict[Any, Any]
    key: Any
    # The step leaves it as it found it, so every microbatch starts from the same contents.
    resets: bool = False
    # All microbatches add to it, so they must share it.
    shared: bool = False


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


class Glance:
    """Tells whether any of many containers has other items now, with no Python for each."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._containers = list(containers)
        self._values = [
            each.values() if isinstance(each, LiveDict) else dict.values(each)
            for each in self._containers
            if isinstance(each, dict)
        ]
        self._lengths, self._items = self._look()

    def _look(self) -> tuple[list[int], list[Any]]:
        containers = self._containers
        return list(map(len, containers)), list(chain(*containers, *self._values))

    @property
    def has_changed(self) -> bool:
        lengths, items = self._look()
        return lengths != self._lengths or not identical(items, self._items)

    def changed(self) -> Iterator[tuple[Any, list[Any]]]:
        """Each container that has changed, with its earlier `contents`."""
        if not self.has_changed:
            return
        keys, values = iter(self._items), islice(self._items, sum(self._lengths), None)
        for container, length in zip(self._containers, self._lengths):
            before = [*islice(keys, length), *islice(values, length * isinstance(container, dict))]
            if not identical(contents(container), before):
                yield container, before


def read(slot: Slot) -> SlotView:
    item = slot.holder.get(slot.key, ABSENT)
    return item, contents(item)


def same(first: SlotView, second: SlotView) -> bool:
    return first[0] is second[0] and identical(first[1], second[1])


def write(slot: Slot, view: SlotView) -> None:
    item, items = view
    if item is ABSENT:
        slot.holder.pop(slot.key, None)
        return
    slot.holder[slot.key] = item
    if items is not None and not identical(contents(item), items):
        refill(item, items)


class _Trainable(dict):
    """A weight's `requires_grad`, as a holder with that one key."""

    def __init__(self, weight: Any) -> None:
        self.weight, self.has_been = weight, weight.requires_grad

    def get(self, key: Any, default: Any = None) -> bool:
        self.has_been |= self.weight.requires_grad
        return self.weight.requires_grad

    def __setitem__(self, key: Any, value: bool) -> None:
        self.weight.requires_grad_(value)


class Scratch:
    """A run sees what it wrote itself, or else the last write of an earlier microbatch, and never that of a later."""

    def __init__(self, slots: Sequence[Slot] = ()) -> None:
        self._known = {(id(slot.holder), slot.key) for slot in slots}
        # For each slot, what each microbatch left in it. -1 stands for the start of the batch.
        self._slots = [(slot, {-1: read(slot)}) for slot in slots if not slot.shared]
        self._entered: list[SlotView] = []
        self._finished: set[int] = set()
        self._flags: dict[int, _Trainable] = {}
        self._assigned: set[tuple[int, Any]] = set()

    def assigning(self, holder: dict[Any, Any], key: Any) -> None:
        """Call before a run assigns to an attribute, which it may do in a branch that the probe did not take."""
        self._assigned.add((id(holder), key))
        if (id(holder), key) not in self._known:
            self._known.add((id(holder), key))
            slot = Slot(holder, key, resets=key in ("training", "requires_grad"))
            self._slots.append((slot, {-1: read(slot)}))
            self._entered.append(read(slot))

    def freezing(self, weight: Any) -> None:
        """Call before a run sets a weight's `requires_grad`."""
        flag = self._flags.setdefault(id(weight), _Trainable(weight))
        flag.get(None)
        self.assigning(flag, "requires_grad")

    def is_as_found(self) -> bool:
        """Whether everything is now as it was at the start of the batch."""
        return all(same(read(slot), views[-1]) for slot, views in self._slots)

    def put_back(self) -> bool:
        """Between runs: undo what has changed since the start of the batch. Returns whether there was anything."""
        changed = [(slot, views[-1]) for slot, views in self._slots if not same(read(slot), views[-1])]
        for slot, view in changed:
            write(slot, view)
        return bool(changed)

    def enter(self, microbatch: int) -> None:
        for slot, views in self._slots:
            earlier = -1 if slot.resets else max(each for each in views if each <= microbatch)
            write(slot, view := views.get(microbatch) or views[earlier])
            self._entered.append(view)

    def leave(self, microbatch: int, is_done: bool) -> None:
        for (slot, views), entered in zip(self._slots, self._entered):
            if not same(view := read(slot), entered) or (id(slot.holder), slot.key) in self._assigned:
                views[microbatch] = view
            if is_done and microbatch in views:
                for finished in self._finished.intersection(views):
                    del views[finished]
        if is_done:
            self._finished.add(microbatch)
        self._entered.clear()
        self._assigned.clear()
        for flag in self._flags.values():  # backward passes run in between, and would skip a frozen weight
            flag[None] = flag.has_been

    def close(self) -> None:
        """Leave what the last finished microbatch wrote. One that was halted has not put things back."""
        for slot, views in self._slots:
            write(slot, views[max(self._finished.intersection(views), default=-1)])
        self._slots, self._flags = [], {}
