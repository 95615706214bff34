"""TCP connections between ranks. Both ends prove that they know the job's secret, and neither sends it.

The listener sends a challenge. The caller answers it and adds its own, which the listener answers in turn. Each answer
names the listener's rank, so it is of no use at another port.
"""

import contextlib
import errno
import secrets
import selectors
import socket
import time
from collections.abc import Iterator

from lightning_pipe.comm.secret import SIGNATURE_SIZE, Secret

MOST_UNPROVEN = 64  # callers that have not answered yet. One more closes the oldest.
_CHALLENGE_SIZE = 16
_ANSWER_SIZE = _CHALLENGE_SIZE + SIGNATURE_SIZE
_PAUSE = 0.01


class Dropped(ConnectionError):
    """The listener closed the connection during the handshake, as it does when it is crowded. Call again."""


def call(address: tuple[str, int], secret: Secret, rank: int, seconds: float) -> socket.socket:
    """A connection to that rank. Raises an `OSError` if anything else listens at the address."""
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.create_connection(address, timeout=seconds))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        own = secrets.token_bytes(_CHALLENGE_SIZE)
        try:
            both = _read(connection, _CHALLENGE_SIZE) + own
            connection.sendall(own + secret.sign(f"call to {rank}", both))
            proof = _read(connection, SIGNATURE_SIZE)
        except ConnectionError as error:
            raise Dropped(str(error)) from error
        if not secret.has_signed(f"answer of {rank}", both, proof):
            raise PermissionError("the listener does not know the job's secret")
        on_failure.pop_all()
        return connection


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("Connection closed by peer")
        data += more
    return data


class Admission:
    """Accepts connections on one thread. A caller that has proved nothing gets no thread, and holds up no other."""

    def __init__(self, listener: socket.socket, secret: Secret, rank: int) -> None:
        self._listener, self._secret, self._rank = listener, secret, rank
        self._selector = selectors.DefaultSelector()
        self._unproven: dict[socket.socket, tuple[bytes, bytearray]] = {}  # the challenge, and the answer so far
        self._is_open = True
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def __iter__(self) -> Iterator[socket.socket]:
        """Yield each connection whose caller has proved that it is a rank, until `close`."""
        with self._listener, self._selector:
            while self._is_open:
                ready = {key.fileobj for key, _ in self._selector.select()}
                yield from filter(self._hear, [each for each in self._unproven if each in ready])
                if self._listener in ready:
                    self._accept()
            for connection in self._unproven:
                connection.close()

    def close(self) -> None:
        self._is_open = False
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        try:
            connection = self._listener.accept()[0]
        except OSError as error:  # no such error lasts: the caller has left, or the process is out of descriptors
            if error.errno in (errno.EMFILE, errno.ENFILE) and self._unproven:
                self._forget(next(iter(self._unproven))).close()
            else:
                time.sleep(_PAUSE)
            return
        if len(self._unproven) == MOST_UNPROVEN:
            self._forget(next(iter(self._unproven))).close()
        challenge = secrets.token_bytes(_CHALLENGE_SIZE)
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(challenge)
            self._selector.register(connection, selectors.EVENT_READ)
        except OSError:
            connection.close()
        else:
            self._unproven[connection] = challenge, bytearray()

    def _hear(self, connection: socket.socket) -> bool:
        """Read more of a caller's answer, and say whether it has now proved itself."""
        challenge, answer = self._unproven[connection]
        with contextlib.suppress(OSError):
            answer += (more := connection.recv(_ANSWER_SIZE - len(answer)))
            if more and len(answer) < _ANSWER_SIZE:
                return False
            both = challenge + answer[:_CHALLENGE_SIZE]
            if self._secret.has_signed(f"call to {self._rank}", both, bytes(answer[_CHALLENGE_SIZE:])):
                connection.sendall(self._secret.sign(f"answer of {self._rank}", both))
                self._forget(connection).setblocking(True)
                return True
        self._forget(connection).close()
        return False

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._unproven[connection]
        return connection
