"""The barrier before a hook's write to a weight, which also finds out whether all ranks are making that write.

If so, none can still read the old value, and the holders write. If not, as under `if is_global_zero`, the ranks have
*diverged*: until the hook ends each sees only its own further writes. The first rank decides, so that all agree.
"""

import threading
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from lightning_pipe.comm.rpc import POLL_SECONDS, Rpc

WAIT_SECONDS = 10.0  # for a rank that neither comes nor can be shown to have gone on. Diverging costs only memory.
_FIRST_POLL_SECONDS = 0.003


class Arrival(NamedTuple):
    """The RPC by which a rank tells the first rank which write to a weight its hook is about to make."""

    opening: int
    number: int
    rank: int
    ranks: Sequence[int]  # that must come. The first keeps the log.
    purpose: Hashable  # None: this rank has stopped waiting
    status: Any
    seconds: float = _FIRST_POLL_SECONDS


class Verdict(NamedTuple):
    """The first rank's reply to an `Arrival`: all ranks make this write, or not all do, or some have yet to arrive."""

    status: list[Any] | None  # None if the ranks have diverged
    missing: Sequence[int] = ()  # there is no verdict yet


class RendezvousLog:
    """Kept by the first rank: which ranks have arrived at each write to a weight, and whether all of them make it."""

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
    """Wait until all ranks arrive at the same write to a weight, and return the `status` report that each has sent.

    None if some rank makes another write, has gone on without it, or does not come in time.
    """
    deadline = time.monotonic() + WAIT_SECONDS
    while (verdict := rpc.call(arrival.ranks[0], arrival)).missing:
        if time.monotonic() > deadline or any(map(rpc.has_moved_on, verdict.missing)):
            arrival = arrival._replace(purpose=None)
        arrival = arrival._replace(seconds=min(2 * arrival.seconds, POLL_SECONDS))
    return verdict.status
