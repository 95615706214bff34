"""Iterators that outlast a step, such as a second loader's. Only the step's one real run may use up their items."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_pipe.compat import internals
from lightning_pipe.replay.randomness import derive_seed, private_generators, seed_all
from lightning_pipe.rows.reach import Spot, item_at
from lightning_pipe.tree import Arguments, replace_tensors
from lightning_pipe.weights.building.record import checksum

DRAWS = "the step takes an item from an iterator that outlasts it"


class Tap:
    """Stands in the place of an iterator. It stays there while it has items that were only looked at."""

    def __init__(self, source: Iterator[Any], key: Any) -> None:
        self._source, self._key, self._ahead = source, repr(key), deque[Any]()
        self._draw: Callable[[Tap], Any] = _take

    def __iter__(self) -> "Tap":
        return self

    def __next__(self) -> Any:
        return self._draw(self)

    def readline(self, *size: int) -> Any:
        return self._source.readline(*size) if size else next(self, self._source.read(0))  # type: ignore[attr-defined]

    def __bool__(self) -> bool:
        return bool(self._source)

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source"), name)


def _take(tap: Tap) -> Any:
    return tap._ahead.popleft() if tap._ahead else next(tap._source)


@contextmanager
def _tapped(spots: Iterable[Spot], draw: Callable[[Tap], Any]) -> Iterator[None]:
    taps: dict[int, Tap] = {}
    placed = []
    for container, key in spots:
        if isinstance(found := item_at(container, key), Iterator):
            tap = container[key] = taps.setdefault(id(found), found if isinstance(found, Tap) else Tap(found, key))
            placed.append((container, key, tap))
    outer = [(tap, tap._draw) for tap in taps.values()]
    for tap in taps.values():
        tap._draw = draw
    try:
        yield
    finally:
        for tap, earlier in outer:
            tap._draw = earlier
        for container, key, tap in placed:
            if not tap._ahead and tap._draw is _take and item_at(container, key) is tap:
                container[key] = tap._source


@contextmanager
def _unseen(seed: int, device: torch.device) -> Iterator[None]:
    """An iterator's own work is no part of the step, and its random draws must be the same on every rank."""
    with internals.without_modes(), private_generators(device):
        seed_all(seed, device)
        yield


@contextmanager
def peeking(spots: Iterable[Spot], run: Callable[[], int], seed: int, device: torch.device) -> Iterator[None]:
    """Each run sees copies of the items that come next."""
    seen: dict[tuple[int, int], int] = {}

    def draw(tap: Tap) -> Any:
        key = run(), id(tap)
        position = seen[key] = seen.get(key, -1) + 1
        with _unseen(derive_seed(seed, tap._key, position), device):
            if position == len(tap._ahead):
                tap._ahead.append(next(tap._source))
            return replace_tensors(tap._ahead[position], torch.clone)

    with _tapped(spots, draw):
        yield


@contextmanager
def announcing(spots: Iterable[Spot], before: Callable[[], None]) -> Iterator[None]:
    """`before` may raise, and then nothing is taken."""

    def draw(tap: Tap) -> Any:
        before()
        return _take(tap)

    with _tapped(spots, draw):
        yield


@contextmanager
def noting(
    spots: Iterable[Spot], is_everywhere: Callable[[], bool], seed: int, device: torch.device
) -> Iterator[set[tuple[str, int, int]]]:
    """For each item that code outside units takes, gives its iterator's key, its position and a digest."""
    digests: set[tuple[str, int, int]] = set()
    taken: Counter[str] = Counter()

    def draw(tap: Tap) -> Any:
        if not is_everywhere():
            return _take(tap)
        taken[tap._key] += 1
        with _unseen(derive_seed(seed, tap._key, taken[tap._key]), device):
            parts = Arguments((item := _take(tap),), {})
            digests.add((tap._key, taken[tap._key], derive_seed(parts.plain, *map(checksum, parts.tensors))))
            return item

    with _tapped(spots, draw):
        yield digests
