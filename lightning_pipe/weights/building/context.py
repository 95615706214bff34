"""`deferring`, the context in which a model's constructor makes deferred weights, and so allocates no memory."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_pipe.compat import bitsandbytes, internals
from lightning_pipe.compat.building import subclass_data_through, with_device_query
from lightning_pipe.operations import describe
from lightning_pipe.weights.building.deferred import UnbuiltTensor, allocate, dispatch, value_of, view_of


class _Unbuilt4bit(UnbuiltTensor):
    """A deferred 4-bit weight of bitsandbytes. Its `to`, which quantizes, is recorded like any other operation."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        with deferring():  # it makes a new instance, also after the build
            return self.ordinary.to(self, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        clone = as_class(self.ordinary, self.detach().clone())
        memo[id(self)] = clone
        for key, value in vars(self).items():  # its layer is among them, and may not be a part of the copy
            vars(clone)[key] = (
                memo.get(id(value), value) if isinstance(value, nn.Module) else copy.deepcopy(value, memo)
            )
        return clone


@cache
def _deferred_class(kind: type) -> type[Tensor]:
    """The deferred variant of a bitsandbytes weight class. It has the same name, which peft and transformers check."""
    return type(kind.__name__, (_Unbuilt4bit, kind), {"ordinary": kind})


def as_class(kind: type, data: Tensor) -> Tensor:
    """An alias of the deferred weight `data`, which is an instance of `kind` if that is a bitsandbytes 4-bit class."""
    if not bitsandbytes.is_4bit(kind):
        return data.detach()
    with internals.without_modes():
        return with_device_query(_deferred_class(kind), view_of(data).on(data.untyped_storage()))


def _deferred_instance(kind: type, data: Tensor) -> Tensor | None:
    return as_class(kind, data) if isinstance(data, UnbuiltTensor) and bitsandbytes.is_4bit(kind) else None


class _Recording(internals.DispatchMode):
    """The dispatch mode that is active while a model is built, and makes large new tensors deferred weights."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return dispatch(func, args, kwargs or {}, is_building=True)


class _UndispatchedCalls(TorchFunctionMode):
    """A torch function mode that computes deferred weights for `real.data = deferred` and `torch.tensor([deferred])`.

    Those two need the data, and bypass the dispatch mode that records a model's construction.
    """

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        is_assignment = getattr(func, "__name__", None) == "__set__" and describe(func).name == "data="
        if is_assignment and isinstance(args[1], UnbuiltTensor) and not isinstance(args[0], UnbuiltTensor):
            args = (args[0], allocate(args[1].detach()))
        elif func in (torch.tensor, torch.as_tensor, torch.asarray) and args and isinstance(args[0], (list, tuple)):
            args = internals.map_only(UnbuiltTensor, value_of, args)
        return func(*args, **(kwargs or {}))


@contextmanager
def deferring() -> Iterator[None]:
    """A context for building a model, in which large new CPU tensors are deferred weights and take no memory."""
    with subclass_data_through(allocate, _deferred_instance), _UndispatchedCalls(), _Recording():
        yield
