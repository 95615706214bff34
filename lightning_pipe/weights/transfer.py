"""Sends weights between ranks one at a time, in an order that keeps each rank's peak memory low."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_pipe.comm import Group
from lightning_pipe.plan.memory import PART_BYTES
from lightning_pipe.weights.building.deferred import UnbuiltTensor, value_of
from lightning_pipe.weights.remote import meta_like, take_over


class Delivery(NamedTuple):
    """One weight to send from rank `source` to the `receivers`. The ranks are those of the group that broadcasts it."""

    name: str
    nbytes: int
    source: int
    receivers: frozenset[int]
    source_keeps: bool


def deliver(
    transfers: Sequence[Delivery],
    tensors: Mapping[str, Tensor],
    group: Group,
    device: torch.device,
    after_send: Callable[[Delivery], None],
    release: Callable[[str], None],
) -> None:
    """Send the weights in `transfers` one at a time, and call `after_send` for each. Collective.

    `release(name)` is called for each of `tensors` as soon as this rank need not send it, to free it if it is not held.
    """
    to_send = {transfer.name for transfer in transfers if transfer.source == group.rank}
    for name in tensors:
        if name not in to_send:
            release(name)
    for transfer in lean_order(transfers):
        send(tensors[transfer.name], group, transfer.source, group.rank in transfer.receivers, device)
        after_send(transfer)
        release(transfer.name)


def lean_order(transfers: Sequence[Delivery]) -> Iterator[Delivery]:
    """Order weight transfers so that ranks send before they receive where they can, which keeps peak memory low.

    Next is always one whose receivers are furthest below the larger of their memory before and after all transfers.
    """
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
    """Broadcast a weight from rank `source`. Where `is_receiver`, the tensor gets the data in place. Collective."""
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
    """Broadcast a tensor a few MiB at a time. A rank that does not want it passes a meta tensor, and keeps nothing."""
    parts: Sequence[Tensor] = [data]
    if data.layout is torch.strided and data.nbytes > PART_BYTES:
        rows = data.squeeze()
        parts = rows.split(max(len(rows) * PART_BYTES // data.nbytes, 1))
    for part in parts:
        group.broadcast(torch.empty_like(part, device=device) if part.is_meta else part.to(device), source)
