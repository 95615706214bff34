"""The rendezvous before each write to a weight, at which a pipeline's ranks learn whether all are about to make it.

If so, none can still want the old value, and each changes what it holds. If not, they have *diverged* until the hook
ends: each sees the model as it was then, with its own writes. The first rank logs the arrivals, so that all get the
same verdict however late they come.
"""

import threading
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from lightning_pipe.comm.rpc import POLL_SECONDS, Rpc

WAIT_SECONDS = 10.0  # for a rank that neither comes nor can be shown to have gone on. Diverging costs only memory.
_FIRST_POLL_SECONDS = 0.003


class Arrival(NamedTuple):
    """The RPC request by which a rank says that it has come to a write."""

    opening: int
    number: int
    rank: int
    ranks: Sequence[int]  # that must come. The first keeps the log.
    purpose: Hashable  # None: this rank has stopped waiting
    status: Any
    seconds: float = _FIRST_POLL_SECONDS


class Verdict(NamedTuple):
    """The reply to an `Arrival`: the status of all ranks, or that they have diverged, or who is still missing."""

    status: list[Any] | None  # None if the ranks have diverged
    missing: Sequence[int] = ()  # there is no verdict yet


class RendezvousLog:
    """The first rank's log of arrivals and verdicts."""

    def __init__(self) -> None:
        self._arrivals: dict[tuple[int, int], dict[int, Arrival]] = {}
        self._verdicts: dict[tuple[int, int], Verdict] = {}
        self._changed = threading.Condition()

    def arrive(self, arrival: Arrival) -> Verdict:
        moment = arrival.opening, arrival.number
        with self._changed:
            if moment not in self._verdicts:
                present = self._arrivals.setdefault(moment, {})
                present[arrival.rank] = arrival
                if arrival.purpose is None or any(each.purpose != arrival.purpose for each in present.values()):
                    self._decide(moment, Verdict(None))
                elif len(present) == len(arrival.ranks):
                    self._decide(moment, Verdict([present[rank].status for rank in arrival.ranks]))
                elif not self._changed.wait_for(lambda: moment in self._verdicts, arrival.seconds):
                    return Verdict(None, [rank for rank in arrival.ranks if rank not in present])
            return self._verdicts[moment]

    def _decide(self, moment: tuple[int, int], verdict: Verdict) -> None:
        del self._arrivals[moment]
        # A rank may not have fetched the last verdict yet, if this one is to diverge.
        self._verdicts = dict([*self._verdicts.items()][-1:]) | {moment: verdict}
        self._changed.notify_all()


def rendezvous(rpc: Rpc, arrival: Arrival) -> list[Any] | None:
    """Wait for the other ranks at a write. Returns the status of each, or None if they have diverged."""
    deadline = time.monotonic() + WAIT_SECONDS
    while (verdict := rpc.call(arrival.ranks[0], arrival)).missing:
        if time.monotonic() > deadline or any(map(rpc.has_moved_on, verdict.missing)):
            arrival = arrival._replace(purpose=None)
        arrival = arrival._replace(seconds=min(2 * arrival.seconds, POLL_SECONDS))
    return verdict.status
