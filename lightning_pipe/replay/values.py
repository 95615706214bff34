"""The tensors of a batch that depend on weights or on randomness, and so exist on some ranks only."""

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_pipe.compat import internals
from lightning_pipe.replay.placeholder import Placeholder
from lightning_pipe.replay.tape import ValueId, Window


class Value(weakref.ref):
    """Refers weakly to the *handle*, the tensor object that the step's code holds."""

    __slots__ = (
        "address", "aliases", "copy", "exported", "graph_stage", "id", "microbatch", "origin", "override", "real",
        "spoiled", "stale_gradient", "storage", "view_of", "was_read", "weight",
    )  # fmt: skip
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def describe(self, handle: Tensor, identity: ValueId, origin: int, real: bool) -> None:
        self.address = id(handle)
        self.id = identity
        self.microbatch = identity[0]  # of the last write
        self.origin = origin  # the stage of the last write
        self.real = real  # whether this rank has the current data
        self.override: Tensor | None = None  # used in place of a handle that is out of date or in an earlier graph
        self.graph_stage = origin  # the stage whose backward reaches the tensor
        self.exported = False  # whether gradients from later stages have a way into the origin's graph
        self.aliases: list[Value] | None = None
        # The base is held, as by a real view, so that it lives equally long on every rank.
        self.view_of: tuple[Value, Tensor, Window] | None = None
        self.weight: str | None = None  # the weight that it is a view of
        self.storage: int | None = None
        self.copy: Tensor | None = None  # without a graph, for calls that are not on the tape
        self.spoiled = False
        self.was_read = False
        self.stale_gradient = False  # depends, differentiably, on another microbatch

    @property
    def tensor(self) -> Tensor:
        return self() if self.override is None else self.override  # type: ignore[return-value]


class Values:
    """Finds values by handle and by id, and forgets each with its handle."""

    def __init__(self) -> None:
        self.by_address: dict[int, Value] = {}
        self.by_id: dict[ValueId, Value] = {}
        self._by_storage: dict[int, Value] = {}
        self._sources = WeakTensorKeyDictionary()

    def add(self, handle: Tensor, identity: ValueId, origin: int, real: bool) -> Value:
        value = Value(handle, self._forget)
        value.describe(handle, identity, origin, real)
        self.by_address[value.address] = self.by_id[identity] = value
        return value

    def promote(self, tensor: Tensor, identity: ValueId, origin: int, real: bool) -> Value:
        """Start tracking a tensor that every rank had until one stage wrote to it, with all views of it."""
        value = self.add(self._source(tensor), identity, origin, real)
        if storage := _storage(tensor):
            value.storage = storage
            self._by_storage[storage] = value
        return value

    def note_detached(self, alias: Tensor, source: Tensor) -> None:
        """A write to `x.data` is a write to `x`, but torch keeps no link between them."""
        self._sources[alias] = self._source(source)

    def _source(self, tensor: Tensor) -> Tensor:
        base = internals.view_base(tensor)
        return self._sources.get(base, base)

    def find(self, tensor: Tensor) -> Value | None:
        value = self.by_address.get(id(tensor))
        if value is None and self._by_storage:
            return self._by_storage.get(_storage(tensor))
        return value

    def _forget(self, value: Value) -> None:
        value.override = value.copy = value.view_of = None
        self.by_address.pop(value.address, None)
        self.by_id.pop(value.id, None)
        if value.storage is not None:
            self._by_storage.pop(value.storage, None)

    def __iter__(self) -> Iterator[tuple[Value, Tensor]]:
        """Each value with its handle, which the garbage collector could otherwise take at any moment."""
        return iter([(value, handle) for value in list(self.by_id.values()) if (handle := value()) is not None])

    def real_scalars(self, microbatch: int) -> list[tuple[Value, Tensor]]:
        """The microbatch's values of one element that this rank has, each with its data."""
        own = [value for value in list(self.by_id.values()) if value.microbatch == microbatch and value.real]
        return [(value, data) for value in own if (data := value.tensor) is not None and data.numel() == 1]

    def clear(self) -> None:
        for value, _ in self:
            self._forget(value)


def _storage(tensor: Tensor) -> int:
    if isinstance(tensor, Placeholder) or tensor.layout is not torch.strided or tensor.is_meta:
        return 0
    return tensor.untyped_storage().data_ptr()


def make_ordinary(handle: Tensor, data: Tensor) -> None:
    """Leave a handle that outlives its batch with the given data and no graph, the same on every rank."""
    if isinstance(handle, Placeholder):
        internals.become(handle, data.detach())
        return
    if handle.grad_fn is not None:
        internals.become(handle, handle.detach())
    if not internals.shares_storage(handle, data):
        if (handle.shape, handle.dtype) == (data.shape, data.dtype) and not handle.is_inference():
            handle.detach().copy_(data.detach())
        else:
            internals.become(handle, data.detach())
