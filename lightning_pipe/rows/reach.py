"""Finds the Python state that a step can reach: from objects, and through the code of classes and functions."""

import array
import csv
import gc
import io
import math
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from lightning_pipe.compat.internals import tensor_slots
from lightning_pipe.replay.scratch import CONTAINERS
from lightning_pipe.replay.snapshot import Snapshot, has_own_state
from lightning_pipe.replay.views import GENERATORS, AttributesOf, ItemsOf, LiveDict, has_position, state_of
from lightning_pipe.rows.doubt import is_library

Spot = tuple[Any, Any]  # a container, and a key in it
_INERT = frozenset({type(None), bool, int, float, str})
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
_MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}
_CSV_WRITER = type(csv.writer(io.StringIO()))
_DATA = (*CONTAINERS, tuple, Tensor, nn.Module, np.ndarray, types.FunctionType)
_UNDOABLE = (*GENERATORS, bytearray, array.array, io.IOBase)
_CELL = ("cell_contents",)


class _Extent(NamedTuple):
    depth: int  # of containers and plain objects below a root
    items: int  # a longer container is data: it is watched, but its items are not
    nbytes: int  # of all arrays together
    objects: float  # that are visited from one root


_QUICK, _THOROUGH = _Extent(3, 64, 1 << 16, math.inf), _Extent(8, 1024, 1 << 24, 4096)
_TENSOR_BYTES = 1 << 16  # a larger one outside the module is data


class Globals(NamedTuple):
    """A file's global variables, of which only these are searched."""

    table: dict[str, Any]
    names: tuple[str, ...]


class Survey:
    """What the roots lead to. Submodules are not entered.

    A thorough one goes further, but not into libraries' objects, whose threads may be at work.
    """

    def __init__(self, roots: Sequence[object], is_thorough: bool = False) -> None:
        self.containers: dict[Hashable, Any] = {}  # tables of attributes included
        self.iterators: list[Spot] = []  # those whose state cannot be seen
        self.writers: list[Spot] = []  # open files
        self.objects: list[Spot] = []  # all others that the script itself keeps, apart from containers and tensors
        self.tensors: list[Tensor] = []
        self._is_in_library = False
        self._is_thorough, self._extent = is_thorough, _THOROUGH if is_thorough else _QUICK
        self._seen: set[int] = set()
        self._room = self._extent.nbytes
        for position, root in enumerate(roots):
            self._most = len(self._seen) + self._extent.objects
            if isinstance(root, Globals):
                self.containers[position,] = root.table
                self._enter((position,), {name: root.table.get(name) for name in root.names}, self._extent.depth)
            else:
                self._visit(root, (position,), self._extent.depth)

    def _visit(self, item: Any, path: tuple, depth: int) -> None:
        if id(item) in self._seen or (isinstance(item, nn.Module) and len(path) > 1) or len(self._seen) > self._most:
            return
        self._seen.add(id(item))
        members: Any = {}
        was_in_library = self._is_in_library
        if isinstance(item, (*CONTAINERS, tuple)):
            if not isinstance(item, tuple):
                self.containers[path] = item
            members = keyed(item) if len(item) <= self._extent.items else {}
        elif isinstance(item, Tensor):
            if type(item) is Tensor and self._is_thorough and not item.is_nested:
                self.tensors += [item] * (item.numel() * item.itemsize <= _TENSOR_BYTES)
        elif type(item) is np.ndarray:
            if item.flags.writeable and not item.dtype.hasobject and item.nbytes <= self._room:
                self._room -= item.nbytes
                self.containers[path] = state_of(item)
        elif isinstance(item, _UNDOABLE):
            if not self._is_in_library and (view := state_of(item)) is not None:
                self.containers[path] = view
        elif is_scripts_function(item):
            self.containers[path] = vars(item)
            members = dict(enumerate([*_cells_of(item), *_defaults_of(item)])) | vars(item)
        elif slots := _slots_of(type(item)):  # type: ignore[arg-type]
            members = self.containers[path] = AttributesOf(item, slots)
        elif has_own_state(item) and not _is_installed(item) and self._may_enter(item, path):
            members = self.containers[path] = vars(item)
            self._is_in_library |= len(path) > 1 and not _is_scripts_own(item)
            if isinstance(item, nn.Module):
                of_buffers = (*path, "<buffers>")
                self.containers[of_buffers] = tensor_slots(item)[1]
        self._enter(path, members, depth)
        self._is_in_library = was_in_library

    def _may_enter(self, item: object, path: tuple) -> bool:
        return not self._is_thorough or len(path) == 1 or _is_scripts_own(item)

    def _enter(self, path: tuple, members: Any, depth: int) -> None:
        for key, member in members.items() if depth else ():
            if type(member) in _INERT or (len(path) == 1 and key in _MODULE_TABLES):
                continue
            if not isinstance(member, _DATA) and isinstance(container := self.containers.get(path), (dict, list)):
                if _is_writer(member):
                    self.writers.append((container, key))
                else:
                    if is_opaque_iterator(member):
                        self.iterators.append((container, key))
                    if not self._is_in_library:
                        self.objects.append((container, key))
            self._visit(member, (*path, key if type(key) in _INERT else id(key)), depth - 1)


def survey(roots: Sequence[object]) -> dict[Hashable, Any]:
    return Survey(roots).containers


def item_at(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key)
    return container[key] if key < len(container) else None


@contextmanager
def swapped(container: Any, key: Any, substitute: object) -> Iterator[None]:
    """What the script puts in that place meanwhile stays."""
    original, container[key] = container[key], substitute
    try:
        yield
    finally:
        if item_at(container, key) is substitute:
            container[key] = original


def is_opaque_iterator(item: object) -> bool:
    if isinstance(item, io.IOBase):
        return not has_position(item)
    return hasattr(type(item), "__next__") and not has_own_state(item)


def _is_writer(item: object) -> bool:
    return isinstance(item, _CSV_WRITER) or (isinstance(item, io.IOBase) and (item.closed or item.writable()))


def is_scripts_file(name: str) -> bool:
    return not name.startswith(_INSTALLED)


def is_scripts_frame(frame: types.FrameType) -> bool:
    return is_scripts_file(frame.f_code.co_filename) and not is_library(frame.f_globals.get("__name__", ""))


def is_scripts_function(item: object) -> bool:
    if not isinstance(item, types.FunctionType):
        return False
    return is_scripts_file(item.__code__.co_filename) and not is_library(item.__module__ or "")


def unbound(function: Any) -> Any:
    """The function behind a method or a partial one."""
    function = getattr(function, "func", function)
    return getattr(function, "__func__", function)


def _is_scripts_own(item: object) -> bool:
    return isinstance(item, (types.ModuleType, types.SimpleNamespace)) or _is_scripts_class(type(item))  # type: ignore[arg-type]


@cache
def _is_scripts_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and is_scripts_file(file) and not is_library(kind.__module__))


@cache
def _slots_of(kind: type) -> tuple[str, ...]:
    if "__dict__" in dir(kind) or not _is_scripts_class(kind):
        return ()
    if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        return ()
    members = (each for base in kind.__mro__ for each in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def _is_installed(item: object) -> bool:
    """A library's module, which has thousands of names. A step may well write to one of the user's own."""
    return isinstance(item, types.ModuleType) and not is_scripts_file(str(vars(item).get("__file__", _INSTALLED[0])))


def _cells_of(function: Any) -> Iterator[object]:
    """A cell with a plain value stands for itself, since the function may assign to it."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            value = cell.cell_contents
            if type(value) in _INERT or is_opaque_iterator(value):
                yield AttributesOf(cell, _CELL)
            elif isinstance(value, (*CONTAINERS, np.ndarray)) or is_scripts_function(value):
                yield value


def _defaults_of(function: Any) -> list[object]:
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return [each for each in defaults if isinstance(each, CONTAINERS)]


def surroundings_of(kinds: Iterable[type]) -> list[object]:
    """What the methods of these classes can write to besides their object: globals, closures and class attributes."""
    tables = [(kind, vars(kind)) for kind in kinds]
    found = reach_of(member for _, table in tables for member in table.values())
    for kind, table in tables:
        names = [name for name, value in table.items() if type(value) in (int, float, bool) and name[:2] != "__"]
        found += [AttributesOf(kind, names)] * bool(names)
    return found


def places_of(modules: Sequence[nn.Module], only_named: bool) -> list[Any]:
    """The containers that these modules' code can read: attributes, classes and globals.

    Of a file's globals, it has `only_named` those that the code names, which takes longer to look at.
    """
    kinds = {kind for module in modules for part in module.modules() for kind in type(part).__mro__[:-1]}
    own = [kind for kind in kinds if not is_library(kind.__module__)]
    places = [each for each, _ in Snapshot(modules, with_data=False).containers]
    places += gc.get_referents(*map(vars, own))  # the dicts behind the classes' proxies
    roots = surroundings_of(own)
    named = {id(each.table): ItemsOf(*each) for each in roots if only_named and isinstance(each, Globals)}
    return places + [named.get(id(each), each) for each in survey(roots).values() if not isinstance(each, LiveDict)]


def reach_of(members: Iterable[object]) -> list[object]:
    """The containers among these, and what the functions among them can write to, through the script's helpers too."""
    names: dict[int, tuple[dict[str, Any], dict[str, None]]] = {}
    found: list[object] = []
    waiting, seen = deque(members), set[int]()
    while waiting:
        if id(member := waiting.popleft()) in seen:
            continue
        if isinstance(member, (*CONTAINERS, np.ndarray)):
            found.append(member)
        elif isinstance(member, (staticmethod, classmethod, types.MethodType)):
            waiting.append(member.__func__)
        elif isinstance(member, types.FunctionType):
            seen.add(id(member))
            table, used = member.__globals__, list(_names_in(member.__code__))
            names.setdefault(id(table), (table, {}))[1].update(dict.fromkeys(used))
            waiting.extend(filter(is_scripts_function, map(table.get, used)))
            waiting.extend([getattr(member, "__wrapped__", None), *_cells_of(member), *_defaults_of(member)])
    return found + [Globals(table, tuple(name for name in named if name in table)) for table, named in names.values()]


def reach_of_hooks(hooks: Iterable[Any]) -> list[object]:
    """Of those that are the script's: functions, methods, partial ones and callable objects."""
    functions, objects = [], []
    for hook in hooks:
        owner: Any
        function: Any = unbound(hook)
        if not isinstance(function, types.FunctionType):
            function, owner = type(function).__call__, function
        else:
            owner = getattr(getattr(hook, "func", hook), "__self__", None)
        if is_scripts_function(function):
            functions.append(function)
            objects += [owner, *([*hook.args, *hook.keywords.values()] if isinstance(hook, partial) else ())]
    return [
        *reach_of(functions),
        *(each for each in objects if type(each) not in _INERT and not isinstance(each, nn.Module)),
    ]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def scripts_own(container: Any) -> Any:
    """Python and the compiler keep things of theirs among a file's globals, and those must stay."""
    if type(container) is dict and "__builtins__" in container:
        return {name: item for name, item in container.items() if name[:2] != "__"}
    return container


def keyed(container: Any) -> dict[Any, Any]:
    if isinstance(container, dict):
        return scripts_own(container)
    return dict.fromkeys(container) if isinstance(container, set) else dict(enumerate(container))
