"""Sends weights between ranks one at a time, in an order that keeps every rank within its share of memory."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pipe.comm import Group
from lightning_pipe.compat import internals
from lightning_pipe.plan.memory import PART_BYTES
from lightning_pipe.weights.building.deferred import UnbuiltTensor, value_of
from lightning_pipe.weights.remote import meta_like, take_over


class Delivery(NamedTuple):
    """The transfer of one weight from a source to some receivers. Ranks count within the group that carries it."""

    name: str
    nbytes: int
    source: int
    receivers: frozenset[int]
    source_keeps: bool


def lean_order(transfers: Sequence[Delivery]) -> Iterator[Delivery]:
    """The transfers in an order that needs little memory: next is always one whose receivers have the most room."""
    growth: dict[int, int] = defaultdict(int)
    queues: dict[frozenset[int], deque[Delivery]] = defaultdict(deque)
    for transfer in transfers:
        queues[transfer.receivers].append(transfer)
        _account(growth, transfer, 1)
    room = defaultdict(int, {rank: max(amount, 0) for rank, amount in growth.items()})
    while queues:
        receivers = max(queues, key=lambda ranks: min(room[rank] for rank in ranks))
        transfer = queues[receivers].popleft()
        if not queues[receivers]:
            del queues[receivers]
        _account(room, transfer, -1)
        yield transfer


def _account(totals: dict[int, int], transfer: Delivery, sign: int) -> None:
    for rank in transfer.receivers:
        totals[rank] += sign * transfer.nbytes
    totals[transfer.source] -= 0 if transfer.source_keeps else sign * transfer.nbytes


def send(tensor: Tensor, group: Group, source: int, is_receiver: bool, device: torch.device) -> None:
    """Give the receivers' tensor the data that rank `source` has, on the device. Collective."""
    if group.rank == source:
        broadcast(value_of(tensor), group, source, device)
        return
    # Expanded buffers, such as position ids, cannot be written in place.
    is_writable = tensor.layout is not torch.strided or 0 not in tensor.stride()
    if (
        is_receiver
        and is_writable
        and tensor.device == device
        and not (isinstance(tensor, UnbuiltTensor) or tensor.is_meta)
    ):
        broadcast(tensor.detach(), group, source, device)
        return
    data = torch.empty_like(meta_like(tensor), device=device if is_receiver else "meta")
    broadcast(data, group, source, device)
    if is_receiver:
        take_over(tensor, data)


def broadcast(data: Tensor, group: Group, source: int, device: torch.device) -> None:
    """Broadcast a tensor in parts, so that a rank that only takes part, with a meta tensor, needs little memory."""
    parts: Sequence[Tensor] = [data]
    if data.layout is torch.strided and data.nbytes > PART_BYTES:
        rows = data.squeeze()
        parts = rows.split(max(len(rows) * PART_BYTES // data.nbytes, 1))
    for part in parts:
        group.broadcast(torch.empty_like(part, device=device) if part.is_meta else part.to(device), source)


@dataclass(frozen=True)
class _Outline:
    """The description of a tensor of optimizer state, whose data follows separately."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool

    def device(self, own: torch.device) -> torch.device:
        return torch.device("cpu") if self.on_host else own


def outline(state: Any) -> Any:
    """Optimizer state without the data of its larger tensors, which `send_state` sends."""

    def describe(tensor: Tensor) -> Any:
        is_large = tensor.numel() > 1 and tensor.layout is torch.strided
        return _Outline(tuple(tensor.shape), tensor.dtype, tensor.is_cpu) if is_large else tensor

    return internals.map_only(Tensor, describe, state)


def outlined_bytes(outlined: Any) -> int:
    items = (each for each in internals.leaves(outlined) if isinstance(each, _Outline))
    return sum(math.prod(item.shape) * item.dtype.itemsize for item in items)


def send_state(state: Any, outlined: Any, group: Group, source: int, is_receiver: bool, device: torch.device) -> Any:
    """Send a weight's optimizer state from rank `source`, and return it on the receivers. Collective."""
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
