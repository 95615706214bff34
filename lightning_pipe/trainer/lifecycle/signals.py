"""Handlers for SIGTERM and SLURM's requeue signal that set a flag, since a rank cannot save or exit in mid-step."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from lightning_pipe.patching import replaced

INTERRUPT_SECONDS = 1.0  # for the main thread to notice Ctrl-C by itself


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Signals:
    """Installs the handlers for SIGTERM and SLURM's requeue signal, and records which of them this rank has received.

    They replace Lightning's handlers, whose collectives could deadlock in the middle of a step.
    """

    def __init__(self, requeue_signal: int | None, stop: type[SystemExit], *, defers_sigterm: bool) -> None:
        self.got_requeue = self.got_sigterm = False
        self.stop = stop
        self._requeue_signal, self._defers_sigterm = requeue_signal, defers_sigterm
        # Lightning turns Ctrl-C off while it shuts down.
        self._previous: dict[int, Any] = {signal.SIGINT: signal.getsignal(signal.SIGINT)}

    def catch_requeue(self) -> None:
        """Install the handler for SLURM's requeue signal, unless the script has installed one of its own."""
        if self._requeue_signal is not None and signal.getsignal(self._requeue_signal) in (None, signal.SIG_DFL):
            self._install(self._requeue_signal, self._on_requeue)

    def catch_sigterm(self) -> None:
        """Install the handler for SIGTERM, which calls the script's own too."""
        if self._requeue_signal != signal.SIGTERM or signal.SIGTERM not in self._previous:
            self._install(signal.SIGTERM, self._on_sigterm)

    def restore(self) -> None:
        if _is_main_thread():
            for number, handler in self._previous.items():
                if handler is not None:
                    signal.signal(number, handler)

    def _install(self, number: int, handler: Callable[[int, FrameType | None], None]) -> None:
        if _is_main_thread():
            self._previous.setdefault(number, signal.getsignal(number))
            signal.signal(number, handler)

    def _on_requeue(self, number: int, frame: FrameType | None) -> None:
        self.got_requeue = True

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self.got_sigterm = True
        # Schedulers signal the loader's workers too, and torch would raise in mid-step as soon as one has died.
        self._install(signal.SIGCHLD, lambda *_: None)
        if callable(theirs := self._previous[number]):
            theirs(number, frame)
        if not self._defers_sigterm:
            raise self.stop


@contextmanager
def sparing_workers(number: int | None) -> Iterator[None]:
    """A context in which new loader workers start with this signal blocked, so that SLURM's requeue spares them.

    SLURM signals all of a job's processes. A spawned worker inherits no handler, but it does inherit the mask.
    """
    start = BaseProcess.start

    def start_blocked(process: BaseProcess) -> None:
        assert number is not None
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {number})
        try:
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    # A loader ends its workers with SIGTERM.
    with nullcontext() if number in (None, signal.SIGTERM) else replaced(BaseProcess, "start", start_blocked):
        yield


@contextmanager
def watching_interrupts(wake: Callable[[], None]) -> Iterator[None]:
    """A context in which a thread calls `wake` if Ctrl-C goes unhandled for a second.

    Python cannot raise `KeyboardInterrupt` while the rank is blocked in a collective, so `wake` must end that wait.
    """
    if not _is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    ended = threading.Event()

    def watch() -> None:
        with reader:
            while numbers := reader.recv(64):
                is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
                if signal.SIGINT in numbers and is_default and not ended.wait(INTERRUPT_SECONDS):
                    wake()

    previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    if previous != -1:  # an event loop relies on it
        signal.set_wakeup_fd(previous)
    watcher = threading.Thread(target=watch, name="lightning_pipe_interrupts", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        ended.set()
        with writer:
            writer.shutdown(socket.SHUT_WR)  # closing is not enough while forked workers have a copy
        watcher.join(INTERRUPT_SECONDS)
