"""The operations that capture adds to aten's, to make writes and views functional."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.graph.arguments import build
from lightning_pipe.graph.ir import Form

_SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor) -> Tensor:
        return new.view_as(new)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def overwritten(old: Tensor, new: Tensor) -> Tensor:
    """The result of an in-place write that autograd did not see, as under `no_grad`.

    It has the contents of `new`, and its gradient goes to `old`.
    """
    return _Overwritten.apply(old, new.detach()) if old.requires_grad else new.detach()


def as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def strided(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """`as_strided` on a contiguous `tensor` that stands for a whole storage, with `offset` from its first element.

    Capture uses it to rebuild a view of that storage.
    """
    tensor = tensor.contiguous()
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


def strided_rows(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """`as_strided` within each row of the tensor, so that the same node works on a microbatch of any size."""
    return strided(tensor, (len(tensor), *shape), (prod(tensor.shape[1:]), *strides), offset)


@dataclass(frozen=True)
class Scatter:
    """The functional form of a write to a view: it returns a copy of the base tensor with that view replaced."""

    view: Form
    index: int  # among the views that the operation gives

    def __call__(self, base: Tensor, new: Tensor) -> Tensor:
        result = base.clone(memory_format=torch.contiguous_format)
        args, kwargs = build(self.view.tree, iter([result]))
        if self.view.name in _SPLITS:  # autograd refuses a write to one of several results
            dim = (args[2:] or [kwargs.get("dim", 0)])[0]
            start = sum(each.shape[dim] for each in self.view.outs[: self.index])
            result.narrow(dim, start, new.shape[dim]).copy_(new)
        elif self.view.name == "unbind":
            result.select((args[1:] or [kwargs.get("dim", 0)])[0], self.index).copy_(new)
        else:
            self.view.op(*args, **kwargs).copy_(new)
        return result
