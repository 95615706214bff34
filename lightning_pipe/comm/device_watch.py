"""Detects a GPU that is stuck in an NCCL operation because another rank never joins it.

An NCCL call returns at once, and the CPU blocks in some later sync, where the strategy's `timeout` does not apply.
NCCL's own watchdog would end the process without naming a rank.
"""

import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch

from lightning_pipe.comm.waits import Waits

SUSPICION_SECONDS = 5.0  # of silence before this rank looks for a dead peer, and then for its device to finish


def watchdog_timeout(timeout: timedelta) -> timedelta:
    """The timeout to give NCCL's watchdog: well over the user's `timeout`, so that our clearer error comes first."""
    return 2 * timeout + timedelta(minutes=1)


def finish_queued_work(device: torch.device) -> None:
    torch.cuda.set_device(device)
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))  # in a new thread, the default stream
    event.synchronize()


class DeviceWatch:
    """Detects a stuck GPU: once this rank has not communicated for long, a thread tests whether queued kernels end."""

    def __init__(
        self, waits: Waits, timeout: timedelta, finish: Callable[[], None], closed_peers: Callable[[], list[int]]
    ) -> None:
        self._waits, self._finish, self._closed_peers = waits, finish, closed_peers
        self._half = timeout.total_seconds() / 2
        self._progress = -1
        self._probe: threading.Thread | None = None
        self.gone: list[int] = []
        self._silent_since = self._probed_at = self._next_look = 0.0

    @property
    def is_waiting(self) -> bool:
        return self._probe is not None and self._probe.is_alive()

    def gives_up(self) -> bool:
        """Whether to end the job: the GPU has been stuck for the whole timeout, or for seconds after a peer died."""
        now, progress = time.monotonic(), sum(list(self._waits.counts.values()))
        if progress != self._progress or self._waits.current is not None:  # a wait of the host has its own timeout
            self._progress, self._probe, self.gone = progress, None, []
            self._silent_since = self._probed_at = now
            self._next_look = now + SUSPICION_SECONDS
            return False
        if self.is_waiting and now - self._probed_at >= (SUSPICION_SECONDS if self.gone else self._half):
            return True
        has_lost_peer = False
        if now >= self._next_look and not self.gone:
            self.gone, self._next_look = self._closed_peers(), 2 * now - self._silent_since
            has_lost_peer = bool(self.gone)
        if not self.is_waiting and (has_lost_peer or now - self._probed_at >= self._half):
            self._probe, self._probed_at = threading.Thread(target=self._finish, daemon=True), now
            self._probe.start()
        return False
