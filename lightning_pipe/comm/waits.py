"""Deadlock detection: proves that ranks wait for each other for ever, and says where each one is.

Each rank counts the messages that it has sent and read, and the collectives that it has begun. A blocking call waits
for one of a peer's counters to reach some number. A rank that has waited for long reports that and its own counters to
rank 0, which looks for a cycle: ranks that each need more than the next had done when that began to wait. No clock
takes part in the proof, so neither a slow rank nor an old report can cause a false alarm.
"""

import json
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from threading import get_ident
from typing import Any, NamedTuple, TypeVar

from lightning_pipe.comm.secret import SignedStore
from lightning_pipe.compat.python import current_frames

REPORT_SECONDS = 2.0  # a shorter wait is never reported
STRAGGLER_SECONDS = 3.0  # once a deadlock is proven, for the other ranks to report too
_MOST_LOCATIONS = 8
_LOG = "waits"
_DEAD_END = "dead end"
_LIBRARIES = {
    "lightning_pipe", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "torch",
    "torchmetrics", *sys.stdlib_module_names,
}  # fmt: skip

T = TypeVar("T")
# The count, the number that it must reach, what is awaited (or a function and its argument), from whom, and the thread.
Wait = tuple[str, int, Any, Sequence[int], int]


def name_ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


class WaitReport(NamedTuple):
    """What a rank that has waited for long tells rank 0: where it is, what it waits for, and its message counts."""

    rank: int
    counter: str
    number: int
    counts: dict[str, int]
    location: str
    what: str
    peers: str


class Waits:
    """One rank's state for deadlock detection: its counters of messages and collectives, and what it now waits for.

    No other thread may advance a counter while the rank waits, unless the rank waits for that thread.
    """

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.counts: dict[str, int] = {f"{_DEAD_END} {rank}": 0}
        self.current: Wait | None = None
        self.moment: Callable[[], str] | None = None  # how far the program has come, such as its epoch and batch
        self._seen: Wait | None = None
        self._since, self._is_reported = 0.0, False

    def declare(self, count: str) -> str:
        """Register a counter of messages or collectives. Deadlock detection sees waits only on registered counters."""
        self.counts.setdefault(count, 0)
        return count

    def during(self, call: Callable[[], T], count: str, number: int, what: Any, peers: Sequence[int]) -> T:
        """Run the blocking `call`, and meanwhile record what it waits for, so that deadlocks can be detected.

        It waits until the counter of messages or collectives named `count` reaches `number` on the ranks `peers`.
        `what` is text for the error, such as "a barrier with", or a (function, argument) pair that makes it.
        """
        self.current = count, number, what, peers, get_ident()
        try:
            return call()
        finally:
            self.current = None

    def dead_end(self, call: Callable[[], object], what: str) -> None:
        """Block in `call`, and report to the deadlock detector that this rank can never go on, because of `what`."""
        self.during(call, f"{_DEAD_END} {self.rank}", 1, what, ())

    def report(self, store: SignedStore) -> None:
        """If this rank's current wait has lasted two seconds, report it, once, to the deadlock detector on rank 0.

        A background thread calls this regularly. `store` is torch's key-value store, which carries the report.
        """
        wait, now = self.current, time.monotonic()
        if wait is not self._seen:
            self._seen, self._since, self._is_reported = wait, now, False
        if wait is None or self._is_reported:
            return
        count, number, what, peers, thread = wait
        if now - self._since >= REPORT_SECONDS or count.startswith(_DEAD_END):
            self._is_reported = True
            location = user_code(thread) + (f", {moment()}" if (moment := self.moment) else "")
            what = what if isinstance(what, str) else what[0](what[1])
            report = WaitReport(self.rank, count, number, dict(self.counts), location, what, name_ranks(peers))
            if self.current is wait:
                store.set(f"{_LOG}/{store.add(_LOG, 1)}", json.dumps(report).encode())


class LaneCounter:
    """Counts the messages sent to and read from one peer, for deadlock detection.

    `peer` is a global rank. Both ends must give the connection the same `name`.
    """

    def __init__(self, waits: Waits, name: str, peer: int) -> None:
        out, back = f"{name} {waits.rank}>{peer}", f"{name} {peer}>{waits.rank}"
        self._sent, self._read = waits.declare(out), waits.declare(f"{back} read")
        self._peer_sent, self._peer_read = back, f"{out} read"
        self._waits, self._counts, self._peer = waits, waits.counts, (peer,)

    def count_send(self) -> None:
        """Count a message before it is sent, so that deadlock detection never takes it for a missing one."""
        self._counts[self._sent] += 1

    def read(self, receive: Callable[[], T], what: Any) -> T:
        self._counts[self._read] += 1
        return self._waits.during(receive, self._peer_sent, self._counts[self._read], what, self._peer)

    def flush(self, finish_sends: Callable[[], object], what: Any) -> None:
        self._waits.during(finish_sends, self._peer_read, self._counts[self._sent], what, self._peer)


def user_code(thread: int | None = None) -> str:
    if (innermost := current_frames().get(thread or get_ident())) is not None:
        for frame, line in traceback.walk_stack(innermost):
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
                return f"in {frame.f_code.co_name} ({frame.f_code.co_filename}:{line})"
    return "outside the program's own code"


class Deadlocks:
    """The deadlock detector on rank 0, which reads the reports of ranks that have waited long and looks for a cycle."""

    def __init__(self, size: int) -> None:
        self._size, self._read = size, 0
        self._reports: dict[int, WaitReport] = {}
        self._stuck: list[int] = []
        self._deadline = float("inf")

    def verdict(self, store: SignedStore) -> str | None:
        before = self._read
        while (found := store.get(key := f"{_LOG}/{self._read + 1}")) is not None:
            report = WaitReport(*json.loads(found))
            store.delete(key)
            self._reports[report.rank], self._read = report, self._read + 1
        if self._read > before:
            self._stuck = stuck_ranks(self._reports)
        if not self._stuck:
            return None
        self._deadline = min(self._deadline, time.monotonic() + STRAGGLER_SECONDS)
        if len(self._stuck) < self._size and time.monotonic() < self._deadline:
            return None
        others = sorted(set(range(self._size)).difference(self._stuck))
        return _explain([self._reports[rank] for rank in self._stuck], others)


def stuck_ranks(reports: Mapping[int, WaitReport]) -> list[int]:
    """The deadlocked ranks: those that wait for each other in a cycle, and those that wait for them."""
    numbers, awaits = defaultdict(set), TopologicalSorter[Any]()
    for rank, report in reports.items():
        numbers[report.counter].add(report.number)
        awaits.add(rank, (report.counter, report.number))
    for rank, report in reports.items():
        for count, reached in report.counts.items():
            for number in numbers.get(count, ()):
                if reached < number:
                    awaits.add((count, number), rank)
    try:
        awaits.prepare()
    except CycleError:  # the sorter still hands out all that does not depend on a cycle
        free: set[Any] = set()
        while ready := awaits.get_ready():
            free.update(ready)
            awaits.done(*ready)
        return sorted(reports.keys() - free)
    return []


def _explain(reports: Sequence[WaitReport], others: Sequence[int]) -> str:
    locations: dict[tuple[str, str], list[WaitReport]] = defaultdict(list)
    for report in reports:
        locations[report.location, report.what].append(report)
    lines = []
    for first, *alike in sorted(locations.values(), key=len)[:_MOST_LOCATIONS]:  # the odd ones out come first
        state = first.what if first.counter.startswith(_DEAD_END) else f"waits for {first.what} {first.peers}"
        rest = f" It is much the same on {name_ranks([each.rank for each in alike])}." if alike else ""
        lines.append(f"  Rank {first.rank} is {first.location}, and {state}.{rest}")
    if others:
        lines.append(f"  On {name_ranks(others)}, work goes on, or a wait that is not the strategy's.")
    return "\n".join([
        "The ranks have gone different ways, and would wait for each other for ever.",
        *lines,
        "All ranks must make the same collective calls, and leave each loop together. Look for a hook or a branch that "
        "depends on the rank, such as `save_checkpoint` under `if trainer.is_global_zero`.",
    ])  # fmt: skip
