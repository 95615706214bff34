"""Turns one rank's failure into a prompt error, with the same cause, on every rank.

The first rank to fail writes its reason to torch's key-value store and closes its connections, which wakes most peers.
For the rest, such as those that wait in NCCL, each rank has a monitor thread that polls for a reason and then closes
its own. That thread also reports long waits to the deadlock detector in `waits`.
"""

import atexit
import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_pipe.comm.device_watch import DeviceWatch
from lightning_pipe.comm.links import linked_peers
from lightning_pipe.comm.secret import Secret, SignedStore
from lightning_pipe.comm.waits import Deadlocks, Waits, name_ranks
from lightning_pipe.errors import PipeError

POLL_SECONDS = 0.2
GRACE_SECONDS = 0.5  # a rank whose wait times out loses its connections before it can say why
PATIENCE_SECONDS = 2.0  # for the store, and for peers to read it
_EXIT_SECONDS = 20.0  # for the store's last answer to a rank that has finished
ROLL_CALL_SECONDS = 1.5  # after a timeout, for the ranks that were waiting too to wake and say so
VERDICT_SECONDS = 6.0  # for rank 0 to learn where the others are, once one has met the wrong collective
UNUSED_TAG = 0
_REASON, _READERS = "reason", "readers"
_WAITING, _VERDICT = "waiting", "verdict"
_STALL_ADVICE = "Look for a stall, or raise `timeout` if the work does take that long."
_DEVICE = "a transfer or collective on its device"
_TIMED_OUT = re.compile("timed out|timeout caused", re.IGNORECASE)
_RANK_LOST = "The job stopped because"
_STORE_LOST = "The job's store stopped answering, so its host (usually rank 0) has exited."


class PeerFailure(PipeError):
    """This rank stopped because another one failed. The message carries that rank's reason."""


class Disconnected(RuntimeError):
    """The peer's end of a connection has closed."""


def _post_unanswered(group: Any, peer: int) -> Any:
    """Post a receive that no send will match, to test or break a connection. Raises if that is closed already."""
    return group.recv([torch.empty(1, device="cpu")], peer, UNUSED_TAG)


def open_connections(group: Any) -> None:
    """Connect a lazily connecting gloo group to its peers now, since doing so at first use would block on the peer."""
    for peer in linked_peers(group.rank(), group.size()):
        sent = group.send([torch.zeros(1, device="cpu")], peer, UNUSED_TAG)
        group.recv([torch.empty(1, device="cpu")], peer, UNUSED_TAG).wait()
        sent.wait()


def sever(group: Any) -> None:
    """Close a gloo group's sockets, to wake the ranks that wait on them.

    It lets a receive time out, which closes them, while gloo's `abort` and `shutdown` do not.
    """
    for peer in linked_peers(group.rank(), group.size()):
        with contextlib.suppress(RuntimeError):
            _post_unanswered(group, peer).wait(timedelta(milliseconds=1))


def _run_bounded(tasks: Sequence[Callable[[], object]], seconds: float) -> None:
    """Run each task in a thread, and wait at most `seconds` for them all. A task's `RuntimeError` is ignored."""

    def attempt(task: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):
            task()

    threads = [threading.Thread(target=attempt, args=(task,), daemon=True) for task in tasks]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


class Faults:
    """One rank's failure handling: when any rank fails, it records why and closes this rank's process groups."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.timeout = timeout
        self.reason: str | None = None
        self.closed = False
        self.waits = Waits(rank)
        self.secret = Secret()
        self.store = SignedStore(store, self.secret)
        self._rank, self._size = rank, size
        self._store_lost = False
        self._device: DeviceWatch | None = None
        self._gloo: list[tuple[Any, Sequence[int]]] = []
        self._others: list[Any] = []
        self._severers: list[Callable[[], None]] = []
        self._registered: list[dist.ProcessGroup] = []
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._monitor = threading.Thread(target=self._watch, name="lightning_pipe_faults", daemon=True)
        if size > 1:
            self._monitor.start()
            atexit.register(self._before_exit)

    def adopt(self, group: Any, ranks: Sequence[int], backend: str) -> None:
        if isinstance(group, dist.ProcessGroup):
            self._registered.append(group)
        if backend == "gloo":
            self._gloo.append((group, ranks))
        else:
            self._others.append(group)

    def adopt_connection(self, sever: Callable[[], None]) -> None:
        with self._lock:
            self._severers.append(sever)
        if self.closed:
            sever()

    @property
    def has_lost_rank(self) -> bool:
        return self.reason is not None and (self.reason.startswith(_RANK_LOST) or _STORE_LOST in self.reason)

    def watch_device(self, finish_queued_work: Callable[[], None]) -> None:
        self._device = DeviceWatch(self.waits, self.timeout, finish_queued_work, self._closed_peers)

    def before_use(self) -> None:
        """A callback that runs before any communication, and by default does nothing.

        While accumulated batches wait to run as one schedule, it is replaced by a function that runs them first.
        """

    def check(self) -> None:
        """Raise if the process groups have been closed, as after a failure on any rank. Call it before their use."""
        self.before_use()
        if self.closed:
            self.close()
            if self.reason is None:
                raise PipeError("This topology has been closed. Build a new one.")
            self._name_stalled(was_waiting=False)
            raise PeerFailure(self.reason)

    def abort(self, reason: str) -> None:
        if not self.closed:
            self._publish(f"Rank {self._rank} stopped the job: {reason}")
        self.close()

    def dead_end(self, what: str) -> PipeError:
        """Abort the job because this rank cannot go on, as when it meets a peer in a different collective.

        `what` says why, in words that follow "Rank 3". Returns the error to raise, after giving the deadlock detector a
        few seconds to say where each rank is.
        """
        self.waits.dead_end(lambda: _poll(lambda: self.closed, VERDICT_SECONDS if self._size > 1 else 0), what)
        self._publish(f"Rank {self._rank} {what}. All ranks must make the same collective calls.")
        self.close()
        return PipeError(self.reason)

    def failure(self, error: Exception, what: str, peers: Sequence[int]) -> PipeError:
        """Abort the job after a communication error, and return an exception that names the cause and the peers.

        `what` describes the failed operation, such as "a barrier with", and `peers` are the global ranks it involved.
        """
        with self._lock:  # the monitor may be half-way through breaking the connections
            already_closed, gone = self.closed, self._closed_peers()
        if already_closed:
            self._name_stalled(was_waiting=True)
            self.check()
        what = f"{what} {name_ranks(peers)}"
        if isinstance(error, RuntimeError) and _TIMED_OUT.search(str(error)):
            self._publish(text := self._timed_out(what))
            self._break()
            stalled = self._name_stalled(was_waiting=True)
            self.close()
            return PipeError(text + stalled)
        if isinstance(error, Disconnected):  # gloo's thread may not have noticed yet
            gone = gone or list(peers)
        if gone:
            self._await_reason()
            self._publish(self._vanished(gone, what))
            self._break()
            self._name_stalled(was_waiting=True)
            self.close()
            return PeerFailure(self.reason)
        text = f"Rank {self._rank} failed in {what}: {type(error).__name__}: {error}"
        self._publish(text)
        self.close()
        return PipeError(text)

    def look_for_lost_ranks(self, what: str) -> None:
        """Abort the job if a peer's process has died, which a wait outside any process group would not notice.

        `what` describes that wait, for the error message.
        """
        with self._lock:
            gone = self._closed_peers()
        if gone:
            with contextlib.suppress(PipeError):
                self.failure(Disconnected(), what, gone)

    def _timed_out(self, what: str) -> str:
        return f"Rank {self._rank} waited {self.timeout.total_seconds():g} s for {what}. {_STALL_ADVICE}"

    def _vanished(self, gone: Sequence[int], what: str) -> str:
        return (
            f"{_RANK_LOST} {name_ranks(gone)} vanished (killed, crashed or exited) while rank {self._rank} "
            f"waited for {what}. Look for the cause in the log there."
        )

    def close(self) -> None:
        self._stop_watching()
        self._break()
        if self._registered and self.reason is not None and self._rank == 0 and self._size > 1:
            self._use_store(self._await_readers)
        while self._registered:
            # Gone with the default group, aborted, or taken by another thread that closes too.
            with contextlib.suppress(ValueError, RuntimeError, IndexError):
                dist.destroy_process_group(self._registered.pop())

    def _break(self) -> None:
        with self._lock:
            self.closed = True
            gloo, others, self._gloo, self._others = self._gloo, self._others, [], []
            for group, _ in gloo:
                sever(group)
            while self._severers:
                self._severers.pop()()
            if self.reason is not None:  # together, because one communicator's abort can wait for another's kernels
                _run_bounded([group.abort for group in others], PATIENCE_SECONDS)

    def _closed_peers(self) -> list[int]:
        closed = set()
        for group, ranks in self._gloo:
            for peer in linked_peers(group.rank(), len(ranks)):
                try:
                    _post_unanswered(group, peer)
                except RuntimeError:
                    closed.add(ranks[peer])
        return sorted(closed)

    def _name_stalled(self, *, was_waiting: bool) -> str:
        """After a timeout, add to the error message which ranks caused it by stalling, and return the added text.

        Each rank that `was_waiting` for another says so in torch's key-value store. The silent ones have stalled.
        """
        if (reason := self.reason) is None or not reason.endswith(_STALL_ADVICE) or self._size == 1:
            return ""
        found: list[bytes] = []
        self._use_store(lambda: found.append(self._call_roll(was_waiting)), ROLL_CALL_SECONDS + PATIENCE_SECONDS)
        verdict = f" {found[0].decode()}" if found and found[0] else ""
        if verdict:  # the monitor may be here too
            self.reason = reason + verdict
        return verdict

    def _call_roll(self, was_waiting: bool) -> bytes:
        store, keys = self.store, [f"{_WAITING}/{rank}" for rank in range(self._size)]
        if not was_waiting:
            return store.get(_VERDICT) or b""
        store.set(keys[self._rank], b"1")
        _poll(lambda: bool(store.get(_VERDICT)) or store.has_keys(keys), ROLL_CALL_SECONDS, self._size / 1000)
        if settled := store.get(_VERDICT):
            return settled
        absent = [rank for rank, key in enumerate(keys) if not store.has_keys([key])]
        verdict = "All ranks were waiting for each other: they must make the same collective calls."
        if absent:
            verdict = f"The stall is on {name_ranks(absent)}, which waited for no other rank."
        return store.setdefault(_VERDICT, verdict.encode())

    def _publish(self, text: str) -> None:
        """Offer `text` to all ranks as the reason why the job stops. The first offer becomes everyone's `reason`."""
        if self.reason is None and self._size > 1:
            data = text.encode(errors="backslashreplace")
            self._use_store(lambda: self._accept(self.store.setdefault(_REASON, data)))
        if self.reason is None:
            self.reason = f"{text} {_STORE_LOST}" if self._store_lost else text

    def _accept(self, published: bytes) -> None:
        self.reason = published.decode()
        self.store.set(f"{_READERS}/{self._rank}", b"1")

    def _read_reason(self) -> bool:
        if self.reason is None and (published := self.store.get(_REASON)) is not None:
            self._accept(published)
        return self.reason is not None

    def _await_reason(self) -> None:
        self._use_store(lambda: _poll(self._read_reason, GRACE_SECONDS))

    def _await_readers(self) -> None:
        """Wait until the others have read why the job aborted, since the key-value store may end with this process."""
        keys = [f"{_READERS}/{rank}" for rank in range(1, self._size)]
        _poll(lambda: self.store.has_keys(keys), PATIENCE_SECONDS * 0.75)

    def _use_store(self, task: Callable[[], object], seconds: float = PATIENCE_SECONDS) -> None:
        """Run a task that uses torch's key-value store, with a time limit, since its server may be dead or frozen."""
        if not self._store_lost:
            results: list[object] = []
            _run_bounded([lambda: results.append(task())], seconds)
            self._store_lost = not results

    def _watch(self) -> None:
        interval = max(POLL_SECONDS, self._size / 2000)  # bounds the load on the store
        deadlocks = Deadlocks(self._size) if self._rank == 0 else None
        try:
            while not self._read_reason():
                if self.secret.key:  # a report that rank 0 could not verify would hold up all later ones
                    self.waits.report(self.store)
                if deadlocks is not None and (verdict := deadlocks.verdict(self.store)):
                    self._publish(verdict)
                elif (device := self._device) is not None and device.gives_up():
                    self._publish(self._vanished(device.gone, _DEVICE) if device.gone else self._timed_out(_DEVICE))
                elif self._stopped.wait(interval):
                    return
        except RuntimeError:
            self._store_lost = True
            if self._stopped.wait(PATIENCE_SECONDS):  # at a job's normal end, the host may simply be first to leave
                return
            self.reason = self.reason or _STORE_LOST
        if self._device is not None and self._device.is_waiting:
            self._name_stalled(was_waiting=True)
            logging.getLogger(__name__).error(self.reason)  # the thread that would raise it may never wake
        self._break()

    def _stop_watching(self) -> None:
        self._stopped.set()
        if self._monitor.is_alive():
            self._monitor.join(GRACE_SECONDS)
        if not self._monitor.is_alive():
            atexit.unregister(self._before_exit)

    def _before_exit(self) -> None:
        """Stop the thread that watches for failures, at exit: one still inside torch at shutdown aborts the process."""
        self._stopped.set()
        self._monitor.join(GRACE_SECONDS if self.reason is not None else _EXIT_SECONDS)


def _poll(condition: Callable[[], bool], seconds: float, interval: float = 0) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(max(interval, 0.01))
