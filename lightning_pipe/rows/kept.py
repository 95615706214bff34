"""The Python state that a step may write to. Each microbatch starts from the batch's, and its changes are set aside."""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from lightning_pipe.replay import scratch
from lightning_pipe.replay.scratch import ABSENT, CONTAINERS, Scratch, Slot, identical, refill
from lightning_pipe.replay.snapshot import Snapshot
from lightning_pipe.replay.views import StateOf
from lightning_pipe.rows.reach import Survey, keyed, scripts_own, survey


class Change(NamedTuple):
    """What one microbatch did to one container. Lists and the like are keyed by position."""

    path: Hashable
    written: dict[Any, Any]
    removed: list[Any]
    before: dict[Any, Any]


def contents(container: Any) -> Any:
    return scratch.contents(scripts_own(container))


def put(container: Any, items: list[Any]) -> None:
    """A table of attributes is never emptied, since other threads may be reading it."""
    if not isinstance(container, dict):
        refill(container, items)
        return
    wanted = as_table(container, items)
    for key in scripts_own(container).keys() - wanted.keys():
        del container[key]
    for key, value in wanted.items():
        if container.get(key, ABSENT) is not value:
            container[key] = value


def as_table(container: Any, items: list[Any]) -> dict[Any, Any]:
    if isinstance(container, dict):
        return dict(zip(items, items[len(items) // 2 :]))
    return dict.fromkeys(items) if isinstance(container, set) else dict(enumerate(items))


def apply_change(container: Any, written: dict[Any, Any], removed: Sequence[Any]) -> None:
    if isinstance(container, (list, deque)):
        for _ in removed:
            container.pop()
        for position, item in written.items():
            if position < len(container):
                container[position] = item
            else:
                container.append(item)
    elif isinstance(container, set):
        container.difference_update(removed)
        container.update(written)
    else:
        for key in removed:
            del container[key]
        for key, item in written.items():
            container[key] = item


def snapshot_of(module: nn.Module, holders: Sequence[object]) -> Snapshot:
    """With the small tensors that the holders have, which a step may add to."""
    return Snapshot([module, *Survey(holders, is_thorough=True).tensors])


class Kept(Scratch):
    """Only the containers that are `changing` are swapped as microbatches take turns, or all if that is None.

    `slots` are the working space that the probe found. Those outside the roots' reach are left to the base class.
    """

    def __init__(self, roots: Sequence[object], changing: Collection[Hashable] | None, slots: Sequence[Slot]) -> None:
        self.containers = survey(roots)
        # What changes one of these cannot be merged. Only a trial can afford to look so far.
        self.rigid = {path for path, each in self.containers.items() if isinstance(each, StateOf)}
        if changing is None:
            near = set(map(id, self.containers.values()))
            for path, container in Survey(roots, is_thorough=True).containers.items():
                if path not in self.containers and id(container) not in near:
                    self.containers[path] = container
                    self.rigid.add(path)
        self._paths = {id(container): path for path, container in self.containers.items()}
        self._before: dict[Hashable, Any] = {path: contents(each) for path, each in self.containers.items()}
        self._swapped = {path: None for path in self.containers if changing is None or path in changing}
        self._views: dict[int, dict[Hashable, Any]] = {}
        self._set: dict[int, set[tuple[Hashable, Any]]] = defaultdict(set)
        self._running = -1
        self.changed: set[Hashable] = set()
        for slot in slots:
            reached = (self._paths.get(id(each)) for each in (slot.holder, slot.holder.get(slot.key)))
            self._swapped.update(dict.fromkeys(filter(None, reached)))
        outside = [slot for slot in slots if not self._reaches(slot)]
        super().__init__([slot._replace(shared=False) for slot in outside])

    def _reaches(self, slot: Slot) -> bool:
        item = slot.holder.get(slot.key)
        return self.is_watched(slot.holder) and (self.is_watched(item) or not isinstance(item, CONTAINERS))

    def is_watched(self, item: object) -> bool:
        return id(item) in self._paths

    def assigning(self, holder: dict[Any, Any], key: Any) -> None:
        if (path := self._paths.get(id(holder))) is None:
            super().assigning(holder, key)
        else:
            self._swapped[path] = None
            self._set[self._running].add((path, key))

    def is_as_found(self) -> bool:
        now = map(contents, self.containers.values())
        return all(map(identical, now, self._before.values())) and super().is_as_found()

    def put_back(self) -> bool:
        return bool(self._undo(self._swapped)) | super().put_back()

    def enter(self, microbatch: int) -> None:
        self._running = microbatch
        for path, items in self._views.pop(microbatch, {}).items():
            put(self.containers[path], items)
        super().enter(microbatch)

    def leave(self, microbatch: int, is_done: bool) -> None:
        super().leave(microbatch, is_done)
        views = self._undo(self._swapped)
        if views and not is_done:
            self._views[microbatch] = views

    def _undo(self, paths: Iterable[Hashable]) -> dict[Hashable, Any]:
        views = {}
        for path in paths:
            container, before = self.containers[path], self._before[path]
            if (container or before) and not identical(now := contents(container), before):
                views[path] = now
                put(container, before)
        self.changed.update(views)
        return views

    def changes(self) -> list[Change]:
        """Call at the end of a microbatch's step."""
        found, assigned = [], self._set.pop(self._running, set())
        touched = {path for path, _ in assigned}
        for path in filter(self._swapped.__contains__, self.containers):
            container = self.containers[path]
            if path not in touched and identical(contents(container), self._before[path]):
                continue
            before, now = as_table(container, self._before[path]), keyed(container)
            written = {
                key: item for key, item in now.items() if before.get(key, ABSENT) is not item or (path, key) in assigned
            }
            found.append(Change(path, written, [key for key in before if key not in now], before))
        return found

    def undo_strays(self) -> list[Hashable]:
        """Call when the batch has ended. Puts back the containers that were not expected to change, and names them."""
        self._views.clear()
        return list(self._undo(self.containers))
