"""Sums the gradients of some parameters over a group, in buckets that start while the last backward still runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_pipe.compat.pytorch import gradient_dtype
from lightning_pipe.optim.exchange import AllReduce, Bucket, Totals
from lightning_pipe.weights.shards import buckets_of, laid_out_like, local_of

# What a rank says of each gradient. The ranks go by the highest.
_NONE, _SPARSE, _DENSE, _CHANGED_AFTER_START = range(4)


class Reducer:
    """A bucketed sum of gradients, like DDP's reducer.

    `parameters` come in the order in which their gradients are expected to be complete, the same on all ranks.
    """

    def __init__(self, parameters: Sequence[Tensor], exchange: AllReduce) -> None:
        self._parameters, self._exchange, self._group = parameters, exchange, exchange.group
        # The first step shows which gradients are dense and complete at their first sign. Only those start early.
        self._early: list[list[Tensor]] = []
        self._started: list[tuple[list[Tensor], Totals]] = []
        self._arrivals: dict[int, int] = {}
        self._sent: dict[int, int] = {}
        self.is_watching = True

    @contextmanager
    def overlapping(self, is_last_microbatch: Callable[[], bool]) -> Iterator[None]:
        def note(parameter: Tensor) -> None:
            # A weight that several phases use gets a gradient in each.
            if self.is_watching and (is_last_microbatch() or id(parameter) in self._arrivals):
                self._arrivals[id(parameter)] = self._arrivals.get(id(parameter), 0) + 1
                while (bucket := self._next_bucket()) and all(id(each) in self._arrivals for each in bucket):
                    self._start(bucket)

        is_worthwhile = self._group.size > 1 and self._exchange.may_start_early
        watched = [each for each in self._parameters if each.requires_grad and is_worthwhile]
        hooks = [parameter.register_post_accumulate_grad_hook(note) for parameter in watched]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _next_bucket(self) -> list[Tensor] | None:
        return self._early[len(self._started)] if len(self._started) < len(self._early) else None

    def _start(self, bucket: list[Tensor]) -> None:
        self._sent |= {id(each): self._arrivals.get(id(each), 0) for each in bucket}
        self._started.append((bucket, self._send(bucket, len(self._started), False)))

    def _send(self, bucket: list[Tensor], position: int, is_last: bool) -> Totals:
        return self._exchange.start(Bucket(bucket, [_dense_gradient(each) for each in bucket], position, is_last))

    def finish(self) -> None:
        if self._group.size == 1:
            return
        while bucket := self._next_bucket():
            self._start(bucket)
        agreed = torch.tensor([self._describe(each) for each in self._parameters], dtype=torch.uint8, device="cpu")
        agreed = agreed.view(-1, 2)
        self._group.all_reduce(agreed, "max")
        rows = dict(zip(map(id, self._parameters), agreed.tolist()))
        for bucket, totals in self._started:
            for parameter, total in zip(bucket, totals()):
                if rows[id(parameter)][0] == _DENSE:
                    self._set_gradient(parameter, total)
        # A weight that no rank used keeps no gradient, so that momentum and weight decay leave it alone.
        rest = [each for each in self._parameters if rows[id(each)][0] != _NONE]
        rest = [each for each in rest if id(each) not in self._sent or rows[id(each)][0] != _DENSE]
        self._started, self._arrivals, self._sent = [], {}, {}
        self._sum_now(rest, {key for key, (kind, _) in rows.items() if kind == _SPARSE and self._exchange.keeps_sparse})
        self._early = _buckets(each for each in self._parameters if rows[id(each)] == [_DENSE, False])

    def _describe(self, parameter: Tensor) -> tuple[int, bool]:
        """The status of a parameter's gradient, for the ranks to agree on before they finish reducing it.

        Returns whether it is missing, sparse, dense or changed since it was sent; and whether the next step must wait
        for the end of backward to send it, because it was not complete after one accumulation.
        """
        arrivals = self._arrivals.get(id(parameter), 0)
        if parameter.grad is None:
            return _NONE, True
        if self._sent.get(id(parameter), arrivals) != arrivals:
            return _CHANGED_AFTER_START, True
        return _SPARSE if parameter.grad.is_sparse else _DENSE, arrivals != 1

    def _sum_now(self, parameters: list[Tensor], sparse: set[int]) -> None:
        buckets = _buckets(parameters)
        for position, bucket in enumerate(buckets):
            for parameter, total in zip(bucket, self._send(bucket, position, bucket is buckets[-1])()):
                if id(parameter) in sparse:
                    parameter.grad = total.to(gradient_dtype(parameter)).to_sparse(1)
                else:
                    self._set_gradient(parameter, total)

    def _set_gradient(self, parameter: Tensor, total: Tensor) -> None:
        if parameter.grad is None or parameter.grad.is_sparse:
            parameter.grad = laid_out_like(_zeros(parameter), parameter)
        self._exchange.target(parameter, local_of(parameter.grad)).copy_(total)


def resolve_gradient(parameter: Tensor) -> None:
    """Redistribute a DTensor gradient to its weight's placements, which sums a partial one over the tensor ranks."""
    gradient = parameter.grad
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor) and gradient.placements != parameter.placements:
        resolved = gradient.redistribute(placements=parameter.placements)
        parameter.grad = laid_out_like(local_of(resolved), parameter)


def _zeros(parameter: Tensor) -> Tensor:
    return torch.zeros_like(local_of(parameter), dtype=gradient_dtype(parameter))


def _dense_gradient(parameter: Tensor) -> Tensor:
    resolve_gradient(parameter)
    return _zeros(parameter) if parameter.grad is None else local_of(parameter.grad).to_dense()


def _buckets(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    return list(buckets_of(parameters, lambda each: (gradient_dtype(each), each.numel())))
