"""Authenticates the TCP connections for RPC: both ends prove that they know the job's secret, without sending it.

Each end signs the other's random challenge. The signature covers the server's rank, so it is of no use at another port.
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
    """The server closed the connection during authentication, as it does if too many are pending. Connect again."""


def connect(address: tuple[str, int], secret: Secret, rank: int, seconds: float) -> socket.socket:
    """Open an authenticated TCP connection to a rank's RPC server. Raises `OSError` if anything else listens there."""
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


class Acceptor:
    """Accepts and authenticates the RPC server's connections, on one thread. A silent client holds up no other."""

    def __init__(self, listener: socket.socket, secret: Secret, rank: int) -> None:
        self._listener, self._secret, self._rank = listener, secret, rank
        self._selector = selectors.DefaultSelector()
        self._unproven: dict[socket.socket, tuple[bytes, bytearray]] = {}  # the challenge, and the answer so far
        self._is_open = True
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def __iter__(self) -> Iterator[socket.socket]:
        """Yield each incoming connection whose client has proved that it knows the job's secret, until `close`."""
        with self._listener, self._selector:
            while self._is_open:
                ready = {key.fileobj for key, _ in self._selector.select()}
                yield from filter(self._read_answer, [each for each in self._unproven if each in ready])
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

    def _read_answer(self, connection: socket.socket) -> bool:
        """Read more of a client's answer to the authentication challenge, and return whether it is whole and right."""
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
