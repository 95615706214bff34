"""Lets `plan` probe a model that this machine could neither hold nor run.

A hollow tensor is an ordinary one on pages that were never touched, so it reads as zeros and takes no memory. The
floating-point results of operations on it are hollow too, and are not computed. All sizes are as they would be.
"""

import mmap
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_pipe.compat import internals
from lightning_pipe.plan.costs import size_in_bytes
from lightning_pipe.plan.usage import storage_of
from lightning_pipe.weights.building.deferred import Deferred, memory_of
from lightning_pipe.weights.building.record import geometry_of
from lightning_pipe.weights.remote import take_over

MOST_REAL_BYTES = 1 << 30  # of weights that have no data yet
NOTICE = (
    "The model is too large to run here, so only the sizes of its results were computed. Where the step's path depends "
    "on their values, it took that of zeros. Training will also find out whether rows meet in the step, which would "
    "hold the activations of the whole batch."
)


class _Unfilled(NamedTuple):
    dtype: torch.dtype
    geometry: tuple[int, tuple[int, ...], tuple[int, ...]]
    nbytes: int


def unbuilt_weights(module: nn.Module) -> list[Tensor]:
    return [each for each in module.parameters() if each.is_meta or isinstance(each, Deferred)]


def is_too_large(module: nn.Module) -> bool:
    return sum(map(size_in_bytes, unbuilt_weights(module))) > MOST_REAL_BYTES


class Hollow(internals.DispatchMode):
    """Building it makes the module's unbuilt weights hollow."""

    supports_higher_order_operators = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._storages = weakref.WeakSet[UntypedStorage]()
        self._outlines: dict[Hashable, Any] = {}  # blocks repeat their calls, and meta kernels are slow
        for weight in unbuilt_weights(module):
            if weight.is_meta:
                take_over(weight, self._tensor(_blank(weight)))
            elif (memory := memory_of(weight)).data is None:
                memory.data = self._storage(memory.extent.nbytes)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        given = internals.leaves((args, kwargs))
        tensors = [each for each in given if isinstance(each, Tensor)]
        if not any(map(self._is_hollow, tensors)) or not self._may_skip(func, args, kwargs):
            return func(*args, **kwargs)
        key = func, tuple(kwargs), repr([_blank(each) if isinstance(each, Tensor) else each for each in given])
        if key not in self._outlines:
            self._outlines[key] = _outline(func, args, kwargs)
        if (outline := self._outlines[key]) is None:
            return func(*args, **kwargs)
        made = [tensors[each] if isinstance(each, int) else each and self._tensor(each) for each in outline[1]]
        return outline[0](made) if outline[0] else made[0]

    def _may_skip(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
        if not isinstance(func, internals.OpOverload) or func.is_view or torch.Tag.inplace_view in func.tags:
            return False
        written = [each for each in internals.written_arguments(func, args, kwargs) if each is not None]
        is_plain = all(storage_of(each) is not None for each in internals.leaves(args) if isinstance(each, Tensor))
        return is_plain and all(map(self._is_hollow, written))

    def _is_hollow(self, tensor: Tensor) -> bool:
        return (storage := storage_of(tensor)) is not None and storage in self._storages

    def _storage(self, nbytes: int) -> UntypedStorage:
        pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        self._storages.add(storage)
        return storage

    def _tensor(self, blank: _Unfilled) -> Tensor:
        return torch.empty(0, dtype=blank.dtype).set_(self._storage(blank.nbytes), *blank.geometry)


def _blank(tensor: Tensor) -> _Unfilled:
    return _Unfilled(tensor.dtype, geometry_of(tensor), tensor.untyped_storage().nbytes())


def _outline(func: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[type | None, list[Any]] | None:
    """The container of the results, and for each its form or its place among the arguments. None if they need data.

    Indices, counts and flags are computed, since they decide how much work follows.
    """
    metas: list[Tensor] = []

    def to_meta(item: Any) -> Any:
        if isinstance(item, torch.device):
            return torch.device("meta")
        metas.append(torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device="meta"))
        return metas[-1]

    args, kwargs = internals.map_only((Tensor, torch.device), to_meta, (args, kwargs))
    try:
        result = func(*args, **kwargs)
    except Exception:  # if the call itself is wrong, running it says so
        return None
    container = type(result) if isinstance(result, (tuple, list)) else None
    places, outline = {id(each): place for place, each in enumerate(metas)}, list[Any]()
    storages = set(map(storage_of, metas))
    for each in result if container else [result]:
        if each is None or id(each) in places:
            outline.append(places.get(id(each)))
        elif isinstance(each, Tensor) and each.is_floating_point() and storage_of(each) not in storages:
            outline.append(_blank(each))
        else:
            return None
    return container, outline
