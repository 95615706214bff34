"""Lets the ranks succeed or fail together."""

import json
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from torch.distributed import Store

from lightning_pipe.errors import PipeError

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]  # every rank gives a value and gets those of all
GRACE = 10.0  # seconds that a rank still waits for the others once the job has failed


def agree(gather: Gather, what: str, action: Callable[[], T]) -> list[T]:
    """Run the action on each rank and return all results, or raise on every rank if it failed on any."""
    result, error, message = None, None, None
    try:
        result = action()
    except Exception as caught:
        error = caught
        message = str(caught) if isinstance(caught, PipeError) else f"{type(caught).__name__}: {caught}"
    outcomes = gather((result, message))
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            raise PipeError(f"Could not {what} (rank {rank}). {failure}") from error
    return [each for each, _ in outcomes]


class StoreGather:
    """Gathers JSON values through a key-value store, so it works beside training and after the groups have failed."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta, has_failed: Callable[[], bool]) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._timeout, self._has_failed = timeout.total_seconds(), has_failed
        self._round = 0

    def __call__(self, value: Any) -> list[Any]:
        self._round += 1
        self._store.set(f"{self._round}/{self._rank}", json.dumps(value))
        keys = [f"{self._round}/{rank}" for rank in range(self._size)]
        deadline, pause = time.monotonic() + self._timeout, 0.001
        # Waiting inside the store would hold its connection, which other threads share.
        while not self._store.check(keys):
            if self._has_failed():
                deadline = min(deadline, time.monotonic() + GRACE)
            if time.monotonic() > deadline:
                late = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
                raise PipeError(f"Rank(s) {late} did not do their part of the checkpoint in time, so it is not saved.")
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        values = [json.loads(each) for each in self._store.multi_get(keys)]
        # Every rank has entered this round, so none still reads the one before.
        self._store.delete_key(f"{self._round - 1}/{self._rank}")
        return values
