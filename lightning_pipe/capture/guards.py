"""Guards: records of the Python state, such as attributes and globals, that a unit read while it was traced.

A guard watches only the names that occur in the code that ran, starting from the unit's modules and its globals.
"""

import gc
import io
import logging
import random
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, Token
from functools import partial
from itertools import chain, compress
from operator import is_, is_not
from types import BuiltinMethodType, CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pipe.capture.deferred import Deferred
from lightning_pipe.compat import internals, module_hooks

_ABSENT = object()
_SCALARS = (int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_CONTAINERS = (dict, list, set, deque)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
# Their state changes when they are used, where nothing can look at it.
_UNGUARDABLE = (Iterator, io.IOBase, np.ndarray, *_GENERATORS)
_UNWATCHED = ("torch", "lightning_pipe", "logging", "warnings", "contextlib", "typing", "abc", "weakref", "importlib")
_LONG = 256  # of a longer container only the length is watched
_MOST_ENTRIES = 20_000


class _Contents(NamedTuple):
    container: Any
    items: Any  # a copy

    @property
    def has_changed(self) -> bool:
        return not _same([*chain(*_views(self.container))], [*chain(*_views(self.items))])

    def now(self) -> "_Contents":
        return _Contents(self.container, self.container.copy())

    def put(self) -> None:
        self.container.clear()
        (self.container.extend if isinstance(self.container, (list, deque)) else self.container.update)(self.items)


class _Binding(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    value: Any

    @property
    def has_changed(self) -> bool:
        return not _same([self.read()], [self.value])

    def now(self) -> "_Binding":
        return self._replace(value=self.read())

    def put(self) -> None:
        self.write(self.value)


class _ContextVariable:
    """Lets a guard read and restore a `ContextVar` like any other variable, even when it is unset."""

    def __init__(self, variable: ContextVar) -> None:
        self._variable, self._tokens = variable, list[Token]()

    def read(self) -> Any:
        try:
            return self._variable.get()
        except LookupError:
            return _ABSENT

    def write(self, value: Any) -> None:
        if self._tokens:
            self._variable.reset(self._tokens.pop())
        if value is not _ABSENT and self.read() is not value:
            self._tokens.append(self._variable.set(value))


Entry = _Contents | _Binding


class _Snapshot(NamedTuple):
    """All that a guard watches, flattened into lists, so that checking the guard is one fast comparison."""

    views: list[Any]  # of the containers
    readers: list[Callable[[], Any]]  # of the bindings
    expected: list[Any]
    sizes: list[int]  # of the containers
    owners: list[Entry]  # of each expected item


class Guard:
    """A record of the Python state that a call has read, to check later whether its trace is still valid.

    It is filled while the call is traced under `watching`, with each variable's value from before the call used it.
    """

    def __init__(self, modules: Sequence[nn.Module], roots: Iterable[object], runs_own_hooks: bool = False) -> None:
        self.is_complete = True  # false if the code may have used something that cannot be watched
        self.tensors: dict[int, Tensor] = {}
        self.copies = 0  # made of those tensors before a write. A program that reads the originals is then stale.
        self._entries: dict[tuple, Entry] = {}
        self._names, self._code = {"forward", "__call__"}, set[CodeType]()
        self._namespaces: dict[int, tuple[Any, Callable[[str, Any], None]]] = {}
        self._seen: dict[int, object] = {id(each): each for each in modules}
        self._snapshot: _Snapshot | None = None
        self._collector: int | None = None  # the thread that is collecting garbage
        for index, module in enumerate(modules):
            self._watch_module(module, with_hooks=index > 0 or runs_own_hooks)
        for table in module_hooks.global_backward_hooks() if runs_own_hooks else ():
            self._watch_contents(table)
        for each in roots:
            self._follow(each)

    @property
    def names(self) -> frozenset[str]:
        """The names that occur in the code that has run."""
        return frozenset(self._names)

    def holds(self) -> bool:
        return _same(*self._compared())

    def _compared(self) -> tuple[list[Any], list[Any]]:
        """The present and the recorded values of everything that the guard watches, as two lists."""
        if (snapshot := self._snapshot) is None:
            whole = [each for each in self._entries.values() if isinstance(each, _Contents)]
            bindings = [each for each in self._entries.values() if isinstance(each, _Binding)]
            recorded = [(each, view) for each in whole for view in _views(each.items)]
            expected = [*chain(*(view for _, view in recorded)), *(each.value for each in bindings)]
            views, readers = (
                [view for each in whole for view in _views(each.container)],
                [each.read for each in bindings],
            )
            sizes, owners = [len(view) for _, view in recorded], [each for each, view in recorded for _ in view]
            snapshot = self._snapshot = _Snapshot(views, readers, expected, sizes, [*owners, *bindings])
        return [*chain.from_iterable(snapshot.views), *[read() for read in snapshot.readers]], snapshot.expected

    def changes(self) -> list[Entry]:
        """The watched variables and containers that have changed since the trace, each with its recorded value."""
        found, expected = self._compared()
        assert self._snapshot is not None
        suspects: Iterable[Entry] = self._entries.values()
        if list(map(len, self._snapshot.views)) == self._snapshot.sizes:
            owners = compress(self._snapshot.owners, map(is_not, found, expected))
            suspects = {id(each): each for each in owners}.values()
        return [each for each in suspects if each.has_changed]

    @property
    def reads_deferred(self) -> bool:
        """Whether the guarded state has a deferred tensor, such as an attribute that a hook has computed from a weight.

        The unit cannot then be one node: the tensor is not among its inputs, so it would have no data when that runs.
        """
        return any(type(each) is Deferred for each in self.tensors.values())

    def has_new_tensors(self) -> bool:
        """Whether the guarded call has left a new tensor in an attribute, global or container of the script's."""
        changed = [each.now() for each in self._entries.values() if each.has_changed]
        found = internals.leaves([each.items if isinstance(each, _Contents) else each.value for each in changed])
        return any(isinstance(each, Tensor) and id(each) not in self.tensors for each in found)

    def undo(self) -> None:
        """Restore the watched state to its recorded values, as after a trial that has changed it."""
        for each in self.changes():
            each.put()

    def include(self, inner: "Guard") -> None:
        self._entries, self._snapshot = inner._entries | self._entries, None
        self.tensors |= inner.tensors
        self.is_complete &= inner.is_complete

    def keep_contents(self, tensor: Tensor) -> None:
        """Save a copy of a tensor that the guard watches, just before an in-place write changes it.

        The guard then no longer holds, and a call that was captured earlier can still run with the old contents.
        """
        copy, self._snapshot = tensor.detach().clone(), None
        for key, entry in self._entries.items():
            if isinstance(entry, _Binding):
                self._entries[key] = entry._replace(value=copy) if entry.value is tensor else entry
            elif isinstance(entry.items, (dict, list)):
                places = entry.items.items() if isinstance(entry.items, dict) else enumerate(entry.items)
                self._entries[key] = entry = _Contents(entry.container, entry.items.copy())
                for place in [place for place, each in places if each is tensor]:
                    entry.items[place] = copy
        del self.tensors[id(tensor)]
        self.copies += 1

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = sys.gettrace()
        gc.callbacks.append(self._on_collection)
        sys.settrace(self._entered)
        try:
            yield
        finally:
            gc.callbacks.remove(self._on_collection)
            if sys.gettrace() == self._entered:  # or else a debugger has taken over
                sys.settrace(before)
            else:
                self.is_complete = False

    def _on_collection(self, phase: str, _: object) -> None:
        """Pause the guard during garbage collection, since finalizers are not the call's code."""
        self._collector = threading.get_ident() if phase == "start" else None

    def _entered(self, frame: FrameType, event: str, argument: Any) -> None:
        if (code := frame.f_code) in self._code or self._collector == threading.get_ident():
            return
        if not _is_watched(_package_of(frame)):
            self._code.add(code)
        elif not _serves_torch(frame):
            self._code.add(code)
            new = {*code.co_names, *(each for each in code.co_consts if type(each) is str)} - self._names
            self._names |= new
            for namespace, write in list(self._namespaces.values()):
                self._watch_names(namespace, write, new)
            self._add_namespace(frame.f_globals)

    def _watch_module(self, module: nn.Module, with_hooks: bool) -> None:
        """Add all of a module's attributes to the guard, since it cannot see which of them torch's own code reads."""
        attributes = vars(module)
        self._watch_contents(attributes)
        for name, value in attributes.items():
            if isinstance(value, Tensor):
                self.tensors[id(value)] = value
            elif isinstance(value, _CONTAINERS) and module_hooks.is_watched_table(name, with_hooks):
                self._watch_contents(value)
        self._add_object(module)

    def _watch_contents(self, container: Any) -> None:
        if len(container) > (_MOST_ENTRIES if isinstance(container, deque) else _LONG):  # a full one keeps its length
            self._watch((id(container),), container.__len__, lambda _: None)
        else:
            self._entries.setdefault((id(container),), _Contents(container, container.copy()))
            self._snapshot = None

    def _watch(self, key: tuple, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        if key not in self._entries:
            self._entries[key], self._snapshot = _Binding(read, write, value := read()), None
            self._follow(value)

    def _add_object(self, item: Any) -> None:
        if isinstance(attributes := getattr(item, "__dict__", None), dict):
            if 0 < len(attributes) <= _LONG and all(isinstance(each, _SCALARS) for each in attributes.values()):
                self._watch_contents(attributes)  # settings, which may be read under a computed name
            self._add_namespace(attributes)
        for kind in (item if isinstance(item, type) else type(item)).__mro__:
            if _is_watched(kind.__module__) and kind.__module__ != "builtins":
                self._add_namespace(vars(kind), partial(_set_attribute, kind), kind)
                for name in () if isinstance(item, type) else vars(kind).get("__slots__", ()):
                    self._watch(
                        (id(item), name), partial(getattr, item, name, _ABSENT), partial(_set_attribute, item, name)
                    )

    def _add_namespace(self, namespace: Any, write: Callable[[str, Any], None] | None = None, of: Any = None) -> None:
        if namespace is vars(threading):  # its table of threads changes at any time, and must never be put back
            return
        if (key := id(of or namespace)) not in self._namespaces:
            self._namespaces[key] = namespace, write or partial(_set_item, namespace)
            self._watch_names(*self._namespaces[key], self._names)

    def _watch_names(self, namespace: Any, write: Callable[[str, Any], None], names: set[str]) -> None:
        for name in namespace.keys() & names:
            if (id(namespace),) in self._entries:
                self._follow(namespace[name])
            elif not name.startswith("__") or name == "__call__":
                self._watch((id(namespace), name), partial(namespace.get, name, _ABSENT), partial(write, name))

    def _follow(self, item: Any) -> None:
        if isinstance(item, (*_SCALARS, logging.Logger)) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if len(self._entries) > _MOST_ENTRIES or isinstance(item, _UNGUARDABLE):
            self.is_complete = False
        elif isinstance(item, Tensor):
            self.tensors[id(item)] = item
        elif isinstance(item, (*_CONTAINERS, tuple, frozenset)):
            if isinstance(item, _CONTAINERS):
                self._watch_contents(item)
            for each in list(_views(item)[-1]) if len(item) <= _LONG else ():
                self._follow(each)
        elif isinstance(item, weakref.ref):
            self._follow(item())
        elif isinstance(item, ContextVar):
            self._watch((id(item),), (variable := _ContextVariable(item)).read, variable.write)
        elif isinstance(item, ModuleType):
            if _is_watched(item.__name__):
                self._add_namespace(vars(item))
        elif not self._follow_callable(item):
            self._add_object(item)

    def _follow_callable(self, item: Any) -> bool:
        if isinstance(item, (MethodType, BuiltinMethodType, staticmethod, classmethod)):
            parts = [getattr(item, "__self__", None), getattr(item, "__func__", None)]
        elif isinstance(item, partial):
            parts = [item.func, *item.args, *item.keywords.values()]
        elif isinstance(item, FunctionType):
            parts = [getattr(item, "__wrapped__", None)]
            if _is_watched(item.__globals__.get("__name__") or ""):
                parts += item.__defaults__ or ()
                for cell in item.__closure__ or ():
                    self._watch((id(cell),), partial(_contents_of, cell), partial(setattr, cell, "cell_contents"))
        else:
            return False
        for each in parts:
            self._follow(each)
        return True


def _set_attribute(item: Any, name: str, value: Any) -> None:
    delattr(item, name) if value is _ABSENT else setattr(item, name, value)


def _set_item(namespace: dict[str, Any], name: str, value: Any) -> None:
    namespace.pop(name) if value is _ABSENT else namespace.update({name: value})


def _is_watched(module: str) -> bool:
    return module.partition(".")[0] not in _UNWATCHED


def _serves_torch(frame: FrameType) -> bool:
    """Whether a stack frame is standard library code that torch called, whose globals and caches guards ignore."""
    caller = frame
    while _package_of(caller) in sys.stdlib_module_names and caller.f_back is not None:
        caller = caller.f_back
    return caller is not frame and _package_of(caller) == "torch"


def _package_of(frame: FrameType) -> str:
    return (frame.f_globals.get("__name__") or "").partition(".")[0]


def _contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _views(container: Any) -> tuple[Any, ...]:
    """Live views of all that a container holds: a dict's keys and then its values, or any other container itself."""
    kind: Any = OrderedDict if isinstance(container, OrderedDict) else dict
    return (kind.keys(container), kind.values(container)) if isinstance(container, dict) else (container,)


def _same(found: Any, expected: Any) -> bool:
    if len(found) != len(expected):
        return False
    return all(map(is_, found, expected)) or all(
        one is other or _equal(one, other) for one, other in zip(found, expected)
    )


def _equal(one: Any, other: Any) -> bool:
    """Whether a guarded variable's present value equals its recorded one, given that they are different objects.

    Scalars, lists and tuples are compared by value. Anything else counts as changed.
    """
    if type(one) is not type(other):
        return False
    if type(one) in (list, tuple):
        return _same(one, other)
    return isinstance(one, _SCALARS) and one == other
