"""Tensors that modules keep in plain attributes, outside their parameters and buffers."""

from collections.abc import Iterator, Mapping
from operator import or_

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_pipe.comm import Group
from lightning_pipe.compat import module_hooks
from lightning_pipe.tree import reachable
from lightning_pipe.weights.building.deferred import UnbuiltTensor, allocate, fingerprint, memory_of
from lightning_pipe.weights.transfer import send

_DEPTH = 4  # of containers and plain objects below a module


def _attributes(root: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    for path, part in root.named_modules():
        for key, value in vars(part).items():
            if type(value) in (Tensor, UnbuiltTensor) and not value.is_meta and value.layout is torch.strided:
                yield f"{path}.{key}".removeprefix("."), part, value


def memory_identity(tensor: Tensor) -> int:
    return id(memory_of(tensor)) if isinstance(tensor, UnbuiltTensor) else tensor.untyped_storage().data_ptr()


def derived_attributes(root: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, str]]:
    """Find the attributes that layers compute from a parameter, as `weight_norm` does `weight` from `weight_v`.

    Maps each one's path to (its tensor, the parameter's name). They are large, so only that parameter's holders keep
    them.
    """
    names = {id(tensor): name for name, tensor in weights.items()}
    found = {}
    for path, part, value in _attributes(root):
        stem = f"{path.rpartition('.')[2]}_"
        for key, weight in part.named_parameters(recurse=False):
            if not key.startswith(stem) or value.shape != weight.shape:
                continue
            is_computed = value.grad_fn is not None or bool(module_hooks.forward_hooks(part))
            if is_computed or (not weight.is_meta and memory_identity(value) == memory_identity(weight)):
                found[path] = value, names[id(weight)]
                break
    return found


def allocate_attributes(root: nn.Module) -> None:
    """Give data, on every rank, to the deferred weights that modules keep in plain attributes, such as masks."""
    for item in reachable(map(vars, root.modules()), _DEPTH, lambda item: isinstance(item, Tensor) or callable(item)):
        if isinstance(item, UnbuiltTensor) and item.grad_fn is None:
            allocate(item)


def share_constants(root: nn.Module, pipeline: Group) -> None:
    """Overwrite the modules' plain tensor attributes with the first rank's where they differ. Collective.

    A random projection that the constructor drew would otherwise differ between ranks that were not seeded alike.
    """
    constants = {
        name: value
        for name, part, value in _attributes(root)
        if not value.requires_grad and not isinstance(part, Metric)
    }
    own = {name: (tuple(each.shape), each.dtype, each.is_cpu, fingerprint(each)) for name, each in constants.items()}
    first = pipeline.broadcast_object(own, what="the constants")
    unlike = {name for name in first if name not in own or own[name][:3] != first[name][:3]}
    unlike = pipeline.reduce_object(unlike, or_, what="the constants")
    differing = {name for name in first if own.get(name) != first[name]}
    differing = pipeline.reduce_object(differing, or_, what="the constants")
    for name in first:
        if name in differing and name not in unlike:
            send(constants[name], pipeline, 0, True, constants[name].device)
