"""RPC between ranks, by which one reads another's weights. A server thread answers, whatever the main thread is doing.

After its script has ended, a process stays to answer until the others have ended too, have failed, or wait for it.
"""

import contextlib
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lightning_pipe.comm import handshake
from lightning_pipe.comm.codec import PREFIX, Buffer, decode, encode
from lightning_pipe.comm.faults import Disconnected
from lightning_pipe.comm.topology import Topology
from lightning_pipe.compat.distributed import collectives_begun, collectives_by_group
from lightning_pipe.errors import PipeError, portable_error

POLL_SECONDS = 0.1  # seconds between a waiting rank's looks at the others
_CALL_SECONDS = 60.0  # the other rank's thread needs the interpreter's lock to answer a call
_SWITCH_SECONDS = 1e-4
_LOOPBACK = "127.0.0.1"


class Unpicklable(Exception):
    """Raised by `Rpc.call` if its request cannot be pickled. Nothing was sent."""


class _Progress(NamedTuple):
    """A rank's reply to a status request: whether its script has ended, and how far it is in its collectives."""

    has_ended: bool
    collectives: int  # begun on the default group
    wait: tuple[str, int] | None  # in one of the strategy's groups
    by_group: dict[str, int]  # the collectives begun on each group, the script's own too


class Rpc:
    """One rank's RPC client and server. Building it is collective over the world."""

    def __init__(self, topology: Topology, answer: Callable[[Any], Any], peers: Sequence[int]) -> None:
        self._topology, self._faults, self._answer = topology, topology.faults, answer
        world = topology.world
        # Rank 0 may host the store, so it is the last to leave.
        self.peers = [rank for rank in (peers if world.rank else world.ranks) if rank != world.rank]
        is_one_machine = len(world.distinct(socket.gethostname(), what="the RPC server")) == 1
        listener = socket.create_server((_LOOPBACK if is_one_machine else "", 0), backlog=socket.SOMAXCONN)
        hosts = [_LOOPBACK] if is_one_machine else [*_address_towards_master(), socket.gethostname()]
        self._directory = self._faults.store.under("service")
        self._directory.set(str(world.rank), " ".join([str(listener.getsockname()[1]), *hosts]).encode())
        # Requests and answers are pickles, so no other process may be at either end.
        self._acceptor = handshake.Acceptor(listener, self._faults.secret, world.rank)
        self._connections: dict[int, socket.socket] = {}
        self._served: dict[threading.Thread, socket.socket] = {}
        self._lock = threading.Lock()
        self._has_ended = False
        self.lingers = False  # whether the others may still have requests when this program ends
        self._faults.adopt_connection(self._acceptor.close)
        threading.Thread(target=self._accept, name="lightning_pipe_rpc", daemon=True).start()
        threading.Thread(target=self._linger, name="lightning_pipe_rpc_linger", daemon=False).start()

    def call(self, rank: int, request: Any) -> Any:
        """Send a request to a rank of the world, and return its reply or raise its error."""
        if rank == self._topology.world.rank:
            return self._answer(request)
        self._faults.check()
        try:
            frame = encode(request)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise Unpicklable from error
        try:
            error_there, answer = self._exchange(rank, frame)
        except (OSError, Disconnected) as error:
            self._faults.check()
            cause = RuntimeError("timed out") if isinstance(error, TimeoutError) else Disconnected(str(error))
            raise self._faults.failure(cause, "a weight of", [rank]) from error
        if error_there is not None:
            raise error_there
        return answer

    def has_moved_on(self, rank: int) -> bool:
        """Whether waiting for a rank is futile, since its script has ended or it waits in a collective for this one."""
        return (progress := self.call(rank, None)).has_ended or self._waits_for_me(progress)

    def _waits_for_me(self, progress: _Progress) -> bool:
        count, number = progress.wait or ("", 0)
        return progress.collectives > collectives_begun() >= 0 or self._faults.waits.counts.get(count, number) < number

    def _waits_for_my_exit(self, progress: _Progress) -> bool:
        """Whether a peer waits in a collective that this rank, whose script has ended, will never join.

        This process must then exit, which wakes the peer, rather than stay to answer RPCs.
        """
        is_ahead = any(progress.by_group.get(name, 0) > count for name, count in collectives_by_group().items())
        return is_ahead or self._waits_for_me(progress)

    def _exchange(self, rank: int, frame: Buffer) -> Any:
        deadline = time.monotonic() + self._faults.timeout.total_seconds()

        def check() -> None:
            self._faults.check()
            if time.monotonic() > deadline:
                raise TimeoutError

        with self._lock:
            connection = self._connections.pop(rank, None) or self._connect(rank, check)
            try:
                _send(connection, frame, check)
                reply = _receive(connection, check)
            except BaseException:
                connection.close()  # the reply would be taken for that to the next request
                raise
            self._connections[rank] = connection
        return decode(reply, self._topology.device)

    def _connect(self, rank: int, check: Callable[[], None]) -> socket.socket:
        port, *hosts = self._address(rank, check)
        for host in hosts:
            with contextlib.suppress(OSError):
                while True:
                    with contextlib.suppress(handshake.Dropped):
                        connection = handshake.connect((host, int(port)), self._faults.secret, rank, _CALL_SECONDS)
                        connection.settimeout(POLL_SECONDS)
                        return connection
                    check()
                    time.sleep(POLL_SECONDS)
        raise Disconnected(f"no rank answers on port {port} of {' or '.join(hosts)}")

    def _address(self, rank: int, check: Callable[[], None]) -> list[str]:
        while True:
            try:
                if (address := self._directory.get(str(rank))) is not None:
                    return address.decode().split()
            except RuntimeError as error:
                raise Disconnected(str(error)) from error
            check()
            time.sleep(POLL_SECONDS / 10)

    def _accept(self) -> None:
        for connection in self._acceptor:
            thread = threading.Thread(
                target=self._serve, args=(connection,), name="lightning_pipe_answers", daemon=True
            )
            thread.start()
            self._served[thread] = connection

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, Disconnected), connection:
            if self._topology.device.type != "cpu":
                module = torch.get_device_module(self._topology.device)
                module.set_device(self._topology.device)
                module.set_stream(module.Stream())  # the program's own may wait for a collective with the caller
            while True:
                _send(connection, self._reply(_receive(connection, None)), None)

    def _reply(self, frame: Buffer) -> Buffer:
        try:
            if (request := decode(frame, self._topology.device)) is not None:
                return encode((None, self._answer(request)))
            wait = self._faults.waits.current
            return encode(
                (None, _Progress(self._has_ended, collectives_begun(), wait and wait[:2], collectives_by_group()))
            )
        except Exception as error:
            return encode((portable_error(error), None))

    def _linger(self) -> None:
        main = threading.main_thread()
        while main.is_alive() and not self._faults.closed:
            main.join(10 * POLL_SECONDS)
        self._has_ended = True
        if self.lingers and (error := getattr(sys, "last_value", None)) is not None:
            self._topology.abort(f"{type(error).__name__}: {error}")
        waiting = self.peers if self.lingers else []
        while waiting and not self._faults.closed:
            working = {}
            for rank in waiting:
                with contextlib.suppress(OSError, Disconnected, PipeError):
                    if not (progress := self._exchange(rank, encode(None))[1]).has_ended:
                        working[rank] = progress
            waiting = [] if any(map(self._waits_for_my_exit, working.values())) else list(working)
            time.sleep(POLL_SECONDS if waiting else 0)
        if not main.is_alive():
            self._stop_answering()

    def _stop_answering(self) -> None:
        """Join the server's threads: one that is inside torch when the interpreter shuts down aborts the process."""
        self._acceptor.close()
        for thread, connection in list(self._served.items()):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RD)
            thread.join(10 * POLL_SECONDS)


@contextlib.contextmanager
def serving_promptly() -> Iterator[None]:
    """A context in which Python switches threads more often, so that an RPC's reply does not wait 5 ms for the GIL."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def _address_towards_master() -> Iterator[str]:
    """This machine's address on the route to `MASTER_ADDR`, unless it is a loopback one.

    Connecting a datagram socket chooses an interface, and sends nothing.
    """
    with contextlib.suppress(OSError, KeyError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["MASTER_ADDR"], 1))
        if not (address := probe.getsockname()[0]).startswith("127."):
            yield address


def _move(transfer: Callable[[memoryview], int], rest: memoryview, check: Callable[[], None] | None) -> None:
    while rest:
        try:
            if not (count := transfer(rest)):
                raise Disconnected("Connection closed by peer")
            rest = rest[count:]
        except TimeoutError:
            if check is None:
                raise
            check()


def _send(connection: socket.socket, frame: Buffer, check: Callable[[], None] | None) -> None:
    _move(connection.send, frame.view, check)


def _receive(connection: socket.socket, check: Callable[[], None] | None) -> Buffer:
    _move(connection.recv_into, prefix := memoryview(bytearray(PREFIX.size)), check)
    frame = Buffer(PREFIX.unpack(prefix)[0])
    frame.view[: PREFIX.size] = prefix
    _move(connection.recv_into, frame.view[PREFIX.size :], check)
    return frame
