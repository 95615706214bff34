"""The connections between neighbouring pipeline ranks: lanes for messages' headers, and NCCL groups for GPU tensors."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.comm.codec import as_bytes
from lightning_pipe.comm.faults import Faults
from lightning_pipe.comm.lane import AnyLane, Lane, PendingTransfer
from lightning_pipe.comm.links import connection_round
from lightning_pipe.comm.waits import LaneCounter

PAYLOAD_SMS = 4  # NCCL's kernel holds them while it waits for the peer, and the stage computes on the rest

# From here on a matrix product may need all SMs at once, and take twice as long beside a receive that waits.
_HOPPER = (9, 0)


def ring_edges(size: int) -> list[tuple[int, int]]:
    """All (sender, receiver) pairs of adjacent ranks, where the last is adjacent to the first, in a fixed order."""
    edges = {(rank, (rank + step) % size) for rank in range(size) for step in (1, -1)} - {(0, 0)}
    return sorted(edges, key=_connection_order)


def _connection_order(edge: tuple[int, int]) -> tuple[int, tuple[int, int]]:
    return connection_round(*edge), edge


def neighbours(rank: int, size: int) -> list[int]:
    return [peer for own, peer in ring_edges(size) if own == rank]


class WatchedSend:
    """A gloo send that can tell whether it has ended, which gloo reveals only to a thread that waits for it."""

    def __init__(self, work: Any, timeout: timedelta) -> None:
        self._timeout = timeout
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._wait, args=(work,), daemon=True)
        self._thread.start()

    def _wait(self, work: Any) -> None:
        try:
            work.wait(timedelta(days=365))  # the time limit starts when the rank itself waits
        except RuntimeError as error:
            self._error = error

    def done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self) -> None:
        self._thread.join(self._timeout.total_seconds())
        if not self.done():
            raise RuntimeError("Timed out waiting for a send")
        if self._error is not None:
            raise self._error


class Transport:
    """One rank's connections to the previous and next pipeline ranks, over which `Channels` sends messages.

    `payload_groups` maps (sender, receiver) to a two-rank group for that direction's device tensors alone, since on
    NCCL a send blocks whatever is queued behind it. Without such groups, tensors travel with their message's header.
    """

    def __init__(
        self,
        ranks: Sequence[int],
        rank: int,
        device: torch.device,
        faults: Faults,
        host: Any,
        tag: int,
        payload_groups: Mapping[tuple[int, int], Any],
        local_lanes: Mapping[int, AnyLane] | None = None,
    ) -> None:
        self.ranks, self.rank, self.device, self.faults = ranks, rank, device, faults
        self.lanes = {
            peer: (local_lanes or {}).get(peer) or Lane(host, peer, tag) for peer in neighbours(rank, len(ranks))
        }
        self.counters = {peer: LaneCounter(faults.waits, f"channel {tag}", ranks[peer]) for peer in self.lanes}
        self.separate_payloads = bool(payload_groups)
        self._groups = payload_groups
        # NCCL starts a transfer after all that is queued on the current stream, so receives get an empty one.
        self._stream = torch.cuda.Stream(device) if payload_groups and device.type == "cuda" else None
        self._receives_late = self._stream is not None and torch.cuda.get_device_capability(device) >= _HOPPER

    def warm_up(self) -> None:
        """Send one byte over each point-to-point group, so that its connection is made before training.

        A group's first transfer blocks the host until the peer joins, which mid-schedule could deadlock.
        """
        for sender, receiver in sorted(self._groups, key=_connection_order):
            if sender == self.rank:
                self.send_payload(torch.zeros(1, dtype=torch.uint8, device=self.device), receiver).wait()
            else:
                works: list[PendingTransfer] = []
                self.claim([self.receive_payload((1,), (1,), torch.uint8, sender, works)], works)
            if self._stream is not None:
                torch.cuda.synchronize(self.device)

    def watch(self, work: PendingTransfer) -> WatchedSend:
        return WatchedSend(work, self.faults.timeout)

    def send_payload(self, data: Tensor, peer: int) -> PendingTransfer:
        return self._groups[self.rank, peer].send([data], int(peer > self.rank), 0)

    def receive_payload(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        peer: int,
        works: list[PendingTransfer],
    ) -> Tensor:
        """Allocate a device tensor, and start receiving the peer's next one into it.

        The receive's handle is appended to `works`. Pass both to `claim` before the tensor is used.
        """
        if self._stream is not None and self._receives_late:  # the host runs ahead, so the data is not due yet
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            if tensor.numel():
                works.append(self._groups[peer, self.rank].recv([as_bytes(tensor)], int(peer > self.rank), 0))
        return tensor

    def claim(self, tensors: Sequence[Tensor], works: Sequence[PendingTransfer]) -> None:
        """Wait for these receives before their tensors are used. On NCCL, the stream waits and the host does not."""
        for work in works:
            work.wait()
        if self._stream is not None:
            for tensor in tensors:  # or the side stream could reuse their memory while compute still reads it
                tensor.record_stream(torch.cuda.current_stream(self.device))
