"""Prefetching for hooks that read a number of every weight at every step: from the second, one RPC asks for all."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

_MOST_SERIES = 16


class ReadAhead:
    """A prefetcher for RPC reads: when a known first request recurs, it asks for all that followed it last time.

    Within one `moment`, a request has only one answer, so it may be asked early. `ask_all` asks one rank.
    """

    def __init__(self, ask_all: Callable[[int, list[Any]], list[Any]]) -> None:
        self._ask_all = ask_all
        self._series: dict[Hashable, dict[Hashable, tuple[int, Any]]] = {}  # by the key of the first request
        self._moment: Hashable = None
        self._current: dict[Hashable, tuple[int, Any]] = {}
        self._answers: dict[Hashable, Any] = {}

    def answer(self, moment: Hashable, key: Hashable) -> Any:
        """The prefetched reply to this request, or None."""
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
        """Remember a request whose reply is small, to prefetch it next time."""
        self._current[key] = rank, request
