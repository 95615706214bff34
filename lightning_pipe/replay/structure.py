"""Finding and replacing the tensors in a call's arguments, and carrying a result's structure to other ranks."""

import copy
import dataclasses
import io
import pickle
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

PLAIN = frozenset({int, bool, str, type(None), torch.dtype})


class Arguments:
    """The leaves of a call's arguments, in a fixed order."""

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
            elif isinstance(item, (dict, UserDict)):
                self._add(item.values())
            elif _is_record(item):
                self._add(_fields(item).values())
            else:
                self.objects.append(item)


def _is_record(item: Any) -> bool:
    return dataclasses.is_dataclass(item) and not isinstance(item, (type, torch.nn.Module))


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}


def replace_tensors(item: Any, replace: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """`item` with the tensors that `Arguments` finds replaced. Containers without a change are not copied."""
    if isinstance(item, kind):
        return replace(item)
    if isinstance(item, (tuple, list)):
        parts = [replace_tensors(part, replace, kind) for part in item]
        if all(new is old for new, old in zip(parts, item)):
            return item
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if isinstance(item, slice):
        return slice(*replace_tensors((item.start, item.stop, item.step), replace, kind))
    if isinstance(item, (dict, UserDict)):
        return _replace_members(item, dict(item), replace, kind, type(item).__setitem__)
    if _is_record(item):
        return _replace_members(item, _fields(item), replace, kind, object.__setattr__)
    return item


def _replace_members(item: Any, members: dict, replace: Callable, kind: type, assign: Callable[..., None]) -> Any:
    changed = {key: new for key, old in members.items() if (new := replace_tensors(old, replace, kind)) is not old}
    if changed:
        item = copy.copy(item)
        for key, new in changed.items():
            assign(item, key, new)
    return item


class Opaque:
    """Stands for a result that cannot leave its process, such as a hook's handle or an autograd node."""

    def remove(self) -> None:
        """The rank that holds the hook removes it."""


def _own_device(kind: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator()
    is_accelerator = accelerator is not None and accelerator.type == kind
    return torch.device(kind, torch.accelerator.current_device_index() if is_accelerator else None)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, objects: Sequence[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self._references = {id(item): ~index for index, item in enumerate(objects)}

    def persistent_id(self, item: Any) -> int | str | None:
        if type(item) is torch.device and item.index is not None and item == _own_device(item.type):
            return item.type  # each rank reads it as its own
        if isinstance(item, Tensor) and id(item) not in self._references:
            self._references[id(item)] = len(self.tensors)
            self.tensors.append(item)
        return self._references.get(id(item))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: Sequence[Tensor], objects: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors, self._objects = tensors, objects

    def persistent_load(self, reference: int | str) -> Any:
        if isinstance(reference, str):
            return _own_device(reference)
        return self._tensors[reference] if reference >= 0 else self._objects[~reference]


def take_apart(result: Any, objects: Sequence[Any] = ()) -> tuple[bytes | None, list[Tensor]]:
    """A result's structure (None for a bare tensor) and its tensors. `objects`, which every rank has, stay behind."""
    if isinstance(result, Tensor):
        return None, [result]
    file = io.BytesIO()
    pickler = _Pickler(file, objects)
    pickler.dump(result)
    return file.getvalue(), pickler.tensors


def put_together(structure: bytes | None, tensors: Sequence[Tensor], objects: Sequence[Any] = ()) -> Any:
    return tensors[0] if structure is None else _Unpickler(structure, tensors, objects).load()
