"""Moves weights, with their optimizer state, to the ranks that a new plan gives them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_pipe.comm import Group, Topology
from lightning_pipe.compat import internals
from lightning_pipe.graph.weights import Weights
from lightning_pipe.plan.costs import size_in_bytes
from lightning_pipe.weights.membership import Holders
from lightning_pipe.weights.optimizers import with_inner
from lightning_pipe.weights.transfer import Delivery, broadcast, deliver


def move_weights(
    weights: Weights,
    after: Holders,
    optimizers: Iterable[Optimizer],
    topology: Topology,
    release: Callable[[Tensor, str, frozenset[int]], None],
) -> None:
    """Send each weight and its optimizer state to its new holders, `after`. Collective over the pipeline.

    `release(tensor, name, holders)` frees a weight on a rank that is not among its holders.
    """
    pipeline, device, tensors, before = topology.pipeline, topology.device, weights.tensors, weights.holders
    distinct = list({id(each.state): each for each in with_inner(optimizers)}.values())
    sources = {name: min(before[name]) for name in tensors if not after[name] <= before[name]}
    own = {name: _outline(_states(tensors[name], distinct)) for name in sources if sources[name] == pipeline.rank}
    outlines = pipeline.all_gather_object(own) if sources else []
    transfers = []
    for name, source in sources.items():
        nbytes = size_in_bytes(tensors[name]) + _outlined_bytes(outlines[source][name])
        transfers.append(Delivery(name, nbytes, source, after[name] - before[name], source in after[name]))

    def send_states(transfer: Delivery) -> None:
        tensor, source, is_new = tensors[transfer.name], transfer.source, pipeline.rank in transfer.receivers
        outlined = outlines[source][transfer.name]
        states = _send_state(_states(tensor, distinct), outlined, pipeline, source, is_new, device)
        for optimizer, state in zip(distinct, states if is_new else ()):
            if state is not None:
                optimizer.state[tensor] = state

    def release_with_states(name: str) -> None:
        release(tensors[name], name, after[name])
        if pipeline.rank not in after[name]:
            for optimizer in distinct:
                optimizer.state.pop(tensors[name], None)

    deliver(transfers, tensors, pipeline, device, send_states, release_with_states)


def _states(tensor: Tensor, optimizers: Sequence[Optimizer]) -> list[dict | None]:
    return [optimizer.state.get(tensor) for optimizer in optimizers]


@dataclass(frozen=True)
class _Outline:
    """The shape and dtype of a tensor of optimizer state, sent ahead so that receivers can allocate it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool

    def device(self, own: torch.device) -> torch.device:
        return torch.device("cpu") if self.on_host else own


def _outline(state: Any) -> Any:
    """Optimizer state with only the shape and dtype of each larger dense tensor, from which receivers allocate it."""

    def describe(tensor: Tensor) -> Any:
        is_large = tensor.numel() > 1 and tensor.layout is torch.strided
        return _Outline(tuple(tensor.shape), tensor.dtype, tensor.is_cpu) if is_large else tensor

    return internals.map_only(Tensor, describe, state)


def _outlined_bytes(outlined: Any) -> int:
    items = (each for each in internals.leaves(outlined) if isinstance(each, _Outline))
    return sum(math.prod(item.shape) * item.dtype.itemsize for item in items)


def _send_state(state: Any, outlined: Any, group: Group, source: int, is_receiver: bool, device: torch.device) -> Any:
    """Broadcast a weight's optimizer state from rank `source`, and return it where `is_receiver`. Collective.

    `outlined`, which all ranks have already, is that state with only the shapes and dtypes of its larger tensors.
    """
    if group.rank == source:
        for tensor, item in zip(internals.leaves(state), internals.leaves(outlined)):
            if isinstance(item, _Outline):
                broadcast(tensor, group, source, item.device(device))
        return state

    def receive(item: _Outline) -> Tensor:
        data = torch.empty(item.shape, dtype=item.dtype, device=item.device(device) if is_receiver else "meta")
        broadcast(data, group, source, item.device(device))
        return data

    return internals.map_only(_Outline, receive, outlined)
