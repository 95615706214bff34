"""Sums the gradients of some parameters over a group, in buckets that start while the last backward still runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.comm import Group

BUCKET_BYTES = 25 << 20
# What a rank says of each gradient. The ranks go by the highest.
_NONE, _SPARSE, _DENSE, _CHANGED_AFTER_START = range(4)


class Reducer:
    """`parameters` come in the order in which their gradients are expected to be complete, the same on all ranks."""

    def __init__(self, parameters: Sequence[Tensor], group: Group) -> None:
        self._parameters, self._group = parameters, group
        # The first step shows which gradients are dense and complete at their first sign. Only those start early.
        self._early: list[list[Tensor]] = []
        self._started: list[tuple[list[Tensor], Tensor, Any]] = []
        self._arrivals: dict[int, int] = {}
        self._sent: dict[int, int] = {}

    @contextmanager
    def overlapping(self, is_last_microbatch: Callable[[], bool]) -> Iterator[None]:
        def note(parameter: Tensor) -> None:
            # A microbatch that left the route finishes after the last one.
            if is_last_microbatch() or id(parameter) in self._arrivals:
                self._arrivals[id(parameter)] = self._arrivals.get(id(parameter), 0) + 1
                while (bucket := self._next_bucket()) and all(id(each) in self._arrivals for each in bucket):
                    self._start(bucket)

        watched = [each for each in self._parameters if each.requires_grad and self._group.size > 1]
        hooks = [parameter.register_post_accumulate_grad_hook(note) for parameter in watched]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _next_bucket(self) -> list[Tensor] | None:
        return self._early[len(self._started)] if len(self._started) < len(self._early) else None

    def _start(self, bucket: list[Tensor]) -> None:
        flat = _flat_gradients(bucket)
        self._sent |= {id(each): self._arrivals.get(id(each), 0) for each in bucket}
        self._started.append((bucket, flat, self._group.all_reduce(flat, async_op=True)))

    def finish(self) -> None:
        if self._group.size == 1:
            return
        while bucket := self._next_bucket():
            self._start(bucket)
        agreed = torch.tensor([self._describe(each) for each in self._parameters], dtype=torch.uint8, device="cpu")
        agreed = agreed.view(-1, 2)
        self._group.all_reduce(agreed, "max")
        rows = dict(zip(map(id, self._parameters), agreed.tolist()))
        for bucket, flat, pending in self._started:
            pending.wait()
            for parameter, total in zip(bucket, unflatten(flat, bucket)):
                if rows[id(parameter)][0] == _DENSE:
                    _set_gradient(parameter, total)
        # A weight that no rank used keeps no gradient, so that momentum and weight decay leave it alone.
        rest = [each for each in self._parameters if rows[id(each)][0] != _NONE]
        rest = [each for each in rest if id(each) not in self._sent or rows[id(each)][0] != _DENSE]
        self._started, self._arrivals, self._sent = [], {}, {}
        self._sum_now(rest, {key for key, (kind, _) in rows.items() if kind == _SPARSE})
        self._early = list(buckets(each for each in self._parameters if rows[id(each)] == [_DENSE, False]))

    def _describe(self, parameter: Tensor) -> tuple[int, bool]:
        """The kind of its gradient, and whether it is unfit to start early."""
        arrivals = self._arrivals.get(id(parameter), 0)
        if parameter.grad is None:
            return _NONE, True
        if self._sent.get(id(parameter), arrivals) != arrivals:
            return _CHANGED_AFTER_START, True
        return _SPARSE if parameter.grad.is_sparse else _DENSE, arrivals != 1

    def _sum_now(self, parameters: list[Tensor], sparse: set[int]) -> None:
        for bucket in buckets(parameters):
            flat = _flat_gradients(bucket)
            self._group.all_reduce(flat)
            for parameter, total in zip(bucket, unflatten(flat, bucket)):
                _set_gradient(parameter, total.to_sparse(1) if id(parameter) in sparse else total)


def _flat_gradients(bucket: list[Tensor]) -> Tensor:
    return flatten([torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in bucket])


def _set_gradient(parameter: Tensor, total: Tensor) -> None:
    if total.is_sparse:
        parameter.grad = total
    elif parameter.grad is None or parameter.grad.is_sparse:
        parameter.grad = torch.empty_like(parameter).copy_(total)
    else:
        parameter.grad.copy_(total)


def buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Groups of one dtype, each about as large as is worth one message."""
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        bucket, size = filling.pop(tensor.dtype, ([], 0))
        bucket.append(tensor)
        if size + tensor.nbytes >= BUCKET_BYTES:
            yield bucket
        else:
            filling[tensor.dtype] = bucket, size + tensor.nbytes
    for bucket, _ in filling.values():
        yield bucket


def flatten(bucket: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in bucket])


def unflatten(flat: Tensor, bucket: Sequence[Tensor]) -> list[Tensor]:
    return [part.view(tensor.shape) for tensor, part in zip(bucket, flat.split([each.numel() for each in bucket]))]
