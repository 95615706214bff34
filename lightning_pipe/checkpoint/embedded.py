"""Saves the weights inside a checkpoint's pickled objects, such as a network among the hyperparameters.

No rank has all of that network, so its weights are saved like those of the state dict, under `WEIGHTS`. The object is
pickled with meta tensors for them, which are also listed under `PLACEHOLDERS`, so that loading can fill them in place.
"""

import io
import pickle
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_pipe.compat.internals import PARAMETER_FLAG, become
from lightning_pipe.tree import ARRAYS, SCALARS, Path, addressed, show, with_values
from lightning_pipe.weights.remote import Remote, user_attributes

WEIGHTS, PLACEHOLDERS = "lightning_pipe.weights", "lightning_pipe.placeholders"


def _weights_of(module: nn.Module, prefix: str) -> dict[int, str]:
    return {id(tensor): prefix + name for name, tensor in (*module.named_parameters(), *module.named_buffers())}


class _TensorlessPickler(pickle.Pickler):
    """A pickler that leaves an object's tensors out: it collects them in `tensors`, and writes only their indices.

    For each weight of a module that it meets, it adds a name to `keys`, under the weight's `id`. All ranks get the same
    names, and the weights are saved under them.
    """

    def __init__(self, file: io.BytesIO, path: Path, keys: dict[int, str]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self._path, self._keys = show(path), keys
        self._modules: set[int] = set()
        self._networks = 0

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, Tensor):
            self.tensors.append(obj)
            return len(self.tensors) - 1
        if isinstance(obj, nn.Module) and id(obj) not in self._modules:
            self._modules.update(map(id, obj.modules()))
            self._networks += 1
            for identity, key in _weights_of(obj, f"{self._path}/{self._networks}/").items():
                self._keys.setdefault(identity, key)
        return None


class _TensorlessUnpickler(pickle.Unpickler):
    """An unpickler for the output of `_TensorlessPickler`, which puts `tensors[i]` where index i was written."""

    tensors: list[Tensor]

    def persistent_load(self, index: int) -> Tensor:
        return self.tensors[index]


def _can_be_saved_apart(weight: Tensor) -> bool:
    if nn.parameter.is_lazy(weight) or weight.layout is not torch.strided:
        return False
    if isinstance(weight, Remote):
        return True
    return not weight.is_meta and not weight.is_quantized and type(weight.detach()) in (Tensor, DTensor)


def _placeholder(weight: Tensor) -> Tensor:
    empty = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    if isinstance(weight, nn.Parameter):
        empty = nn.Parameter(empty, weight.requires_grad)
    vars(empty).update({name: value for name, value in user_attributes(weight).items() if isinstance(value, SCALARS)})
    return empty


def extracted(checkpoint: dict[str, Any], module: nn.Module | None) -> dict[str, Any]:
    """The checkpoint with the weights inside its pickled objects moved out, so that each holder can write its own.

    A network among the hyperparameters, for example, is replaced by a copy whose weights are meta tensors.
    """
    keys = {} if module is None else _weights_of(module, "")
    weights: dict[str, Tensor] = {}
    placeholders: dict[str, Tensor] = {}
    copies = {}

    def replaced(tensor: Tensor) -> Tensor:
        if (key := keys.get(id(tensor))) is None or not _can_be_saved_apart(tensor):
            return tensor
        if key not in weights:
            weights[key], placeholders[key] = tensor.detach(), _placeholder(tensor)
        return placeholders[key]

    for path, value in addressed(checkpoint):
        if isinstance(value, (*ARRAYS, *SCALARS)) or path[0] == "optimizer_states":
            continue
        pickler = _TensorlessPickler(file := io.BytesIO(), path, keys)
        with suppress(Exception):  # whoever saves the object reports it, and a plugin may have its own way
            pickler.dump(value)
            unpickler = _TensorlessUnpickler(io.BytesIO(file.getvalue()))
            unpickler.tensors = list(map(replaced, pickler.tensors))
            if any(new is not old for new, old in zip(unpickler.tensors, pickler.tensors)):
                copies[path] = unpickler.load()
    return with_values(checkpoint, copies) | {WEIGHTS: weights, PLACEHOLDERS: placeholders} if copies else checkpoint


def restored(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint with the separately saved weights put back into the pickled objects that they came from."""
    checkpoint = dict(checkpoint)
    weights = checkpoint.pop(WEIGHTS, {})
    for key, placeholder in checkpoint.pop(PLACEHOLDERS, {}).items():
        weight, is_parameter = weights[key], isinstance(placeholder, nn.Parameter)
        if type(weight) is Tensor:
            weight = nn.Parameter(weight, placeholder.requires_grad) if is_parameter else weight.detach()
        else:  # it is still on the disk
            vars(placeholder).update(vars(weight) | {PARAMETER_FLAG: is_parameter})
        become(placeholder, weight)
    return checkpoint
