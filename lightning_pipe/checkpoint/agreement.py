"""Keeps the ranks together while they save or load a checkpoint: if one of them fails, all raise the same error."""

import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from lightning_pipe.comm.faults import Faults
from lightning_pipe.comm.secret import SignedStore
from lightning_pipe.comm.together import Ranks, judge_together
from lightning_pipe.errors import PipeError

T = TypeVar("T")
GRACE = 10.0  # once the job has failed, the seconds that a rank still waits for one that gives no sign of life


def agree(ranks: Ranks, what: str, action: Callable[[], T], conclude: Callable[[list[T]], Any] | None = None) -> Any:
    """Run `action` on every rank, and give all ranks what `conclude` makes of the results on rank 0.

    If any rank fails, all raise "Could not {what}" with the cause. Collective.
    """

    def attempt(call: Callable[..., Any], *args: Any) -> Any:
        try:
            return call(*args)
        except Exception as error:
            cause = str(error) if isinstance(error, PipeError) else f"{type(error).__name__}: {error}"
            raise PipeError(f"Could not {what}. {cause}") from error

    judge = partial(attempt, conclude or (lambda _: None))
    return judge_together(ranks, partial(attempt, action), judge, what=f"the attempt to {what}")


class StoreRanks:
    """Gather and broadcast for a save, through torch.distributed's key-value store instead of a process group.

    They therefore work from a background thread during training, and after the process groups have failed.
    """

    def __init__(self, store: SignedStore, rank: int, size: int, timeout: timedelta, job: Faults) -> None:
        self._store, self.rank, self._size = store, rank, size
        self._timeout, self._job = timeout.total_seconds(), job
        self._round = 0

    def gather_object(self, obj: Any, *, what: str) -> list[Any] | None:
        self._round += 1
        if self.rank:
            self._store.set(self._key(self.rank), pickle.dumps(obj))
            return None
        deadline = time.monotonic() + self._timeout
        try:
            values = [obj, *(self._receive(rank, deadline) for rank in range(1, self._size))]
        except PipeError as error:
            self._store.set(self._key(0), pickle.dumps([None, str(error)]))
            raise
        # All ranks have entered this round, so none still reads the answer to the one before.
        for key in (f"{self._round - 1}/0", *map(self._key, range(1, self._size))):
            self._store.delete(key)
        return values

    def broadcast_object(self, obj: Any, *, what: str) -> Any:
        """Send rank 0's object to all ranks through torch.distributed's key-value store. Collective.

        It must follow a `gather_object`, to which it is the reply. `what` is unused.
        """
        if self.rank == 0:
            self._store.set(self._key(0), pickle.dumps([obj, None]))
            return obj
        obj, failure = self._receive(0, time.monotonic() + self._timeout)
        if failure is not None:
            raise PipeError(failure)
        return obj

    def show_life(self) -> None:
        """Send a heartbeat through the key-value store, to show that this rank is still saving a checkpoint.

        Once the job has failed, the other ranks give up on a rank that has sent none for `GRACE` seconds.
        """
        with suppress(RuntimeError):
            self._store.add(f"life/{self.rank}", 1)

    def _key(self, rank: int) -> str:
        return f"{self._round}/{rank}"

    def _receive(self, rank: int, deadline: float) -> Any:
        pause, life, heard = 0.001, 0, time.monotonic()
        while (found := self._store.get(self._key(rank))) is None:
            before, life = life, self._store.add(f"life/{rank}", 0) if self._job.closed else 0
            if life != before or not self._job.closed:
                heard = time.monotonic()
            if self._job.has_lost_rank or time.monotonic() > min(deadline, heard + GRACE):
                raise PipeError(f"Rank {rank} did not do its part of the checkpoint in time.")
            time.sleep(pause)
            pause = min(2 * pause, max(0.05, self._size / 2000))  # bounds the load on the store
        return pickle.loads(found)
