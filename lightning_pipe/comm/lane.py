"""A *lane* carries frames of any size between two ranks, in order, at one gloo message each.

Gloo accepts a message that is shorter than the receive posted for it. So a receive is always posted, ahead of need,
into a buffer whose capacity both ends know. A frame that does not fit is announced by its prefix alone, and follows
once the receiver has made room.
"""

from typing import Any, Protocol

from lightning_pipe.comm.codec import PREFIX, Buffer

MIN_CAPACITY = 1 << 14
MAX_CAPACITY = 1 << 28  # the buffer of a larger frame is not kept
SHRINK_AFTER = 64  # frames in a row that leave most of the buffer unused


class PendingTransfer(Protocol):
    """A transfer under way. Wait for it once only: on gloo, a second wait never ends."""

    def wait(self) -> Any: ...


class AnyLane(Protocol):
    """What the lanes over gloo and over a Unix socket have in common."""

    def send(self, buffer: Buffer, size: int) -> list[PendingTransfer]: ...

    def receive(self) -> Buffer: ...

    def listen(self) -> None: ...


def capacity_for(size: int) -> int:
    return size if size > MAX_CAPACITY else max(MIN_CAPACITY, 1 << (size - 1).bit_length())


class Capacity:
    """The size of a lane's receive buffer. Both ends derive it from the frames so far, so it needs no message."""

    def __init__(self) -> None:
        self.value, self._small = MIN_CAPACITY, 0

    def update(self, size: int) -> None:
        self._small = self._small + 1 if size * 8 < self.value else 0
        if self.value < size <= MAX_CAPACITY or self._small == SHRINK_AFTER:
            self.value, self._small = capacity_for(size), 0

    def next_buffer(self, kept: Buffer, used: Buffer, size: int) -> Buffer:
        """The buffer for the next receive: an existing one if it has the updated capacity, or else a new one."""
        self.update(size)
        if kept.capacity == self.value:
            return kept
        return used if used.capacity == self.value else Buffer(self.value)


class Lane:
    """A connection in both directions to one peer of a gloo group. The tag keeps lanes apart."""

    def __init__(self, host: Any, peer: int, tag: int) -> None:
        self._host, self._peer, self._tag = host, peer, tag
        self._outgoing, self._incoming = Capacity(), Capacity()
        self._buffer = Buffer(MIN_CAPACITY)
        self._posted: PendingTransfer | None = None

    def send(self, buffer: Buffer, size: int) -> list[PendingTransfer]:
        """Start sending a frame. The buffer must not change until the returned transfers have ended."""
        sizes = (size,) if size <= self._outgoing.value else (PREFIX.size, size)
        self._outgoing.update(size)
        return [self._host.send([buffer.head(part)], self._peer, self._tag) for part in sizes]

    def receive(self) -> Buffer:
        """Wait for the next frame, and return its buffer, which the next `listen` may overwrite."""
        posted, self._posted = self._posted or self._post(self._buffer), None
        posted.wait()
        buffer, size = self._buffer, self._buffer.frame_size
        if size > buffer.capacity:
            buffer = Buffer(capacity_for(size))
            self._post(buffer).wait()
        self._buffer = self._incoming.next_buffer(self._buffer, buffer, size)
        return buffer

    def listen(self) -> None:
        """Post the receive for the next frame, so that it can arrive while this rank computes."""
        try:
            self._posted = self._post(self._buffer)
        except RuntimeError:  # the peer has left, which is a fault only if `receive` is called again
            self._posted = None

    def _post(self, buffer: Buffer) -> PendingTransfer:
        return self._host.recv([buffer.tensor], self._peer, self._tag)
