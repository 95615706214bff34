"""Helpers for the dicts, lists and dataclasses that make up a batch or a step's output."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_pipe.tree import ARRAYS, SCALARS, fields_of, is_sequence, rebuild


def path_to(path: str, container: object, key: object) -> str:
    """The Python expression for a container's child, such as `batch['x']` or `batch.x`, for error messages."""
    return f"{path}[{key!r}]" if isinstance(container, Mapping) or is_sequence(container) else f"{path}.{key}"


def only_scalars(items: Iterable[object]) -> bool:
    return all(issubclass(kind, SCALARS) for kind in set(map(type, items)))


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of the containers in `value`, with `function` applied to each tensor and array."""
    if isinstance(value, ARRAYS):
        return function(value)
    if type(value) is list and only_scalars(value):
        return value.copy()
    if (fields := fields_of(value)) is None:
        return value
    return rebuild(value, {key: map_arrays(function, child) for key, child in fields.items()})


def alike(items: Sequence[Any]) -> bool:
    """Whether a list's items look like one item for each row, and not like separate fields as in `[x, y]`.

    They do if all are arrays of one dtype and number of dimensions, dicts that share a key, numbers, lists that begin
    with such items, or other objects of one type. None and empty lists match anything.
    """
    present = [item for item in items if item is not None and not (is_sequence(item) and not item)]
    if present and all(isinstance(item, Mapping) for item in present):
        keys = [set(item) for item in present if item]
        return not keys or bool(set.intersection(*keys))
    return len(set(map(_kind, present))) <= 1


def _kind(value: Any) -> object:
    if isinstance(value, ARRAYS):
        return value.ndim, value.dtype if isinstance(value, Tensor) else value.dtype.kind
    if is_sequence(value):
        return list, (_kind(value[0]) if value else None)
    return float if isinstance(value, (int, float)) else type(value)
