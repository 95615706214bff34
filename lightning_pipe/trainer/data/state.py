"""Copies what reading changes in a loader's objects, such as a dataset's counter, to the ranks that do not read."""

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
from lightning_pipe.tree import Path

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
    """An object's attributes or closure variables, in which to look for loader state. None if it can have none."""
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
    return {name: part for name, part in vars(value).items() if not name.startswith("_")}


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return {key: part for key, part in dict(value).items() if type(key) in _SCALARS} if len(value) <= _FEW else {}
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value[:MOST_OBJECTS])) if len(value) <= _FEW or isinstance(value[0], Dataset) else {}
    return attributes(value) or {}


def walk(loader: Any) -> list[tuple[Path, Any]]:
    """The objects that a loader leads to, the nearest first."""
    found: list[tuple[Path, Any]] = [((), loader)]
    seen = {id(loader)}
    for path, value in found:
        for key, part in list(_parts(value).items()):
            if type(part) not in _SCALARS and id(part) not in seen and len(found) < MOST_OBJECTS:
                seen.add(id(part))
                found.append(((*path, key), part))
    return found


def describe(path: Path) -> str:
    return "loader" + "".join(f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path)


class Update(NamedTuple):
    """A change to one of the loader's objects, as it is sent to the other ranks."""

    path: Path
    kind: str  # "set" the value at the path; or "fill", "extend" or "update" it in place
    pickled: bytes | None  # None if it cannot be sent


class _Ends(NamedTuple):
    """A cheap snapshot of a long container, to notice changes: its length, and its first and last items."""

    length: int
    first: Any
    last: Any


class Watch:
    """Finds, on the rank that reads, what reading has changed in the loader's objects."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._allowance = loader, LARGE_CHANGES
        self._reads = 0
        self._changing: set[Path] = set()
        self.changes: list[Update] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A context that records how its block changes the loader's objects.

        Hooks' changes occur on all ranks anyway.
        """
        self._reads += 1
        is_thorough = self._reads <= FIRST_READS or self._reads.bit_count() == 1
        before, room, objects = [], MOST_ITEMS_AT_TIMES if is_thorough else MOST_ITEMS, walk(self._loader)
        for path, value in objects:
            items = value.size if isinstance(value, np.ndarray) else len(value) if isinstance(value, _MUTABLE) else 0
            if in_full := items <= max(room, _FEW) or path in self._changing:
                room -= items
            if (contents := _contents(value, in_full)) is not None:
                before.append((path, value, contents))
        try:
            yield
        finally:
            found = [change for path, value, contents in before for change in _differences(path, value, contents)]
            self._changing.update(path for path, kind, _ in found if kind in ("fill", "update"))
            known = {id(value): path for path, value in objects if not isinstance(value, tuple)}
            self.changes = [Update(path, kind, self._pickled(news, known)) for path, kind, news in found]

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


def _contents(value: Any, in_full: bool) -> Any:
    """A snapshot of the value, enough to tell later how it has changed."""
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
    """Whether loader workers can write to the tensor, which may then change at any time, and unseen."""
    return tensor.is_cpu and not tensor.is_sparse and tensor.is_shared() and tensor.nbytes <= LARGEST_SHARED


def _container_difference(value: Any, before: Any) -> tuple[str, Any] | None:
    if isinstance(before, dict):
        changed = {key: part for key, part in dict(value).items() if before.get(key, _MISSING) is not part}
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
    """A pickler that names the objects which the other ranks have too, so that they stay shared there as here."""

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
    """The unpickler for `_SharingPickler`, which looks named objects up in this rank's loader."""

    loader: Any

    def persistent_load(self, path: Any) -> Any:
        if (value := reduce(_part, path, self.loader)) is _MISSING:
            raise pickle.UnpicklingError(f"this rank has no {describe(path)}")
        return value


def apply(changes: list[Update], loader: Any) -> None:
    """Make the reader's changes on another rank.

    Containers and arrays change in place, as the script may hold them by another name.
    """
    found = []
    for path, kind, pickled in changes:  # all paths are those from before the first change
        unpickler, news = _SharingUnpickler(io.BytesIO(pickled or b"")), None
        unpickler.loader = loader
        with contextlib.suppress(Exception):
            news = unpickler.load()
        found.append((path, kind, news, reduce(_part, path[:-1], loader), reduce(_part, path, loader)))
    for path, kind, news, holder, target in found:
        if news is not None and kind == "set":
            _put(holder, path[-1], *news)
        # What is still None is opened on first use, as this rank can do by itself.
        elif target is not None and target is not _MISSING and not _edit(target, kind, news) and path:
            _put(holder, path[-1], Stale(path))


def _part(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return holder.get(key, _MISSING)
    if isinstance(holder, (list, tuple)):
        return holder[key] if isinstance(key, int) and key < len(holder) else _MISSING
    return (attributes(holder) or {}).get(key, _MISSING)


def _put(holder: Any, key: Any, value: Any = _MISSING) -> None:
    if isinstance(holder, (dict, list)):
        holder[key] = value
    elif isinstance(holder, FunctionType):
        _cells(holder)[key].cell_contents = value
    elif isinstance(holder, (type, Synchronized)):
        setattr(holder, key, value)
    elif hasattr(holder, "__dict__"):
        vars(holder)[key] = value
        if value is _MISSING:
            del vars(holder)[key]


def _edit(target: Any, kind: str, news: Any) -> bool:
    """Apply one of the reading rank's changes to a container or array, and return whether that was possible.

    The ranks may hold different things at a path, such as an earlier `Stale`.
    """
    if news is None:
        return False
    try:
        if isinstance(target, (np.ndarray, Tensor)):
            target[...] = news
            return True
        if kind == "fill":
            target.clear()
        elif kind == "update":
            news, removed = news
            for key in removed:
                target.pop(key, None)
        if isinstance(target, dict):
            for key, part in news.items():  # a Counter's `update` would add
                target[key] = part
        else:
            (target.update if isinstance(target, set) else target.extend)(news)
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
