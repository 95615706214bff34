"""Batches the reads of a hook that logs, say, each weight's norm: from its second call on, one RPC asks for all."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

_MOST_SERIES = 16


class ReadAhead:
    """Remembers the series of small RPC reads in a hook, and prefetches the whole series when its first read recurs.

    Prefetched replies hold for one `moment`, during which no weight changes. `ask_all` sends one rank a list of reads.
    """

    def __init__(self, ask_all: Callable[[int, list[Any]], list[Any]]) -> None:
        self._ask_all = ask_all
        self._series: dict[Hashable, dict[Hashable, tuple[int, Any]]] = {}  # by the key of the first request
        self._moment: Hashable = None
        self._current: dict[Hashable, tuple[int, Any]] = {}
        self._answers: dict[Hashable, Any] = {}

    def answer(self, moment: Hashable, key: Hashable) -> Any:
        """The prefetched reply to the read of another rank's weight that `key` names, or None.

        `moment` identifies a period in which no weight changes. The first read of a new period drops older replies, and
        prefetches the reads that followed the same `key` last time.
        """
        if moment != self._moment:
            self._moment, self._answers, self._current = moment, {}, {}
            by_rank: dict[int, dict[Hashable, Any]] = defaultdict(dict)
            for each, (rank, request) in self._series.pop(key, {}).items():
                by_rank[rank][each] = request
            self._series[key] = self._current
            if len(self._series) > _MOST_SERIES:
                del self._series[next(iter(self._series))]
            for rank, requests in by_rank.items():
                self._answers.update(zip(requests, self._ask_all(rank, list(requests.values()))))
        return self._answers.pop(key, None)

    def note(self, key: Hashable, rank: int, request: Any) -> None:
        """Remember a small read of a weight on `rank`, named `key`, to prefetch it when this series of reads recurs."""
        self._current[key] = rank, request
