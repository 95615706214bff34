"""Before each write, the ranks of a pipeline find out whether all of them are about to make it.

If so, none can still want the old value, and each changes what it holds. If not, they are *apart* until the hook ends:
each sees the model as it was when they parted, with its own writes. The first rank's service keeps the minutes, so that
all get the same verdict however late they come.
"""

import threading
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from lightning_pipe.comm.service import PULSE, Service

PATIENCE_SECONDS = 10.0  # for a rank that neither comes nor can be shown to have gone on. Parting costs only memory.
_FIRST_LOOK_SECONDS = 0.003


class Arrival(NamedTuple):
    opening: int
    number: int
    rank: int
    ranks: Sequence[int]  # that must come. The first keeps the minutes.
    purpose: Hashable  # None: this rank has stopped waiting
    notes: Any
    seconds: float = _FIRST_LOOK_SECONDS


class Verdict(NamedTuple):
    notes: list[Any] | None  # None if the ranks are apart
    missing: Sequence[int] = ()  # there is no verdict yet


class Minutes:
    def __init__(self) -> None:
        self._meetings: dict[tuple[int, int], dict[int, Arrival]] = {}
        self._verdicts: dict[tuple[int, int], Verdict] = {}
        self._changed = threading.Condition()

    def attend(self, arrival: Arrival) -> Verdict:
        moment = arrival.opening, arrival.number
        with self._changed:
            if moment not in self._verdicts:
                present = self._meetings.setdefault(moment, {})
                present[arrival.rank] = arrival
                if arrival.purpose is None or any(each.purpose != arrival.purpose for each in present.values()):
                    self._decide(moment, Verdict(None))
                elif len(present) == len(arrival.ranks):
                    self._decide(moment, Verdict([present[rank].notes for rank in arrival.ranks]))
                elif not self._changed.wait_for(lambda: moment in self._verdicts, arrival.seconds):
                    return Verdict(None, [rank for rank in arrival.ranks if rank not in present])
            return self._verdicts[moment]

    def _decide(self, moment: tuple[int, int], verdict: Verdict) -> None:
        del self._meetings[moment]
        # A rank may not have fetched the last verdict yet, if this one is to part.
        self._verdicts = dict([*self._verdicts.items()][-1:]) | {moment: verdict}
        self._changed.notify_all()


def meet(service: Service, arrival: Arrival) -> list[Any] | None:
    """The notes of all ranks, or None if they are apart."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (verdict := service.ask(arrival.ranks[0], arrival)).missing:
        if time.monotonic() > deadline or any(map(service.has_gone_on, verdict.missing)):
            arrival = arrival._replace(purpose=None)
        arrival = arrival._replace(seconds=min(2 * arrival.seconds, PULSE))
    return verdict.notes
