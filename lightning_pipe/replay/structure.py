"""Carrying a result's structure to other ranks."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.tree import Arguments, replace_tensors  # noqa: F401


class Opaque:
    """Stands for a result that cannot leave its process, such as a hook's handle or an autograd node."""

    def remove(self) -> None:
        """The rank that holds the hook removes it."""


def _own_device(kind: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator()
    is_accelerator = accelerator is not None and accelerator.type == kind
    return torch.device(kind, torch.accelerator.current_device_index()) if is_accelerator else torch.device(kind)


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
