"""Softmax, cross-entropy and the like on logits whose classes are split among tensor ranks, without gathering them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from lightning_pipe.compat.internals import arguments_by_name
from lightning_pipe.graph.ir import Form

_IGNORED = -100


class TensorAxis(Protocol):
    """The differentiable collectives, such as sum and gather, among the tensor ranks that run a stage together."""

    group: Any

    def weight(self, parameter: Tensor) -> Tensor: ...
    def fan_out(self, tensor: Tensor) -> Tensor: ...
    def sum(self, tensor: Tensor) -> Tensor: ...
    def split(self, tensor: Tensor, dim: int) -> Tensor: ...
    def join(self, share: Tensor, dim: int, sum_gradient: bool, is_even: bool = False) -> Tensor: ...


@dataclass(frozen=True)
class OnShares:
    """A node's operation on a tensor whose dimension `dim` is split among the tensor ranks, such as divided logits.

    `whole` is the form of the ordinary operation that it replaces, such as `log_softmax`, if there is one.
    """

    function: Callable[..., Any]
    axis: TensorAxis = field(repr=False)
    dim: int
    whole: Form | None = None

    @property
    def __name__(self) -> str:
        return f"divided_{self.function.__name__.lstrip('_')}"

    def __call__(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.whole is None:
            return self.function(self, tensor)
        _, *named = arguments_by_name(self.whole.op, (tensor, *args), kwargs).items()
        return self.function(self, tensor, **dict(named))

    def record(self, tensor: Tensor) -> Tensor:
        """Add this operation on the tensor to the running capture, as a node."""
        return handle_torch_function(OnShares.record, (tensor,), self, tensor)

    def gathered(self, tensor: Tensor) -> Tensor:
        return self.axis.join(tensor, self.dim, False, is_even=True)

    def own_indices(self, indices: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """Turn class indices into indices within this rank's share, with a mask of those that other ranks have.

        An index that is no class is not masked, so that it fails as on one device.
        """
        count, group = share.shape[self.dim], self.axis.group
        own = indices - group.rank * count
        return own, (indices >= 0) & (indices < group.size * count) & ((own < 0) | (own >= count))


def own_weight(op: OnShares, weight: Tensor) -> Tensor:
    return weight.chunk(op.axis.group.size, op.dim)[0].contiguous() if weight.is_meta else op.axis.weight(weight)


def fan_out(op: OnShares, tensor: Tensor) -> Tensor:
    return op.axis.fan_out(tensor)


def split(op: OnShares, tensor: Tensor) -> Tensor:
    return op.axis.split(tensor, op.dim)


def join(op: OnShares, share: Tensor) -> Tensor:
    return op.gathered(share)


def _log_total(op: OnShares, share: Tensor) -> Tensor:
    """`logsumexp` over a dimension that is split among tensor ranks, with `keepdim` and in 32 bits or more."""
    largest = op.gathered(share.detach().amax(op.dim, keepdim=True)).amax(op.dim, keepdim=True)
    largest = largest.nan_to_num(0, 0, 0).to(torch.promote_types(share.dtype, torch.float32))
    return op.axis.sum((share - largest).exp_().sum(op.dim, keepdim=True)).log() + largest


def _logsumexp(op: OnShares, share: Tensor, keepdim: bool, **_: Any) -> Tensor:
    total = _log_total(op, share).to(share.dtype)
    return total if keepdim else total.squeeze(op.dim)


def _log_softmax(op: OnShares, share: Tensor, half_to_float: bool, **_: Any) -> Tensor:
    result = share.contiguous() - op.axis.fan_out(_log_total(op, share))  # as torch's own result is
    return result if half_to_float else result.to(share.dtype)


def _softmax(op: OnShares, share: Tensor, half_to_float: bool, **_: Any) -> Tensor:
    result = _log_softmax(op, share, True).exp()
    return result if half_to_float else result.to(share.dtype)


def _sum(op: OnShares, share: Tensor, **named: Any) -> Tensor:
    assert op.whole is not None
    return op.axis.sum(op.whole.op(share, **named))


def _gather(op: OnShares, share: Tensor, index: Tensor, **_: Any) -> Tensor:
    own, is_elsewhere = op.own_indices(index, share)
    return op.axis.sum(share.gather(op.dim, own.masked_fill(is_elsewhere, 0)).masked_fill(is_elsewhere, 0))


def _likelihood(
    op: OnShares, share: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, ...]:
    assert op.whole is not None
    own, is_elsewhere = op.own_indices(target, share)
    own = own.masked_fill(own == _IGNORED, _IGNORED - 1).masked_fill(is_elsewhere | (target == ignore_index), _IGNORED)
    weight = None if weight is None else op.axis.split(weight, 0)
    return tuple(map(op.axis.sum, op.whole.op(share, own, weight, reduction, _IGNORED)))


def _argmax(op: OnShares, share: Tensor, keepdim: bool, **_: Any) -> Tensor:
    largest, index = share.detach().max(op.dim, keepdim=True)
    index = op.gathered(index + op.axis.group.rank * share.shape[op.dim])
    best = index.gather(op.dim, op.gathered(largest).argmax(op.dim, keepdim=True))
    return best if keepdim else best.squeeze(op.dim)


# By the names of the operations that they stand for. The results of the first kind are divided too.
KEEPING_SHARES: dict[str, Callable[..., Any]] = {"_log_softmax": _log_softmax, "_softmax": _softmax}
REDUCING: dict[str, Callable[..., Any]] = {
    "logsumexp": _logsumexp, "sum": _sum, "gather": _gather, "argmax": _argmax, "nll_loss_forward": _likelihood,
    "nll_loss2d_forward": _likelihood,
}  # fmt: skip
