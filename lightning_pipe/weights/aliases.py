"""Finds tensors that must be held by the same rank: copies of a model, and parameters that share their memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle, permutations
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_pipe.compat import internals
from lightning_pipe.compat.bitsandbytes import named_scales
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.plan.units import size_of
from lightning_pipe.tree import reachable
from lightning_pipe.weights.attributes import memory_identity

_DEPTH = 3  # of containers and plain objects
_LIBRARIES = ("lightning", "pytorch_lightning", "torch", "logging")
_LEAST_FRACTION = 1 / 4  # of a module's parameters, for a submodule to pass for a model of its own

Ties = dict[str, tuple[str, tuple[int, ...]]]  # the weight whose memory each shows, and in which order of dimensions


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters and buffers, and the scales of its quantized weights."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers()), **named_scales(module)}


def renormed_tables(module: nn.Module) -> set[int]:
    """The ids of the weights of embeddings with `max_norm`, which a lookup rewrites in place."""
    tables = (part for part in module.modules() if isinstance(part, (nn.Embedding, nn.EmbeddingBag)))
    return {id(weight) for table in tables if table.max_norm is not None for weight in table.parameters()}


def _structure_of(module: nn.Module) -> tuple:
    return type(module), *((name, each.shape) for name, each in module.named_parameters())


def copies_within(root: nn.Module) -> dict[str, str]:
    """Maps each tensor's name to its counterpart's, for two large submodules of the same structure.

    For a student and its teacher, `student.fc.weight` maps to `teacher.fc.weight` and back, so that they move together.
    """
    least, twins = size_of(root) * _LEAST_FRACTION, defaultdict(list)

    def visit(path: str, module: nn.Module) -> None:
        for name, child in module.named_children():
            if size_of(child) >= max(least, 1):
                if not isinstance(module, (nn.ModuleList, nn.Sequential)):
                    twins[_structure_of(child)].append((f"{path}{name}.", child))
                visit(f"{path}{name}.", child)

    visit("", root)
    pairs: dict[str, str] = {}
    for found in twins.values():
        for (path, module), (other, _) in permutations(found[:2], 2):
            pairs |= {path + name: other + name for name in named_tensors(module)}
    return pairs


def copies_beside(root: nn.Module, owners: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """Find copies of the model outside its submodules, such as a callback's average, in attributes of `owners`.

    Yields each tensor of such a copy with the corresponding tensor of `root`.
    """
    own = list(root.modules())
    roots = {id(each): each for each in (*owners, *map(vars, own))}

    def is_leaf(item: Any) -> bool:
        return isinstance(item, nn.Module) or (id(item) not in roots and _is_skipped(item))

    found = reachable(roots.values(), _DEPTH, is_leaf)
    pending, seen = [each for each in found if isinstance(each, nn.Module)], set(map(id, own))
    originals: dict[tuple, Iterator[nn.Module]] = {}
    for module in pending:
        if id(module) in seen:
            continue
        seen.add(id(module))
        originals = originals or _by_structure(own)
        if (alike := originals.get(_structure_of(module))) is None:
            pending += module.children()
        else:
            tensors = named_tensors(next(alike))
            yield from ((each, tensors[name]) for name, each in named_tensors(module).items() if name in tensors)


def _is_skipped(item: Any) -> bool:
    """Whether the search for copies of the model should not look inside this object.

    It skips tensors, classes, objects of torch, Lightning and logging, and sets, whose order differs among ranks.
    """
    if isinstance(item, (dict, list, tuple)):
        return False
    return isinstance(item, (Tensor, type, set)) or type(item).__module__.startswith(_LIBRARIES)


def _by_structure(modules: Iterable[nn.Module]) -> dict[tuple, Iterator[nn.Module]]:
    """Map (class, parameter names and shapes) to an endless iterator over the modules that have that structure.

    Copies of the model that are found elsewhere take their originals from it, in order.
    """
    found = defaultdict(list)
    for module in filter(size_of, modules):
        found[_structure_of(module)].append(module)
    return {structure: cycle(alike) for structure, alike in found.items()}


def ties_through_data(tensors: Mapping[str, Tensor]) -> Ties:
    """Find parameters tied as by `b.data = a.data.t()`: maps `b`'s name to `a`'s and the permutation of dimensions.

    Only tensors whose data this rank has can be seen to be tied.
    """
    sharing = defaultdict(list)
    for name, each in tensors.items():
        is_dense = each.layout is torch.strided and each.numel() and not isinstance(each, DTensor)
        if isinstance(each, nn.Parameter) and is_dense and not each.is_meta and internals.has_memory(each):
            sharing[memory_identity(each), each.storage_offset()].append(name)
    return {name: (first, _order(tensors, name, first)) for first, *rest in sharing.values() for name in rest}


def _order(tensors: Mapping[str, Tensor], name: str, first: str) -> tuple[int, ...]:
    own, base = tensors[name], tensors[first]
    for order in permutations(range(base.ndim)):
        if (own.dtype, [*zip(own.shape, own.stride())]) == (
            base.dtype,
            [(base.size(i), base.stride(i)) for i in order],
        ):
            return order
    raise PipeConfigError(
        f"`{name}` shares a part of its memory with `{first}`, which copies on other ranks could not. Keep one "
        "parameter, and take the view of it in `forward`."
    )
