"""Walks and rebuilds nested values: batches, the arguments and results of calls, and checkpoints."""

import copy
import dataclasses
from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

ARRAYS = (Tensor, np.ndarray)
SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
PLAIN = frozenset({int, bool, str, type(None), torch.dtype})
Path = tuple[Any, ...]  # the keys, names and positions that lead to a value


def is_sequence(value: object) -> bool:
    """Whether the value is a list or a plain tuple, as opposed to a namedtuple, whose items have names."""
    return isinstance(value, list) or (isinstance(value, tuple) and not hasattr(value, "_fields"))


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, (type, torch.nn.Module))


def fields_of(value: Any) -> dict[Any, Any] | None:
    """The children of a dict, list, tuple or dataclass by key, position or name. None for any other value."""
    if isinstance(value, (*ARRAYS, *SCALARS, PackedSequence)):
        return None
    if is_sequence(value):
        return dict(enumerate(value))
    if isinstance(value, tuple):
        return dict(zip(value._fields, value))  # type: ignore[attr-defined]
    if isinstance(value, Mapping):
        return dict(value.items())
    if _is_record(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def rebuild(template: Any, fields: dict[Any, Any]) -> Any:
    """A container of `template`'s class with the children `fields`, the inverse of `fields_of`.

    It copies `template` where possible, so that no constructor runs again.
    """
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


def walk(
    value: Any, children: Callable[[Any], dict | None] = fields_of, path: Path = (), depth: int | None = None
) -> Iterator[tuple[Path, Any]]:
    """Each leaf of a nested value, with the keys that lead to it. What lies `depth` keys down counts as a leaf."""
    if len(path) == depth or (fields := children(value)) is None:
        yield path, value
    else:
        for key, child in fields.items():
            yield from walk(child, children, (*path, key), depth)


def leaves(value: Any) -> Iterator[Any]:
    return (leaf for _, leaf in walk(value))


# For what a script keeps in its own objects.
_LONG = 10_000  # a longer container is data


def breadth_first(
    roots: Iterable[Any], children: Callable[[Path, Any], Iterable[tuple[Any, Any]]]
) -> Iterator[tuple[Path, Any]]:
    """Each object that the roots lead to, once and the nearest first, with its path from a root.

    `children(path, item)` gives the keys and values to follow from an object. They may form cycles.
    """
    found: list[tuple[Path, Any]] = [((), root) for root in {id(each): each for each in roots}.values()]
    seen = {id(root) for _, root in found}
    for path, item in found:
        yield path, item
        for key, child in children(path, item):
            if id(child) not in seen:
                seen.add(id(child))
                found.append(((*path, key), child))


def reachable(roots: Iterable[Any], depth: int, is_leaf: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield each object that at most `depth` item or attribute lookups lead to from `roots`, once, nearest first.

    It does not look inside those for which `is_leaf` holds, nor inside very long containers.
    """

    def children(path: Path, item: Any) -> Iterable[tuple[Any, Any]]:
        if len(path) == depth or is_leaf(item):
            return ()
        members = item if isinstance(item, (dict, list, tuple, set, deque)) else getattr(item, "__dict__", ())
        if len(members) > _LONG:
            return ()
        return list(members.items() if isinstance(members, Mapping) else enumerate(members))

    return (item for _, item in breadth_first(roots, children))


# For calls. Mappings of other classes than these may compute their items, so they count as objects.
_DICTS = (dict, UserDict)


class Arguments:
    """A call's nested arguments, flattened in a fixed order into `tensors`, `plain` values like ints, and `objects`."""

    __slots__ = ("objects", "plain", "tensors")

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.plain: list[Any] = []
        self.objects: list[Any] = []
        self._add(args)
        if kwargs:
            self._add(kwargs.values())

    def _add(self, items: Any) -> None:
        for item in items:
            kind = type(item)
            if kind in PLAIN:
                self.plain.append(item)
            elif isinstance(item, Tensor):
                self.tensors.append(item)
            elif kind is float:
                self.plain.append(item if item == item else "nan")
            elif isinstance(item, (tuple, list)):
                self._add(item)
            elif kind is slice:
                self._add((item.start, item.stop, item.step))
            elif isinstance(item, _DICTS) or _is_record(item):
                self._add((fields_of(item) or {}).values())
            else:
                self.objects.append(item)


def replace_tensors(item: Any, replace: Callable[[Any], Any], kind: type | tuple[type, ...] = Tensor) -> Any:
    """A nested value with each tensor, or each instance of `kind`, passed through `replace`.

    Containers in which nothing changes are not copied.
    """
    if isinstance(item, kind):
        return replace(item)
    if isinstance(item, (tuple, list)):
        parts = [replace_tensors(part, replace, kind) for part in item]
        if all(new is old for new, old in zip(parts, item)):
            return item
        return getattr(item, "_make", type(item))(parts)
    if isinstance(item, slice):
        return slice(*replace_tensors((item.start, item.stop, item.step), replace, kind))
    if (isinstance(item, _DICTS) or _is_record(item)) and (fields := fields_of(item)):
        before = list(fields.values())
        if (after := replace_tensors(before, replace, kind)) is not before:
            return rebuild(item, dict(zip(fields, after)))
    return item


def swapped(item: Any, swaps: Mapping[int, Any]) -> Any:
    """A nested value with each tensor whose `id` is in `swaps` replaced by that entry."""
    return replace_tensors(item, lambda each: swaps.get(id(each), each))


# For checkpoints, whose manifest has paths in JSON. What such a path cannot reach is saved as an object.


def _addressable(value: Any) -> dict | None:
    if isinstance(value, dict):
        return {key: child for key, child in value.items() if type(key) in (str, int)}
    return fields_of(value) if type(value) in (list, tuple) else None


def addressed(value: Any) -> Iterator[tuple[Path, Any]]:
    return walk(value, _addressable)


def with_values(tree: Any, changes: Mapping[Path, Any]) -> Any:
    """A copy of nested dicts and lists, such as a checkpoint, with the value at each path in `changes` replaced.

    Dicts gain missing keys. A path past a list's end or through a leaf is ignored.
    """
    if () in changes:
        return changes[()]
    if not changes:
        return tree
    below: dict[str | int, dict[Path, Any]] = defaultdict(dict)
    for path, value in changes.items():
        below[path[0]][path[1:]] = value
    if tree is None:
        tree = [None] * len(below) if below.keys() == set(range(len(below))) else {}
    if isinstance(tree, dict):
        tree = copy.copy(tree)
        for key, inner in below.items():
            tree[key] = with_values(tree.get(key), inner)
    elif type(tree) in (list, tuple):
        tree = type(tree)(with_values(value, below.get(index, {})) for index, value in enumerate(tree))
    return tree


def show(path: Path) -> str:
    return "/".join(map(str, path))
