"""Loans: arguments that units fill, such as a key-value cache. Each run of a unit gets an empty copy.

The script's own object is filled only if the script reads it, by repeating the units' calls with the units opened.
"""

import io
import pickle
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor


class _TensorFinder(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []

    def persistent_id(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return None
        if type(item) is Tensor and item.is_cpu and not item.ndim and not item.requires_grad:  # a setting, as a rule
            return item.tolist(), item.dtype
        self.tensors.append(item)
        return len(self.tensors)


class _Copier(pickle.Unpickler):
    def persistent_load(self, key: Any) -> Tensor:
        return torch.tensor(key[0], dtype=key[1], device="cpu")


def contents_of(item: object) -> tuple[bytes, list[Tensor]]:
    """Pickle an object without its tensors, and return the bytes and the tensors: to copy it, or to detect a change."""
    finder = _TensorFinder(file := io.BytesIO())
    finder.dump(item)
    return file.getvalue(), finder.tensors


class Loan:
    """An argument that units fill, such as a key-value cache, with the calls that would fill the script's object."""

    def __init__(self, item: Any, empty: bytes) -> None:
        self.ref, self.empty = weakref.ref(item), empty
        self.kind: Any = type(item)
        self.calls: dict[object, Callable[[], object]] = {}  # by the unit
        self.is_recalled = self.is_filling = False
        self._done = 0  # of the calls, those whose writes the object has
        self._users = 0

    @classmethod
    def of(cls, item: Any) -> "Loan | None":
        """A `Loan` for a unit's argument, such as an empty cache. None if it has tensors or cannot be copied."""
        if callable(item) or not hasattr(item, "__dict__"):
            return None
        try:
            data, tensors = contents_of(item)
            return None if tensors else cls(item, data)
        except (TypeError, AttributeError, RuntimeError, pickle.PicklingError):
            return None

    def contents(self) -> tuple[bytes, list[Tensor]]:
        with self.without_filling():
            return contents_of(self.ref())

    def copy(self) -> Any:
        return _Copier(io.BytesIO(self.empty)).load()

    def add(self, unit: object, call: Callable[[], object], is_done: bool, first: int) -> None:
        """Record a `call` that redoes a unit's writes to the lent object, such as a cache, in case the script reads it.

        The calls recorded from index `first` on are those of the unit's children, and are dropped. `is_done` says that
        tracing has already made these writes.
        """
        is_done = is_done and self._done == len(self.calls)
        self.calls = dict([*list(self.calls.items())[:first], (unit, call)])
        self._done = len(self.calls) if is_done else min(self._done, first)
        self._set_class(is_trapped=not (self._users and is_done))

    def _set_class(self, is_trapped: bool) -> None:
        if (item := self.ref()) is not None:
            object.__setattr__(item, "__class__", _trapped(self.kind) if is_trapped else self.kind)
            _trapped(self.kind).loans[id(item)] = self

    @contextmanager
    def without_filling(self) -> Iterator[None]:
        """A context in which the lent object, such as a cache, can be read as it stands.

        Outside it, reading any attribute first repeats the units' calls that write to the object.
        """
        self._users += 1
        self._set_class(is_trapped=False)
        try:
            yield
        finally:
            self._users -= 1
            self._set_class(bool(self.calls) and not self._users and not self.is_recalled)

    def fill(self) -> None:
        with self.without_filling():
            calls, waiting = self.calls, list(self.calls.values())[self._done :]
            self.calls, self._done, self.is_filling = {}, 0, True
            try:
                for call in waiting:
                    call()
            finally:
                self.calls, self._done, self.is_filling = calls, len(calls), False

    def reset(self) -> None:
        with self.without_filling():
            vars(self.ref()).clear()
            vars(self.ref()).update(vars(self.copy()))
        self._done = 0

    def recall(self) -> None:
        """Stop giving units empty copies of the script's object, such as a cache, and redo their writes on it."""
        if self.ref() is not None and not self.is_recalled:
            self.is_recalled = True
            self.fill()

    def abandon(self) -> None:
        self.calls.clear()
        self.recall()


@cache
def _trapped(kind: type) -> Any:
    """A subclass of `kind`, swapped in as the class of a lent object such as a cache, to notice the script's reads.

    The first read of any attribute ends the loan, and repeats the units' calls so that the object has their writes.
    """
    loans = weakref.WeakValueDictionary[int, Loan]()

    def get(item: Any, name: str) -> Any:
        if name == "__class__":
            return kind
        loans[id(item)].recall()
        return getattr(item, name)

    def put(item: Any, name: str, value: Any) -> None:
        loans[id(item)].recall()
        setattr(item, name, value)

    return type(kind.__name__, (kind,), {"__getattribute__": get, "__setattr__": put, "__slots__": (), "loans": loans})
