"""The store's index of its tensors, and the tensor subclass through which it sees operations on local weights."""

import weakref
from collections.abc import Callable, Hashable
from itertools import count
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_pipe.compat import internals
from lightning_pipe.compat.internals import PARAMETER_FLAG
from lightning_pipe.weights.remote import Remote
from lightning_pipe.weights.store.cells import Handle, Recipe, StoreCell

_OF_A_DTENSOR = ("to_local", "full_tensor", "redistribute")


class Watched(Tensor):
    """A tensor subclass that sends all operations to the store. Weights held here have it while the store is open."""

    __slots__ = ()
    store: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return cls.store.operate(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict) -> Any:
        return self.store.operate(Tensor.__deepcopy__, (self, memo), {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.store.operate(Tensor.__reduce_ex__, (self, protocol), {})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return self.store.operate(Tensor.__repr__, (self,), {})


def is_in_open_store(tensor: Any) -> bool:
    """Whether the tensor is registered in a store that is open now, which then handles the operations on it."""
    return isinstance(tensor, (Watched, Remote)) and tensor.store is not None and tensor.store.is_open


class Table:
    """The store's index: a `Handle` for each tensor by its `id`, the cells by key, and the module's tensors by name."""

    def __init__(self, store: Any) -> None:
        self.handles: dict[int, Handle] = {}
        self.cells: dict[Hashable, StoreCell] = {}  # those that all ranks know
        self.weights: dict[Hashable, Handle] = {}  # the modules' own tensors, by `weight_id`
        self.unused: set[Hashable] = set()  # keys of cells that this rank's program has let go of
        self.fresh = weakref.WeakValueDictionary[int, StoreCell]()  # dependents without a key, in the order of making
        self._store, self._numbers = store, count()
        self._classes: dict[type, type | None] = {}

    def find(self, tensor: Any) -> Handle | None:
        return self.handles.get(id(tensor))

    def add_fresh(self, cell: StoreCell) -> StoreCell:
        self.fresh[next(self._numbers)] = cell
        return cell

    def attach(self, tensor: Tensor, cell: StoreCell, path: tuple[Recipe, ...] = ()) -> Handle:
        """Register the tensor as the cell's data, or as the view of it that the operations in `path` give."""
        if (handle := self.find(tensor)) is None:
            handle = self.handles[id(tensor)] = Handle(tensor, self._forget)
            handle.address, handle.kind, handle.weight_id = id(tensor), None, None
        else:
            self._leave_cell(handle)
        handle.cell, handle.path, handle.pinned = cell, path, None
        cell.handles[handle.address] = handle
        self.unused.discard(cell.key)
        if isinstance(tensor, Remote):
            tensor.store = self._store
        elif self._store.is_open:
            self.watch(handle, tensor)
        return handle

    def set_weight_id(self, handle: Handle, weight_id: Hashable) -> None:
        if self.weights.get(handle.weight_id) is handle:
            del self.weights[handle.weight_id]
        if weight_id is not None:
            if weight_id in self.weights:
                self.weights[weight_id].weight_id = None
            self.weights[weight_id] = handle
        handle.weight_id = weight_id

    def detach(self, handle: Handle) -> None:
        if (tensor := handle()) is not None:
            self.unwatch(handle, tensor)
            if isinstance(tensor, Remote):
                tensor.store = None
        self._forget(handle)

    def _forget(self, handle: Handle) -> None:
        if self.handles.get(handle.address) is handle:
            del self.handles[handle.address]
            self._leave_cell(handle)
            if self.weights.get(handle.weight_id) is handle:
                del self.weights[handle.weight_id]

    def _leave_cell(self, handle: Handle) -> None:
        cell = handle.cell
        del cell.handles[handle.address]
        if not cell.handles and cell.key in self.cells:
            self.unused.add(cell.key)

    def watch(self, handle: Handle, tensor: Tensor) -> None:
        if (kind := type(tensor)) not in self._classes:
            self._classes[kind] = self._class_for(kind)
        if (watched := self._classes[kind]) is not None:
            handle.kind, tensor.__class__ = kind, watched
            if kind is nn.Parameter:  # `nn.Parameter(tensor)` needs the class that `detach` gives
                tensor.__dict__[PARAMETER_FLAG] = True

    def unwatch(self, handle: Handle, tensor: Tensor) -> None:
        kind, handle.kind = handle.kind, None
        if kind is Tensor or kind is nn.Parameter:
            kind = nn.Parameter if tensor.__dict__.pop(PARAMETER_FLAG, False) else Tensor
        if kind is not None:
            tensor.__class__ = kind

    def _class_for(self, kind: Any) -> type | None:
        """Make the subclass of the tensor class `kind` that sends all operations to the store while that is open.

        None for a class, other than DTensor, that intercepts operations itself.
        """
        members: dict[str, Any] = {"__slots__": (), "store": self._store}
        if kind is nn.Parameter:
            return self._classes.setdefault(Tensor, self._classes.get(Tensor) or self._class_for(Tensor))
        if kind is DTensor:
            members |= {name: _unwatched(getattr(kind, name)) for name in _OF_A_DTENSOR}
            # `module.to` would swap a tensor that has it, which torch refuses while the store refers to that.
            members["__tensor_flatten__"] = property()
        elif kind is not Tensor and not internals.is_plain_parameter_class(kind):
            return None
        watched = type(kind.__name__, (Watched,) if kind is Tensor else (Watched, kind), members)
        # torch's list would keep the store, and so the threads of all its groups, for ever.
        self._store.topology.faults.adopt_connection(internals.treat_as_plain_in_foreach(watched))
        return watched


def _unwatched(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with internals.without_subclass_overrides():
            return method(*args, **kwargs)

    return call
