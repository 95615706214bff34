"""Messages between two ranks on one machine over a Unix socket, which is faster than gloo: no helper thread must wake.

The socket has a random name in Linux's abstract namespace. Ranks that cannot reach it are on different machines.
"""

import contextlib
import os
import secrets
import select
import socket
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_pipe.comm.codec import PREFIX, Buffer
from lightning_pipe.comm.faults import Disconnected
from lightning_pipe.comm.lane import Capacity, PendingTransfer, capacity_for

KERNEL_BUFFER = 1 << 22  # asked for; the system may grant less
POLL_SECONDS = 1e-3  # waking a sleeping core takes longer than a small stage
_NO_WAIT = getattr(socket, "MSG_DONTWAIT", 0) | getattr(socket, "MSG_NOSIGNAL", 0)
_LONGEST_POLL = 2**31 - 1  # milliseconds
_GREETING = struct.Struct("<16sQ")  # the listener's secret, and the caller's rank


class _Remainder:
    """The unsent rest of a frame that did not fit the socket's buffer, as a handle to wait on."""

    def __init__(self, data: memoryview, timeout: timedelta) -> None:
        self.data, self.ended = data, threading.Event()
        self.error: OSError | None = None
        self._timeout = timeout

    def wait(self, timeout: timedelta | None = None) -> None:
        if not self.ended.wait((timeout or self._timeout).total_seconds()):
            raise RuntimeError("Timed out waiting for a send")
        if self.error is not None:
            raise Disconnected(str(self.error))


class LocalLane:
    """A lane over a Unix socket. A send that the kernel takes whole ends at once, and a thread finishes the others."""

    def __init__(self, connection: socket.socket, timeout: timedelta, polls: bool = False) -> None:
        self._socket, self._timeout, self._polls = connection, timeout, polls
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, KERNEL_BUFFER)
        self._milliseconds = min(timeout.total_seconds() * 1000, _LONGEST_POLL)
        self._readable, self._was_prompt = select.poll(), polls
        self._readable.register(connection, select.POLLIN)
        self._capacity = Capacity()
        self._buffer = Buffer(self._capacity.value)
        self._backlog: deque[_Remainder] = deque()
        self._lock = threading.Lock()

    def send(self, buffer: Buffer, size: int) -> list[PendingTransfer]:
        sent = 0
        if not self._backlog:
            try:
                if (sent := self._socket.send(buffer.view[:size], _NO_WAIT)) == size:
                    return []
            except BlockingIOError:
                pass
            except OSError as error:
                raise Disconnected(str(error)) from error
        remainder = _Remainder(buffer.view[sent:size], self._timeout)
        with self._lock:
            self._backlog.append(remainder)
            if len(self._backlog) == 1:
                threading.Thread(target=self._send_backlog, name="lightning_pipe_sender", daemon=True).start()
        return [remainder]

    def _send_backlog(self) -> None:
        is_empty = False
        while not is_empty:
            remainder = self._backlog[0]
            try:
                self._socket.sendall(remainder.data, socket.MSG_NOSIGNAL)
            except OSError as error:
                remainder.error = error
            with self._lock:
                self._backlog.popleft()
                is_empty = not self._backlog
            remainder.ended.set()

    def receive(self) -> Buffer:
        """Wait for the peer's next message, and return its buffer, which the next `receive` may overwrite."""
        buffer = self._buffer
        try:
            self._await_frame()
            size = buffer.frame_size
            if size > buffer.capacity:
                prefix, buffer = buffer.view[: PREFIX.size], Buffer(capacity_for(size))
                buffer.view[: PREFIX.size] = prefix
            self._fill(buffer, PREFIX.size, size)
        except OSError as error:
            raise Disconnected(str(error)) from error
        self._buffer = self._capacity.next_buffer(self._buffer, buffer, size)
        return buffer

    def _await_frame(self) -> None:
        """Wait for the start of a frame: spin briefly if the last one came quickly, and then block on the socket."""
        deadline = time.monotonic() + POLL_SECONDS
        while self._was_prompt and not self._readable.poll(0) and time.monotonic() < deadline:
            pass
        self._fill(self._buffer, 0, PREFIX.size)
        self._was_prompt = self._polls and time.monotonic() < deadline

    def _fill(self, buffer: Buffer, start: int, end: int) -> None:
        while start < end:
            try:
                count = self._socket.recv_into(buffer.view[start:end], 0, _NO_WAIT)
            except BlockingIOError:
                # Not the socket's own timeout, which every signal would start afresh.
                if not self._readable.poll(self._milliseconds):
                    raise RuntimeError("Timed out waiting for a message") from None
                continue
            if not count:
                raise Disconnected("Connection closed by peer")
            start += count

    def listen(self) -> None:
        """Do nothing: unlike gloo, a socket needs no posted receive."""

    def sever(self) -> None:
        """Shut the socket down after a failure, to wake whoever waits at either end, even if forked workers hold it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()


def connect_locally(
    rank: int, peers: Collection[int], gather: Callable[[Any], list[Any]], timeout: timedelta
) -> dict[int, LocalLane]:
    """Open a Unix socket connection to each of `peers` that is on this machine, and return those by rank.

    `gather` exchanges an object with the peers, which must all make this call too.
    """
    name, secret = f"\0lightning_pipe-{secrets.token_hex(16)}", secrets.token_bytes(16)
    with contextlib.ExitStack() as stack:
        listener = None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                opened = stack.enter_context(socket.socket(socket.AF_UNIX))
                opened.bind(name)
                opened.listen()
                listener = opened
        offers = gather(listener and (name, secret))
        calls = {peer: _call(offers[peer], rank) for peer in peers if peer < rank and offers[peer]}
        connections = {peer: connection for peer, connection in calls.items() if connection is not None}
        callers = {peer for peer, called in enumerate(gather(list(connections))) if rank in called}
        while listener is not None and not callers <= connections.keys():
            listener.settimeout(timeout.total_seconds())
            connection = listener.accept()[0]
            if (caller := _caller(connection, secret)) is None:
                connection.close()
            else:
                connections[caller] = connection
    return {peer: LocalLane(connection, timeout, _has_own_core()) for peer, connection in connections.items()}


def _has_own_core() -> bool:
    """Whether there is a CPU core for each rank. Only then may a receiver busy-wait, without slowing its sender."""
    return dist.get_world_size() <= len(os.sched_getaffinity(0))


def _call(offer: tuple[str, bytes], rank: int) -> socket.socket | None:
    name, secret = offer
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect(name)
        connection.sendall(_GREETING.pack(secret, rank))
    except OSError:
        connection.close()
        return None
    return connection


def _caller(connection: socket.socket, secret: bytes) -> int | None:
    """The rank that opened a connection, or None if it did not send the secret. Only ranks may send us pickles."""
    connection.setblocking(False)
    try:
        given, rank = _GREETING.unpack(connection.recv(_GREETING.size))
    except (OSError, struct.error):
        return None
    return rank if secrets.compare_digest(given, secret) else None
