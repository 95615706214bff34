"""Copies a rank's tensors to host memory for an asynchronous save, so that training can go on changing them."""

from collections.abc import Collection

import torch
from torch import Tensor

# torch rounds pinned memory up to a power of two, so a buffer for each tensor could take twice the share.
SLAB = 1 << 26


def flat_bytes(tensor: Tensor) -> Tensor:
    """The tensor's bytes in row-major order, on its device."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


class Snapshots:
    """A pool of host buffers that hold a rank's tensors during an asynchronous save.

    The next save reuses them, since fresh memory is far slower to fill.
    """

    def __init__(self) -> None:
        self.spare: list[Tensor] = []

    def take(self, tensors: Collection[Tensor]) -> tuple[list[list[Tensor]], list[Tensor]]:
        """Copy tensors into shared host buffers for an asynchronous save, and wait until the copies are done.

        Returns each tensor's bytes, as a list of views since it may span buffers, and the buffers, for a later save.
        """
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        total = sum(tensor.nbytes for tensor in tensors)
        sizes = [min(SLAB, total - start) for start in range(0, total, SLAB)]
        spare, self.spare = dict(enumerate(self.spare)), []
        slabs = [
            spare[index]
            if index in spare and len(spare[index]) == size
            else torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=bool(devices))
            for index, size in enumerate(sizes)
        ]
        copies, position = [], 0
        for tensor in tensors:
            rest, segments = flat_bytes(tensor), []
            while len(rest):
                room = slabs[position // SLAB][position % SLAB :][: len(rest)]
                segments.append(room.copy_(rest[: len(room)], non_blocking=tensor.is_cuda))
                rest, position = rest[len(room) :], position + len(room)
            copies.append(segments)
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        return copies, slabs
