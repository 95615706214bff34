"""State that lies in no container, made to look like a dict, so that it is watched and put back like one."""

import io
import pickle
import random
from array import array
from collections.abc import Callable, ItemsView, Iterator, KeysView, Sequence, ValuesView
from functools import partial
from typing import Any

import numpy as np

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MOST_ITEMS = 1 << 16


class LiveDict(dict):
    """It holds nothing itself."""

    def _now(self) -> dict[Any, Any]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return iter(self._now())

    def __len__(self) -> int:
        return len(self._now())

    def __contains__(self, key: Any) -> bool:
        return key in self._now()

    def __getitem__(self, key: Any) -> Any:
        return self._now()[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return self._now().get(key, default)

    def keys(self) -> Any:
        return KeysView(self)

    def values(self) -> Any:
        return _Values(self)

    def items(self) -> Any:
        return ItemsView(self)


class _Values(ValuesView):
    """It looks once, not once for each key."""

    def __init__(self, table: LiveDict) -> None:
        super().__init__(table)
        self._table = table

    def __iter__(self) -> Iterator[Any]:
        return iter(self._table._now().values())


class AttributesOf(LiveDict):
    """Some of those of a class, of a closure's cell or of an object with slots."""

    def __init__(self, owner: object, names: Sequence[str]) -> None:
        self._owner, self._names = owner, names

    def _now(self) -> dict[Any, Any]:
        return {name: getattr(self._owner, name) for name in self._names if hasattr(self._owner, name)}

    def __setitem__(self, key: Any, value: Any) -> None:
        setattr(self._owner, key, value)

    def __delitem__(self, key: Any) -> None:
        delattr(self._owner, key)


class ItemsOf(LiveDict):
    """Some of those of a dict."""

    def __init__(self, table: dict[Any, Any], keys: Sequence[Any]) -> None:
        self._table, self._keys = table, keys

    def _now(self) -> dict[Any, Any]:
        return {key: self._table[key] for key in self._keys if key in self._table}


class StateOf(LiveDict):
    """What can only be read and written whole, under one key. It stays the same object for as long as it is equal."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self._read, self._write, self._last = read, write, None

    def _now(self) -> dict[Any, Any]:
        if (found := self._read()) != self._last:
            self._last = found
        return {"state": self._last}

    def __setitem__(self, key: Any, value: Any) -> None:
        self._write(value)
        self._last = value


class Position(StateOf):
    """Of a generator or a file. A step that depends on it also changes it."""


class Draws(Position):
    def __init__(self, kind: type, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        super().__init__(read, write)
        self.kind = kind.__name__


def state_of(item: Any) -> StateOf | None:
    """Of an array, a generator of random numbers, or the position in a file that is being read."""
    if isinstance(item, np.ndarray):
        return StateOf(item.tobytes, lambda data: np.copyto(item, np.frombuffer(data, item.dtype).reshape(item.shape)))
    if isinstance(item, (bytearray, array)):
        return StateOf(lambda: item[:], partial(item.__setitem__, slice(None))) if len(item) <= _MOST_ITEMS else None
    if isinstance(item, np.random.RandomState):
        return Draws(
            type(item), lambda: pickle.dumps(item.get_state(False)), lambda data: item.set_state(pickle.loads(data))
        )
    if isinstance(item, np.random.Generator):
        bits = item.bit_generator
        return Draws(
            type(bits), lambda: pickle.dumps(bits.state), lambda data: setattr(bits, "state", pickle.loads(data))
        )
    if isinstance(item, random.Random):
        return None if isinstance(item, random.SystemRandom) else Draws(type(item), item.getstate, item.setstate)
    return Position(lambda: None if item.closed else item.tell(), item.seek) if has_position(item) else None


def has_position(file: Any) -> bool:
    """A text file stops telling it once it is iterated over."""
    return not (isinstance(file, io.TextIOBase) or file.closed or file.writable()) and file.seekable()
