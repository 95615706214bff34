"""Collectives for picklable objects. In a large group they travel along a tree, so no rank has many peers."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from lightning_pipe.comm import links
from lightning_pipe.comm.codec import decode, encode
from lightning_pipe.comm.faults import UNUSED_TAG, Faults
from lightning_pipe.comm.lane import AnyLane, Lane, PendingTransfer
from lightning_pipe.comm.local import LocalLane, connect_locally
from lightning_pipe.comm.together import judge_together
from lightning_pipe.comm.waits import LaneCounter
from lightning_pipe.errors import PipeConfigError

OBJECT_TAG = UNUSED_TAG + 1
T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


class ObjectGroup:
    """A group of ranks with collectives for picklable objects. `rank` and `src` count within the group.

    Each collective takes a label, `what`, such as "the batch's size". Errors quote it, and ranks that meet with
    different labels raise, since they are in different collectives.
    """

    def __init__(self, ranks: Sequence[int], rank: int, host: Any, device: torch.device, faults: Faults) -> None:
        self.ranks = tuple(ranks)  # in the world
        self.size = len(ranks)
        self.rank = rank
        self.host = host
        self._device, self._faults, self._waits = device, faults, faults.waits
        self._name = f"{hash(self.ranks):x}"
        self._is_small, self._node = links.is_small(self.size), links.tree_node(rank, self.size)
        self._linked = links.linked_peers(rank, self.size)
        self._counters = {peer: LaneCounter(self._waits, self._name, self.ranks[peer]) for peer in self._linked}
        self._lanes: dict[int, AnyLane] = {}
        if self._linked:
            self._lanes |= self.local_lanes(self._linked)

    def local_lanes(self, peers: Sequence[int]) -> dict[int, LocalLane]:
        """Open Unix socket connections to those of `peers` that are on this machine. They must all call it too."""

        def from_peers(own: Any) -> list[Any]:
            found = dict(zip(peers, self._exchange("new connections", own, peers, peers)))
            return [found.get(rank, ()) for rank in range(self.size)]

        lanes = connect_locally(self.rank, peers, from_peers, self._faults.timeout)
        for lane in lanes.values():
            self._faults.adopt_connection(lane.sever)
        return lanes

    def barrier(self, *, what: str = "a barrier") -> None:
        """Wait until every rank of the group has made this call. It does not wait for work queued on GPUs."""
        self.reduce_object(None, first_given, what=what)

    def broadcast_object(self, obj: Any, src: int = 0, *, what: str = "a broadcast") -> Any:
        self._check_source(src)
        if src:
            what = f"{what} from rank {self.ranks[src]}"
        if self._is_small:
            source, targets = (None, self._linked) if src == self.rank else (src, [])
        else:
            source = self._node.towards(src)
            targets = [peer for peer in self._node.neighbours if peer != source]
        if source is not None:
            [obj] = self._exchange(what, None, (), (source,))
        if targets or source is None:
            self._exchange(what, obj, targets, ())
        return obj

    def all_gather_object(self, obj: Any, *, what: str = "an all-gather") -> list[Any]:
        """Every rank's object, on every rank.

        The bytes grow with the square of the ranks, so prefer `reduce_object`.
        """
        if not self._is_small:
            return self.reduce_object([obj], operator.add, what=what)
        gathered = self._exchange(what, obj, self._linked, self._linked)
        gathered.insert(self.rank, obj)
        return gathered

    def gather_object(self, obj: Any, *, what: str) -> list[Any] | None:
        """Every rank's object on rank 0, and None on the others, which do not wait for it."""
        gathered = self._reduce_to_first([obj], operator.add, what)
        return None if self.rank else gathered

    def reduce_object(self, obj: T, combine: Callable[[T, T], T], *, what: str) -> T:
        """All ranks' objects combined in the order of the ranks, on every rank.

        `combine` must be associative, leave its arguments as they are, and not raise.
        """
        if self._is_small:  # one round instead of two
            return functools.reduce(combine, self.all_gather_object(obj, what=what))
        return self.broadcast_object(self._reduce_to_first(obj, combine, what), what=what)

    def tally(self, items: Iterable[K], *, what: str) -> dict[K, list[int]]:
        """Collective: each rank gives some `items`, and all get a dict from each item to the ranks that gave it.

        Those lists of ranks travel as ranges, to save bytes. `what` labels the collective in errors.
        """
        runs = self.reduce_object({item: [(self.rank, self.rank + 1)] for item in items}, _join_runs, what=what)
        return {item: [rank for run in found for rank in range(*run)] for item, found in runs.items()}

    def distinct(self, obj: T, *, what: str) -> list[T]:
        """Gather each rank's object on every rank, without duplicates, in the order of the ranks."""
        return self.reduce_object([obj], lambda one, other: one + [new for new in other if new not in one], what=what)

    together = judge_together

    def _reduce_to_first(self, obj: T, combine: Callable[[T, T], T], what: str) -> T:
        node = self._node
        obj = functools.reduce(combine, self._exchange(what, None, (), node.children), obj)
        if node.parent is not None:
            self._exchange(what, obj, (node.parent,), ())
        return obj

    def _check_source(self, src: int) -> None:
        if not 0 <= src < self.size:
            raise PipeConfigError(f"src={src} is not a rank of this group. It must be from 0 to {self.size - 1}.")

    def _exchange(self, what: str, obj: Any, targets: Sequence[int], sources: Sequence[int]) -> list[Any]:
        """Send `obj` to the ranks `targets`, and return a list with one object received from each of `sources`.

        `what` labels the collective. A message with another label aborts the job: its sender is in a different one.
        """
        self._faults.check()
        sends, received, awaited, waiting_for = [], [], targets, f"{what} with"
        try:
            if targets:
                buffer = encode((what, obj))
                for peer in targets:
                    awaited = (peer,)
                    self._counters[peer].count_send()
                    if works := self._lane(peer).send(buffer, buffer.capacity):
                        sends.append((peer, works))
            for peer in sources:
                awaited, lane = (peer,), self._lane(peer)
                theirs, value = decode(self._counters[peer].read(lane.receive, waiting_for), self._device)
                lane.listen()
                if theirs != what:
                    break
                received.append(value)
            else:
                for peer, works in sends:
                    awaited = (peer,)
                    self._counters[peer].flush(functools.partial(_finish, works), waiting_for)
                return received
        except Exception as error:
            raise self._faults.failure(error, waiting_for, [self.ranks[peer] for peer in awaited]) from error
        raise self._faults.dead_end(f"has come to {what}, where rank {self.ranks[peer]} came to {theirs}")

    def _lane(self, peer: int) -> AnyLane:
        if peer not in self._lanes:
            self._lanes[peer] = Lane(self.host, peer, OBJECT_TAG)
            self._lanes[peer].listen()
        return self._lanes[peer]


def _finish(works: Sequence[PendingTransfer]) -> None:
    for work in works:
        work.wait()


def first_given(one: T, other: T) -> T:
    """A combiner for `reduce_object` that keeps the first value that is not None."""
    return other if one is None else one


def first_by_key(one: dict[K, T], other: dict[K, T]) -> dict[K, T]:
    """A combiner for `reduce_object` that merges dicts, and keeps the first value of each key."""
    return one | {key: value for key, value in other.items() if key not in one}


def _join_runs(one: dict[K, list[tuple[int, int]]], other: dict[K, list[tuple[int, int]]]) -> dict[K, Any]:
    joined = dict(one)
    for item, later in other.items():
        earlier = joined.get(item, [])
        if earlier and earlier[-1][1] == later[0][0]:
            earlier, later = earlier[:-1], [(earlier[-1][0], later[0][1]), *later[1:]]
        joined[item] = earlier + later
    return joined
