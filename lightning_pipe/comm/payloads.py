"""Sends and receives a message's *payloads*: the GPU tensors that go over NCCL, apart from its header.

Each large tensor is a transfer of its own, and all the small ones share one.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_pipe.comm.codec import as_bytes
from lightning_pipe.comm.lane import PendingTransfer
from lightning_pipe.comm.transport import Transport

SMALL_BYTES = 1 << 16  # a small tensor costs the receiver a copy, and saves both ranks a transfer


def packed(payloads: Sequence[Tensor]) -> list[Tensor]:
    """The buffers to send for a message's tensors: a copy of each large one, and all the small ones concatenated."""
    large = [data.clone() for data in payloads if data.nbytes > SMALL_BYTES]
    small = [data for data in payloads if data.nbytes <= SMALL_BYTES]
    return [*large, torch.cat(small)] if small else large


class Incoming:
    """Receives the GPU tensors of one message between stages. Use them only after `claim` has waited for them."""

    def __init__(self, transport: Transport, peer: int) -> None:
        self._transport, self._peer = transport, peer
        self._received: list[Tensor] = []
        self._works: list[PendingTransfer] = []
        self._small: list[Tensor] = []

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate the next GPU tensor of an incoming message. If it is large, start its NCCL receive at once.

        Small ones are filled later, from one transfer that they share.
        """
        if math.prod(shape) * dtype.itemsize > SMALL_BYTES:
            return self._receive(shape, strides, dtype)
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self._transport.device)
        if tensor.numel():
            self._small.append(as_bytes(tensor))
        return tensor

    def receive_small(self) -> None:
        """Start the one NCCL receive that carries all of a message's small GPU tensors, once they are allocated."""
        if self._small:
            self._receive((sum(data.nbytes for data in self._small),), (1,), torch.uint8)

    def claim(self) -> None:
        self._transport.claim(self._received, self._works)
        if self._small:  # copies, because views would share a storage and a version counter
            torch.split_with_sizes_copy(self._received[-1], [data.nbytes for data in self._small], out=self._small)

    def _receive(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self._received.append(self._transport.receive_payload(shape, strides, dtype, self._peer, self._works))
        return self._received[-1]
