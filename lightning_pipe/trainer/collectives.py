"""Implements `strategy.reduce` and `self.all_gather`, which combine a tensor over the replicas.

Each begins with a barrier on the host, so a call that only some ranks make is reported. Otherwise it would be matched
with a reduction of gradients, or hang on the GPU.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pipe.capture.deferred import Deferred
from lightning_pipe.capture.tracing import Untraceable
from lightning_pipe.comm import Group
from lightning_pipe.errors import PipeConfigError

_NAMES = {dist.ReduceOp.SUM: "sum", dist.ReduceOp.AVG: "mean", dist.ReduceOp.MAX: "max", dist.ReduceOp.MIN: "min"}


def reduce_over(tensor: Tensor, group: Group, reduce_op: Any) -> Tensor:
    name = reduce_op.lower() if isinstance(reduce_op, str) else _NAMES.get(reduce_op or dist.ReduceOp.SUM)
    if name not in ("sum", "mean", "avg", "max", "min"):
        raise PipeConfigError(f"Got reduce_op={reduce_op!r}. Choose from mean, sum, max and min.")
    if group.size == 1:
        return tensor
    is_mean = name in ("mean", "avg")
    # Lightning averages its integer counts too, and must not have them rounded.
    result = tensor.detach().float() if is_mean and not tensor.is_floating_point() else tensor.detach().clone()
    group.barrier(what="`strategy.reduce`, or `log` with `sync_dist`")
    group.all_reduce(result, "sum" if is_mean else name)
    return result / group.size if is_mean else result


class _Gather(torch.autograd.Function):
    """A differentiable all-gather."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        if type(tensor) is Deferred:  # only its shape is wanted, and the pass that computes it must not be split
            raise Untraceable("it gathers from the replicas")
        group.barrier(what="`all_gather`")
        return torch.stack(group.all_gather(tensor))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone()
        ctx.group.all_reduce(total)
        return total[ctx.group.rank], None


def gather_over(tensor: Tensor, group: Group, sync_grads: bool) -> Tensor:
    if group.size == 1:
        return (tensor if sync_grads else tensor.detach()).unsqueeze(0).clone()
    return _Gather.apply(tensor if sync_grads else tensor.detach(), group)
