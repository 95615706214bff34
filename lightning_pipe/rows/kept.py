"""The Python state that a step may write to. Each microbatch starts from the batch's, and its changes are set aside."""

import site
import sysconfig
import types
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from lightning_pipe.compat.internals import tensor_slots
from lightning_pipe.replay import scratch
from lightning_pipe.replay.scratch import ABSENT, CONTAINERS, Scratch, Slot, identical, refill
from lightning_pipe.replay.snapshot import has_own_state
from lightning_pipe.rows.doubt import is_library

_DEPTH = 3  # of containers and plain objects below a root
_SEARCHED = 64  # a longer container is data: it is watched, but its items are not
_INERT = frozenset({type(None), bool, int, float, str})
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}


class Change(NamedTuple):
    """What one microbatch did to one container. Lists and the like are keyed by position."""

    path: Hashable
    written: dict[Any, Any]
    removed: list[Any]
    before: dict[Any, Any]


def survey(roots: Sequence[object], iterators: list[tuple[Any, Any]] | None = None) -> dict[Hashable, Any]:
    """The containers that the roots lead to, their tables of attributes included. Submodules are not entered.

    `iterators` gains the container and the key of each iterator whose state cannot be seen.
    """
    found: dict[Hashable, Any] = {}
    seen: set[int] = set()

    def visit(item: Any, path: tuple, depth: int) -> None:
        if id(item) in seen or (isinstance(item, nn.Module) and len(path) > 1):
            return
        seen.add(id(item))
        if isinstance(item, (*CONTAINERS, tuple)):
            if not isinstance(item, tuple):
                found[path] = item
            members = _keyed(item) if len(item) <= _SEARCHED else {}
        elif has_own_state(item) and not _is_installed(item):
            members = found[path] = vars(item)
            if isinstance(item, nn.Module):
                of_buffers = (*path, "<buffers>")
                found[of_buffers] = tensor_slots(item)[1]
        else:
            return
        for key, member in members.items() if depth else ():
            if type(member) not in _INERT and not (len(path) == 1 and key in _MODULE_TABLES):
                enter(found.get(path), key, member, path, depth - 1)

    def enter(container: Any, key: Any, member: Any, path: tuple, depth: int) -> None:
        if not is_opaque_iterator(member):
            visit(member, (*path, key if type(key) in _INERT else id(key)), depth)
        elif iterators is not None and container is not None:
            iterators.append((container, key))

    for position, root in enumerate(roots):
        if isinstance(root, Globals):
            found[position,] = root.table
            for name in root.names:
                enter(root.table, name, root.table.get(name), (position,), _DEPTH - 1)
        else:
            visit(root, (position,), _DEPTH)
    return found


def is_opaque_iterator(item: object) -> bool:
    return hasattr(type(item), "__next__") and not has_own_state(item)


def _is_installed(item: object) -> bool:
    """A library's module, which has thousands of names. A step may well write to one of the user's own."""
    return isinstance(item, types.ModuleType) and str(vars(item).get("__file__", _INSTALLED[0])).startswith(_INSTALLED)


class Globals(NamedTuple):
    """A file's global variables, of which only these are searched."""

    table: dict[str, Any]
    names: tuple[str, ...]


def surroundings_of(kinds: Iterable[type]) -> list[object]:
    """What the methods of these classes can write to besides their object: globals, closures and class attributes."""
    return reach_of(member for kind in kinds for member in vars(kind).values())


def reach_of(members: Iterable[object]) -> list[object]:
    """The containers among these, and what the functions among them can write to, through the script's helpers too."""
    names: dict[int, tuple[dict[str, Any], dict[str, None]]] = {}
    found: list[object] = []
    waiting, seen = deque(members), set[int]()
    while waiting:
        if id(member := waiting.popleft()) in seen:
            continue
        seen.add(id(member))
        if isinstance(member, CONTAINERS):
            found.append(member)
        elif isinstance(member, (staticmethod, classmethod, types.MethodType)):
            waiting.append(member.__func__)
        elif isinstance(member, types.FunctionType):
            table, used = member.__globals__, list(_names_in(member.__code__))
            names.setdefault(id(table), (table, {}))[1].update(dict.fromkeys(used))
            waiting.extend(filter(is_scripts_function, map(table.get, used)))
            waiting.append(getattr(member, "__wrapped__", None))
            for cell in member.__closure__ or ():
                with suppress(ValueError):  # not assigned yet
                    is_wanted = isinstance(cell.cell_contents, CONTAINERS) or is_scripts_function(cell.cell_contents)
                    waiting.extend([cell.cell_contents] * is_wanted)
    return found + [Globals(table, tuple(name for name in named if name in table)) for table, named in names.values()]


def is_scripts_function(item: object) -> bool:
    if not isinstance(item, types.FunctionType):
        return False
    return not (item.__code__.co_filename.startswith((*_INSTALLED, "<frozen")) or is_library(item.__module__ or ""))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _scripts_own(container: Any) -> Any:
    """Python and the compiler keep things of theirs among a file's globals, and those must stay."""
    if type(container) is dict and "__builtins__" in container:
        return {name: item for name, item in container.items() if name[:2] != "__"}
    return container


def contents(container: Any) -> Any:
    return scratch.contents(_scripts_own(container))


def _keyed(container: Any) -> dict[Any, Any]:
    if isinstance(container, dict):
        return _scripts_own(container)
    return dict.fromkeys(container) if isinstance(container, set) else dict(enumerate(container))


def put(container: Any, items: list[Any]) -> None:
    """A table of attributes is never emptied, since other threads may be reading it."""
    if not isinstance(container, dict):
        refill(container, items)
        return
    wanted = as_table(container, items)
    for key in _scripts_own(container).keys() - wanted.keys():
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


class Kept(Scratch):
    """Only the containers that are `changing` are swapped as microbatches take turns, or all if that is None.

    `slots` are the working space that the probe found. Those outside the roots' reach are left to the base class.
    """

    def __init__(self, roots: Sequence[object], changing: Collection[Hashable] | None, slots: Sequence[Slot]) -> None:
        self.containers = survey(roots)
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
            before, now = as_table(container, self._before[path]), _keyed(container)
            written = {
                key: item for key, item in now.items() if before.get(key, ABSENT) is not item or (path, key) in assigned
            }
            found.append(Change(path, written, [key for key in before if key not in now], before))
        return found

    def undo_strays(self) -> list[Hashable]:
        """Call when the batch has ended. Puts back the containers that were not expected to change, and names them."""
        self._views.clear()
        return list(self._undo(self.containers))
