"""A lane over gloo: an ordered connection between two ranks for messages (frames) whose size is not known ahead.

Gloo accepts a message that is shorter than the receive posted for it, so a receive is always posted ahead, into a
buffer whose capacity both ends know. A larger frame first sends its size, and follows once the receiver has made room.
"""

from typing import Any, Protocol

from lightning_pipe.comm.codec import PREFIX, Buffer

MIN_CAPACITY = 1 << 14
MAX_CAPACITY = 1 << 28  # the buffer of a larger frame is not kept
SHRINK_AFTER = 64  # frames in a row that leave most of the buffer unused


class PendingTransfer(Protocol):
    """The handle of a send, receive or collective under way. Wait only once: on gloo, a second wait never ends."""

    def wait(self) -> Any: ...


class AnyLane(Protocol):
    """The interface of a connection to one peer, whether over gloo (`Lane`) or a Unix socket (`LocalLane`)."""

    def send(self, buffer: Buffer, size: int) -> list[PendingTransfer]: ...

    def receive(self) -> Buffer: ...

    def listen(self) -> None: ...


def capacity_for(size: int) -> int:
    return size if size > MAX_CAPACITY else max(MIN_CAPACITY, 1 << (size - 1).bit_length())


class Capacity:
    """The size of a connection's receive buffer, which grows and shrinks with the messages.

    Sender and receiver each compute it from the sizes of the messages so far, so they agree without an exchange.
    """

    def __init__(self) -> None:
        self.value, self._small = MIN_CAPACITY, 0

    def update(self, size: int) -> None:
        self._small = self._small + 1 if size * 8 < self.value else 0
        if self.value < size <= MAX_CAPACITY or self._small == SHRINK_AFTER:
            self.value, self._small = capacity_for(size), 0

    def next_buffer(self, kept: Buffer, used: Buffer, size: int) -> Buffer:
        """Adapt a connection's receive buffer after a message of `size` bytes, and return the buffer for the next.

        If either has the right size, it reuses the current buffer, `kept`, or `used`, the one that held that message.
        """
        self.update(size)
        if kept.capacity == self.value:
            return kept
        return used if used.capacity == self.value else Buffer(self.value)


class Lane:
    """A two-way connection to one peer of a gloo group. Each lane to the same peer has its own gloo message `tag`."""

    def __init__(self, host: Any, peer: int, tag: int) -> None:
        self._host, self._peer, self._tag = host, peer, tag
        self._outgoing, self._incoming = Capacity(), Capacity()
        self._buffer = Buffer(MIN_CAPACITY)
        self._posted: PendingTransfer | None = None

    def send(self, buffer: Buffer, size: int) -> list[PendingTransfer]:
        """Start sending a frame. The buffer must not change until the returned transfers have ended."""
        sizes = (size,) if size <= self._outgoing.value else (PREFIX.size, size)
        self._outgoing.update(size)
        return [self._host.send([buffer.first_bytes(part)], self._peer, self._tag) for part in sizes]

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
