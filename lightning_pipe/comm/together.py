"""Failing together: an error on one rank becomes the same error on all, and leaves their groups usable."""

import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from lightning_pipe.compat.python import add_note
from lightning_pipe.errors import PipeError, portable_error

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    """A pickled exception with its rank and traceback, sent in place of a result so that other ranks raise it too."""

    rank: int  # in the world
    pickled: bytes
    trace: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        trace = "" if isinstance(error, PipeError) else "".join(traceback.format_exception(error))
        return cls(dist.get_rank() if dist.is_initialized() else 0, pickle.dumps(portable_error(error)), trace)

    def exception(self) -> Exception:
        error: Exception = pickle.loads(self.pickled)
        if self.trace:
            add_note(error, f"It was raised on rank {self.rank}:\n{self.trace}")
        return error


def together(action: Callable[[], Any], exchange: Callable[[Any], Any]) -> Any:
    """Run `action` on this rank, so that if it raises on any rank, all ranks raise. Returns what `exchange` returns.

    `exchange` is a collective that takes this rank's result or `Failure`, and must give all ranks any rank's `Failure`.
    """
    try:
        outcome = action()
    except Exception as error:
        found = exchange(Failure.of(error))
        if isinstance(error, PipeError) and str(shared := found.exception()) != str(error):
            raise shared from error
        raise
    if isinstance(found := exchange(outcome), Failure):
        raise found.exception()
    return found


class Ranks(Protocol):
    """The interface that `judge_together` needs of a group of ranks: a gather and a broadcast of objects."""

    rank: int

    def gather_object(self, obj: Any, *, what: str) -> list[Any] | None: ...
    def broadcast_object(self, obj: Any, *, what: str) -> Any: ...


def judge_together(ranks: Ranks, action: Callable[[], Any], judge: Callable[[list[Any]], T], *, what: str) -> T:
    """Run `action` on every rank, and return on all of them what `judge`, on rank 0, makes of the list of results.

    If either function raises on any rank, all ranks raise the first error.
    """

    def exchange(outcome: Any) -> Any:
        outcomes = ranks.gather_object(outcome, what=what)
        return ranks.broadcast_object(None if outcomes is None else _judged(outcomes, judge), what=what)

    return together(action, exchange)


def _judged(outcomes: list[Any], judge: Callable[[list[Any]], T]) -> T | Failure:
    """The first failure among the ranks' results, or else the return value of `judge` for them all."""
    failures = [each for each in outcomes if isinstance(each, Failure)]
    if not failures:
        try:
            return judge(outcomes)
        except Exception as error:
            return Failure.of(error)
    first = failures[0]
    if first.trace or len(failures) == len(outcomes):
        return first
    own = first.exception()
    return Failure(first.rank, pickle.dumps(type(own)(f"On rank {first.rank}: {own}")), "")
