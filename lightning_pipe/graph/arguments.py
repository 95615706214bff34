"""Splits a call's nested arguments into their tensors and a *tree*: a hashable description of all the rest."""

import re
from collections.abc import Hashable, Iterator, Sequence
from enum import Enum
from operator import is_
from typing import Any

import torch
from torch import Tensor

Tree = Any
_PLAIN = frozenset({
    int, float, bool, complex, str, bytes, type(None), type(...), torch.dtype, torch.device, torch.layout,
    torch.memory_format,
})  # fmt: skip
_LOCAL_DETAILS = re.compile(r" at 0x[0-9a-f]+|, index=\d+")


class Hole(Enum):
    """A placeholder in the description of a call's arguments, where a tensor, an object or a float was taken out."""

    TENSOR = "tensor"
    OBJECT = "object"
    NUMBER = "number"

    __hash__ = object.__hash__  # Enum's is written in Python, and trees are hashed for every operation


TENSOR, OBJECT, NUMBER = Hole.TENSOR, Hole.OBJECT, Hole.NUMBER
ONE_TENSOR = (tuple, (tuple, TENSOR), (dict, ()))  # the tree of the arguments of `f(x)`


def flatten(item: Any, tensors: list[Tensor], objects: list[Any] | None = None) -> Tree:
    """Describe nested lists, tuples and dicts as a hashable tree, with a placeholder for each tensor.

    The tensors are appended to `tensors`. If `objects` is given, arbitrary objects are taken out into it likewise.
    """
    kind = type(item)
    if kind in _PLAIN:
        return None, item, kind
    if isinstance(item, Tensor):
        tensors.append(item)
        return TENSOR
    if kind is tuple or kind is list or kind is torch.Size or (isinstance(item, tuple) and _has_fields(kind)):
        return kind, *[flatten(each, tensors, objects) for each in item]
    if kind is dict:
        return dict, tuple(item), *[flatten(each, tensors, objects) for each in item.values()]
    if kind is slice:
        return slice, *[flatten(each, tensors, objects) for each in (item.start, item.stop, item.step)]
    if objects is None or isinstance(item, (Enum, int, float, str)):
        return None, item, kind
    objects.append(item)
    return OBJECT


def _has_fields(kind: type) -> bool:
    """Whether this tuple class has named fields: a named tuple, or a result such as that of `topk`."""
    return hasattr(kind, "_make") or kind.__module__ == "torch.return_types"


def build(tree: Tree, tensors: Iterator[Any], others: Iterator[Any] | None = None) -> Any:
    """Rebuild a nested value from the tree that `flatten` made of it, with these tensors in the placeholders.

    `others` fills the placeholders of objects or floats.
    """
    if tree is TENSOR:
        return next(tensors)
    if type(tree) is Hole:
        assert others is not None
        return next(others)
    kind = tree[0]
    if kind is None:
        return tree[1]
    if kind is dict:
        return dict(zip(tree[1], [build(each, tensors, others) for each in tree[2:]]))
    items = [build(each, tensors, others) for each in tree[1:]]
    if kind is tuple or kind is list:
        return kind(items)
    return slice(*items) if kind is slice else getattr(kind, "_make", kind)(items)


def without_numbers(tree: Tree, numbers: list[float]) -> Tree:
    """The `tree` that describes an operation's arguments, with placeholders for its floats, which go into `numbers`.

    A factor that changes in every batch, as in `loss * weight`, then does not make a new graph.
    """
    if type(tree) is Hole:
        return tree
    if tree[0] is None:
        if tree[2] is not float:
            return tree
        numbers.append(tree[1])
        return NUMBER
    start = 2 if tree[0] is dict else 1
    return *tree[:start], *[without_numbers(each, numbers) for each in tree[start:]]


def containers_in(item: Any) -> list[Any]:
    """All lists, tuples and dicts in a nested value, outer ones first."""
    if type(item) not in (list, dict) and not isinstance(item, tuple):
        return []
    return [item, *(found for each in (item.values() if type(item) is dict else item) for found in containers_in(each))]


def is_unchanged(item: Any, tree: Tree, tensors: Sequence[Tensor]) -> bool:
    """Whether the nested arguments `item` still have the structure `tree` and these very tensor objects.

    That shows that a call has not edited their lists or dicts. The tensors' contents are not compared.
    """
    return flatten(item, found := list[Tensor](), []) == tree and all(map(is_, found, tensors))


def passthroughs_of(returned: Sequence[Tensor], given: Sequence[Tensor]) -> tuple[int | None, ...]:
    """For each tensor that a call returns, the index of the input that it is, or None for a new one."""
    return tuple(next((slot for slot, each in enumerate(given) if each is out), None) for out in returned)


def tensors_in(item: Any) -> list[Tensor]:
    if isinstance(item, Tensor):
        return [item]
    found: list[Tensor] = []
    flatten(item, found)
    return found


def portable(item: Hashable) -> str:
    """The item's `repr` without memory addresses and device indices, which is the same on every rank."""
    return _LOCAL_DETAILS.sub("", repr(item))
