"""The differentiable collectives of the tensor axis. They take and give ordinary tensors, not DTensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Shard

from lightning_pipe.comm import Group

Move = Callable[[Tensor], Tensor]


class _Exchange(torch.autograd.Function):
    """An autograd function that applies `forth` to a tensor and `back` to its gradient, such as split and gather."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forth: Move, back: Move) -> Tensor:
        ctx.back = back
        return forth(tensor)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


@torch.compiler.disable
def _exchange(tensor: Tensor, forth: Move, back: Move) -> Tensor:
    return _Exchange.apply(tensor, forth, back)


def _same(tensor: Tensor) -> Tensor:
    return tensor


class Axis:
    """A group of tensor ranks, with the differentiable operations that split, join and sum tensors among them."""

    def __init__(self, group: Group, store: Any) -> None:
        self.group, self.store = group, store
        self.is_undivided = False  # while a module runs as it would on one device, to be compared

    def __deepcopy__(self, memo: dict[int, Any]) -> "Axis":
        return self

    def weight(self, parameter: Tensor, sum_gradient: bool = False) -> Tensor:
        """This rank's share of a DTensor parameter, as a plain tensor, or all of it in a check against whole weights.

        `sum_gradient` sums its gradient over the tensor ranks. Any other parameter is returned as it is.
        """
        if not isinstance(parameter, DTensor):
            return parameter
        if self.is_undivided and isinstance(placement := parameter.placements[-1], Shard):
            return torch.cat(self.group.all_gather(parameter.to_local()), placement.dim)
        return parameter.to_local(grad_placements=[Partial()] if sum_gradient else None)

    def fan_out(self, tensor: Tensor) -> Tensor:
        """The identity, with an all-reduce as its backward: for a tensor that each rank goes on to use differently."""
        return _exchange(tensor, _same, self._total) if tensor.requires_grad else tensor

    def sum(self, tensor: Tensor) -> Tensor:
        return _exchange(tensor, self._total, _same)

    def split(self, tensor: Tensor, dim: int) -> Tensor:
        lengths = self._lengths(tensor.shape[dim])
        return _exchange(tensor, partial(self._share, dim=dim), partial(self._joined, dim=dim, lengths=lengths))

    def sum_and_split(self, tensor: Tensor, dim: int) -> Tensor:
        lengths = self._lengths(tensor.shape[dim])
        back = partial(self._joined, dim=dim, lengths=lengths)
        return _exchange(tensor, partial(self._share_of_total, dim=dim), back)

    def join(self, share: Tensor, dim: int, sum_gradient: bool, is_even: bool = False) -> Tensor:
        lengths = [share.shape[dim]] * self.group.size if is_even else None
        back = partial(self._share_of_total if sum_gradient else self._share, dim=dim)
        return _exchange(share, partial(self._joined, dim=dim, lengths=lengths), back)

    def _lengths(self, length: int) -> list[int]:
        size = self.group.size
        return [length // size + (rank < length % size) for rank in range(size)]

    def _total(self, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        if not total.is_meta:  # as in a trace, and while it is priced
            self.group.all_reduce(total)
        return total

    def _share(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.tensor_split(self.group.size, dim)[self.group.rank].clone(memory_format=torch.contiguous_format)

    def _share_of_total(self, tensor: Tensor, dim: int) -> Tensor:
        size = self.group.size
        if tensor.shape[dim] % size or self.group.host is self.group.process_group:
            return self._share(self._total(tensor), dim)  # gloo has nothing cheaper
        shares = [each.contiguous() for each in tensor.chunk(size, dim)]
        own = torch.empty_like(shares[0])
        self.group.reduce_scatter(own.view(-1), torch.stack(shares).view(-1)).wait()
        return own

    def _joined(self, share: Tensor, dim: int, lengths: list[int] | None) -> Tensor:
        lengths = lengths or self.group.all_gather_object(share.shape[dim])
        if (missing := max(lengths) - share.shape[dim]) > 0:
            shape = list(share.shape)
            shape[dim] = missing
            share = torch.cat([share, share.new_zeros(shape)], dim)
        shares = [share] * self.group.size if share.is_meta else self.group.all_gather(share)
        return torch.cat([each.narrow(dim, 0, length) for each, length in zip(shares, lengths)], dim)
