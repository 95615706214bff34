"""Addresses values in nested dicts, lists and tuples by their path of keys."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

Path = tuple[str | int, ...]


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Values under keys that JSON cannot hold are not visited."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            if type(key) in (str, int):
                yield from leaves(value, (*path, key))
    elif type(tree) in (list, tuple):
        for index, value in enumerate(tree):
            yield from leaves(value, (*path, index))
    else:
        yield path, tree


def with_values(tree: Any, changes: Mapping[Path, Any]) -> Any:
    """A copy with these values. Dicts gain missing keys, and a path that fits nowhere is left out."""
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
