"""One view of the containers that batches and step outputs are made of."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

ARRAYS = (Tensor, np.ndarray)
SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)


def is_sequence(value: object) -> bool:
    """A list or a plain tuple, whose items may be fields or rows. The items of a namedtuple are always fields."""
    return isinstance(value, list) or (isinstance(value, tuple) and not hasattr(value, "_fields"))


def fields_of(value: Any) -> dict[Any, Any] | None:
    """The children of a container by key, name or position, or None for anything else."""
    if isinstance(value, (*ARRAYS, *SCALARS, PackedSequence)):
        return None
    if is_sequence(value):
        return dict(enumerate(value))
    if isinstance(value, tuple):
        return dict(zip(value._fields, value))  # type: ignore[attr-defined]
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def rebuild(template: Any, fields: dict[Any, Any]) -> Any:
    """A container like `template` that holds `fields`. It is copied where possible, so no constructor runs again."""
    if type(template) is dict:
        return fields
    if isinstance(template, (list, tuple)):
        return getattr(template, "_make", type(template))(fields.values())
    if isinstance(template, Mapping) and not isinstance(template, MutableMapping):
        return type(template)(fields)  # type: ignore[call-arg]
    result = copy.copy(template)
    if isinstance(result, MutableMapping):
        if not isinstance(result, dict):  # a shallow copy still shares the dict that such a class wraps
            vars(result).update({name: value.copy() for name, value in vars(result).items() if type(value) is dict})
        for key, value in fields.items():
            result[key] = value
    else:
        for name, value in fields.items():
            object.__setattr__(result, name, value)  # the dataclass may be frozen
    return result


def path_to(path: str, container: object, key: object) -> str:
    """How a user would write the child `key` of the container at `path`."""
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


def leaves(value: Any) -> Iterator[Any]:
    if (fields := fields_of(value)) is None:
        yield value
    else:
        for child in fields.values():
            yield from leaves(child)


def alike(items: Sequence[Any]) -> bool:
    """Whether the items could be one per row: all of one kind, whatever their sizes. None stands in for any kind."""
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
