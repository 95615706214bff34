"""The tensors that a step gets in place of what depends on a weight: the whole batch's shape, and no data yet."""

from collections.abc import Callable
from functools import partialmethod
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_pipe.capture.autograd_functions import native_apply
from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeError
from lightning_pipe.graph.ir import Form, Value

# The methods that reach a tensor's data without the dispatcher.
READS = ("tolist", "__repr__", "__format__", "__reduce_ex__", "numpy", "__array__", "__dlpack__", "data_ptr")


class Cell:
    """A mutable reference to a tensor's present value in the graph. An in-place write replaces the value.

    The cell of a view has the cell of its base as `parent`, so that a write to either shows in both.
    """

    __slots__ = ("index", "parent", "seen", "value", "view")

    def __init__(self, value: Value) -> None:
        self.value = value
        self.parent: Cell | None = None

    def as_view(self, parent: "Cell", view: Form, index: int = 0) -> "Cell":
        self.parent, self.view, self.index, self.seen = parent, view, index, parent.value
        return self

    @property
    def root(self) -> "Cell":
        return self if self.parent is None else self.parent.root


class Owner(Protocol):
    """The methods of `Capture` that a deferred tensor calls when something needs its data."""

    def read_through(self, method: str, tensor: Tensor, args: tuple, kwargs: dict[str, Any]) -> Any: ...

    def run_outside(self, op: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any: ...


class Deferred(Tensor):
    """A deferred tensor: a result in a step that has a shape, but no data yet.

    It becomes an ordinary tensor, in place, if it is still referred to when its step ends.
    """

    cell: Cell
    owner: Owner
    __torch_function__ = internals.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Hand an operation that bypassed the capture's modes, as in another thread, to the tensor's capture."""
        tensor = next(each for each in internals.leaves((args, kwargs)) if isinstance(each, Deferred))
        return tensor.owner.run_outside(op, args, kwargs or {})

    def _read(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.owner.read_through(method, self, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.detach().clone())


for _method in READS:
    setattr(Deferred, _method, partialmethod(Deferred._read, _method))
internals.treat_as_plain_in_foreach(Deferred)


def deferred(cell: Cell, owner: Owner) -> Deferred:
    shape, strides, dtype, device = cell.value.spec
    tensor = internals.make_dataless(Deferred, shape, strides, dtype=dtype, device=device)
    internals.refuse_data_pointer(tensor)  # or a kernel in C++ would get a null pointer
    tensor.cell, tensor.owner = cell, owner
    return tensor


class _Result(torch.autograd.Function):
    """An autograd function that only gives a deferred tensor a `grad_fn`, since a leaf cannot be written in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise PipeError("The step started a backward pass in a way that the pipeline cannot follow.")


def with_history(make: Callable[[], Tensor], anchor: Tensor) -> Tensor:
    """Call `make`, and have its tensor require a gradient: as a non-leaf in grad mode, as a unit's result would.

    `anchor` is any tensor that requires a gradient, which autograd needs as an input.
    """
    if torch.is_grad_enabled():
        return native_apply(_Result)(anchor, make)
    return make().requires_grad_()
