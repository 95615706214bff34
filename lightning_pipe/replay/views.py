"""State that lies in no container, made to look like a dict, so that it is watched and put back like one."""

from collections.abc import ItemsView, Iterator, KeysView, Sequence, ValuesView
from typing import Any

import numpy as np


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
        return ValuesView(self)

    def items(self) -> Any:
        return ItemsView(self)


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


class ElementsOf(LiveDict):
    """An array's bytes under one key. They stay the same object for as long as they are equal."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self._last = array, b""

    def _now(self) -> dict[Any, Any]:
        if (found := self._array.tobytes()) != self._last:
            self._last = found
        return {"elements": self._last}

    def __setitem__(self, key: Any, value: bytes) -> None:
        self._array[...] = np.frombuffer(value, self._array.dtype).reshape(self._array.shape)
        self._last = value
