"""Keeps a loader's Python state, such as a dataset's counter, the same on the ranks that do not read it.

The reading rank finds what each batch has changed and sends that, so hooks see the same values on every rank.
"""

import argparse
import contextlib
import io
import operator
import pickle
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial, reduce
from itertools import islice
from multiprocessing.sharedctypes import Synchronized
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_pipe.compat.internals import version
from lightning_pipe.compat.lightning import Trainer, every
from lightning_pipe.errors import PipeError
from lightning_pipe.tree import Path, breadth_first

# Limits on what is looked at for each batch.
MOST_OBJECTS = 500
MOST_ITEMS = 10_000  # of all containers and arrays together; of the others, only the length and the ends are
MOST_ITEMS_AT_TIMES = 2_000_000  # in the first reads and then ever more seldom; what changes there is always looked at
FIRST_READS = 12
LARGEST_SHARED = 1 << 10  # bytes of a tensor in shared memory
_FEW = 32  # a container with more items holds data, and they are not looked into
# Limits on what is sent.
SMALL_CHANGE = 1 << 16
LARGE_CHANGES = 1 << 26  # the bytes of all the others together

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_MUTABLE = (dict, list, deque, set)
_MISSING = object()


def attributes(value: Any) -> Mapping[str, Any] | None:
    """The attributes or closure variables of an object that a loader refers to, to watch for changes while reading.

    None for objects that are not looked into, such as tensors, the Trainer and the standard library's.
    """
    kind = type(value)
    if kind is FunctionType:
        with contextlib.suppress(ValueError):  # an empty cell
            return {name: cell.cell_contents for name, cell in _cells(value).items()}
    if kind is MethodType:
        return {"__self__": value.__self__}
    if kind is partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if kind is Synchronized:
        return {"value": value.value}
    if isinstance(value, type):
        return _public(value) if issubclass(value, Dataset) else None
    if isinstance(value, (DataLoader, nn.Module)):
        return _public(value)
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    if isinstance(value, (Tensor, *every(Trainer))) or (
        is_standard and kind not in (SimpleNamespace, argparse.Namespace)
    ):
        return None
    found = getattr(value, "__dict__", None)
    return {**found, "__class__": kind} if found is not None and isinstance(value, Dataset) else found


def _public(value: Any) -> dict[str, Any]:
    return {name: child for name, child in vars(value).items() if not name.startswith("_")}


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return {key: child for key, child in dict(value).items() if type(key) in _SCALARS} if len(value) <= _FEW else {}
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value[:MOST_OBJECTS])) if len(value) <= _FEW or isinstance(value[0], Dataset) else {}
    return attributes(value) or {}


def objects_of(loader: Any) -> list[tuple[Path, Any]]:
    """The objects that a loader refers to, such as its dataset and sampler, with their paths, the nearest first."""

    def children(path: Path, value: Any) -> list[tuple[Any, Any]]:
        return [(key, child) for key, child in list(_children(value).items()) if type(child) not in _SCALARS]

    return list(islice(breadth_first([loader], children), MOST_OBJECTS))


def describe(path: Path) -> str:
    return "loader" + "".join(f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path)


class Update(NamedTuple):
    """A change that reading a batch has made to a loader or its dataset, as sent to the ranks that do not read it."""

    path: Path
    kind: str  # "set" the value at the path; or "fill", "extend" or "update" it in place
    pickled: bytes | None  # None if it cannot be sent


class _Ends(NamedTuple):
    """A cheap snapshot of a long container, to notice changes: its length, and its first and last items."""

    length: int
    first: Any
    last: Any


class Watch:
    """Finds what reading a batch changes in a loader and its dataset, by comparing snapshots from before and after."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._allowance = loader, LARGE_CHANGES
        self._reads = 0
        self._changing: set[Path] = set()
        self.changes: list[Update] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A context around a read of the loader, after which `changes` lists what that has changed in its objects."""
        self._reads += 1
        is_thorough = self._reads <= FIRST_READS or self._reads.bit_count() == 1
        before, room, objects = [], MOST_ITEMS_AT_TIMES if is_thorough else MOST_ITEMS, objects_of(self._loader)
        for path, value in objects:
            items = value.size if isinstance(value, np.ndarray) else len(value) if isinstance(value, _MUTABLE) else 0
            if in_full := items <= max(room, _FEW) or path in self._changing:
                room -= items
            if (snapshot := _snapshot(value, in_full)) is not None:
                before.append((path, value, snapshot))
        try:
            yield
        finally:
            found = [change for path, value, snapshot in before for change in _differences(path, value, snapshot)]
            self._changing.update(path for path, kind, _ in found if kind in ("fill", "update"))
            known = {id(value): path for path, value in objects if not isinstance(value, tuple)}
            self.changes = [Update(path, kind, self._pickled(content, known)) for path, kind, content in found]

    def _pickled(self, value: Any, known: dict[int, Path]) -> bytes | None:
        file = _BoundedFile(max(self._allowance, SMALL_CHANGE))
        try:
            _SharingPickler(file, known, value).dump(value)
        except Exception:  # too large, or an open file or the like
            pickled = None
        else:
            pickled = file.getvalue()
        if file.asked > SMALL_CHANGE:
            self._allowance -= file.asked
        return pickled


def _snapshot(value: Any, in_full: bool) -> Any:
    """A snapshot of a loader, its dataset or an object in them, to tell later what reading a batch has changed.

    Without `in_full`, it keeps only a container's length and ends, and nothing of a NumPy array.
    """
    if isinstance(value, _MUTABLE):
        if in_full:
            return dict(value) if isinstance(value, dict) else list(value)
        return _Ends(len(value), next(iter(value)), None if isinstance(value, set) else next(reversed(value)))
    if isinstance(value, np.ndarray):
        return value.tobytes() if in_full and value.flags.writeable else None
    if type(value) is Tensor:
        return version(value)
    return None if (named := attributes(value)) is None else dict(named)


def _differences(path: Path, value: Any, before: Any) -> Iterator[tuple[Path, str, Any]]:
    if isinstance(value, _MUTABLE):
        if (difference := _container_difference(value, before)) is not None:
            yield path, *difference
    elif isinstance(value, np.ndarray):
        if value.tobytes() != before:
            yield path, "fill", value
    elif isinstance(value, Tensor):
        if version(value) != before or _is_open_to_workers(value):
            yield path, "fill", value
    else:
        now = dict(attributes(value) or {})
        for name in now.keys() | before.keys():
            if now.get(name, _MISSING) is not before.get(name, _MISSING) or type(value) is Synchronized:
                yield (*path, name), "set", (now[name],) if name in now else ()


def _is_open_to_workers(tensor: Tensor) -> bool:
    """Whether this is a small tensor in shared memory, which a loader's worker processes may change unnoticed.

    The reading rank therefore sends it to the other ranks with every batch.
    """
    return tensor.is_cpu and not tensor.is_sparse and tensor.is_shared() and tensor.nbytes <= LARGEST_SHARED


def _container_difference(value: Any, before: Any) -> tuple[str, Any] | None:
    if isinstance(before, dict):
        changed = {key: child for key, child in dict(value).items() if before.get(key, _MISSING) is not child}
        removed = before.keys() - value.keys()
        if removed or not changed.keys().isdisjoint(before):
            return "update", (changed, removed)
        return ("extend", changed) if changed else None
    added = len(value) - (before.length if isinstance(before, _Ends) else len(before))
    if isinstance(before, list):
        has_only_grown = added >= 0 and all(map(operator.is_, before, list(value)))
    elif added < 0 or next(iter(value)) is not before.first:
        has_only_grown = False
    else:
        has_only_grown = isinstance(value, set) or next(islice(reversed(value), added, None)) is before.last
    if not has_only_grown or (added and isinstance(value, set)):
        return "fill", value
    if not added:
        return None
    tail = list(islice(reversed(value), added))[::-1]
    return "extend", {key: value[key] for key in tail} if isinstance(value, dict) else tail


class _BoundedFile(io.BytesIO):
    """A buffer that raises once it would pass a limit, to stop the pickling of large state early."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit, self.asked = limit, 0

    def expect(self, size: int) -> None:
        self.asked = self.tell() + size
        if self.asked > self._limit:
            raise OverflowError

    def write(self, data: Any) -> int:
        self.expect(memoryview(data).nbytes)
        return super().write(data)


class _SharingPickler(pickle.Pickler):
    """A pickler for changed loader state that writes references to the loader's existing objects as their paths.

    The receiving rank then links to its own objects instead of getting copies.
    """

    def __init__(self, file: _BoundedFile, known: dict[int, Path], root: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._file, self._known, self._root = file, known, root

    def persistent_id(self, value: Any) -> list[Any] | None:
        return None if value is self._root or id(value) not in self._known else list(self._known[id(value)])

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return NotImplemented
        self._file.expect(value.numel() * value.itemsize)
        return value.detach().cpu().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # a view would take its base along


class _SharingUnpickler(pickle.Unpickler):
    """Unpickles changed loader state from the reading rank, and resolves the paths in it to this rank's own objects."""

    loader: Any

    def persistent_load(self, path: Any) -> Any:
        if (value := reduce(_child, path, self.loader)) is _MISSING:
            raise pickle.UnpicklingError(f"this rank has no {describe(path)}")
        return value


def apply(changes: list[Update], loader: Any) -> None:
    """Apply to this rank's copy of a loader the changes that reading has made on another rank.

    Containers and arrays are changed in place, since the script may hold other references to them.
    """
    found = []
    for path, kind, pickled in changes:  # all paths are those from before the first change
        unpickler, content = _SharingUnpickler(io.BytesIO(pickled or b"")), None
        unpickler.loader = loader
        with contextlib.suppress(Exception):
            content = unpickler.load()
        found.append((path, kind, content, reduce(_child, path[:-1], loader), reduce(_child, path, loader)))
    for path, kind, content, parent, target in found:
        if content is not None and kind == "set":
            _put(parent, path[-1], *content)
        # What is still None is opened on first use, as this rank can do by itself.
        elif target is not None and target is not _MISSING and not _edit(target, kind, content) and path:
            _put(parent, path[-1], Stale(path))


def _child(parent: Any, key: Any) -> Any:
    if isinstance(parent, dict):
        return parent.get(key, _MISSING)
    if isinstance(parent, (list, tuple)):
        return parent[key] if isinstance(key, int) and key < len(parent) else _MISSING
    return (attributes(parent) or {}).get(key, _MISSING)


def _put(parent: Any, key: Any, value: Any = _MISSING) -> None:
    if isinstance(parent, (dict, list)):
        parent[key] = value
    elif isinstance(parent, FunctionType):
        _cells(parent)[key].cell_contents = value
    elif isinstance(parent, (type, Synchronized)):
        setattr(parent, key, value)
    elif hasattr(parent, "__dict__"):
        vars(parent)[key] = value
        if value is _MISSING:
            del vars(parent)[key]


def _edit(target: Any, kind: str, content: Any) -> bool:
    """Apply one change from the rank that reads the loader to a container or array in place. False if that fails."""
    if content is None:
        return False
    try:
        if isinstance(target, (np.ndarray, Tensor)):
            target[...] = content
            return True
        if kind == "fill":
            target.clear()
        elif kind == "update":
            content, removed = content
            for key in removed:
                target.pop(key, None)
        if isinstance(target, dict):
            for key, child in content.items():  # a Counter's `update` would add
                target[key] = child
        else:
            (target.update if isinstance(target, set) else target.extend)(content)
    except Exception:
        return False
    return True


class Stale:
    """A marker in place of loader state that could not be sent. It raises on use, so that nothing reads an old copy."""

    def __init__(self, path: Path) -> None:
        self.__name = describe(path)

    def __repr__(self) -> str:
        return f"<{self.__name}, which only the rank that reads the loader has>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: Any) -> Any:
        raise PipeError(
            f"`{self.__name}` changes as the data is read, which this rank does not do, and it cannot be sent here: it "
            f"is not picklable, or the changes of over {SMALL_CHANGE >> 10} KiB have come to {LARGE_CHANGES >> 20} "
            "MiB. Use it under `if trainer.is_global_zero`, or keep what the hook needs in a smaller attribute."
        )

    __bool__ = __len__ = __iter__ = __contains__ = __getitem__ = __setitem__ = __eq__ = __array__ = _refuse
    __hash__ = object.__hash__
