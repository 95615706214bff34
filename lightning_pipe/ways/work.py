"""A function with the batch to run it on, and all that the function may touch besides."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from lightning_pipe.batch.microbatch import Microbatch
from lightning_pipe.engine.job import Job
from lightning_pipe.engine.recompute import Recomputations
from lightning_pipe.replay.intercept import Interceptor
from lightning_pipe.rows.doubt import Site, current_site, place_of
from lightning_pipe.rows.iterators import DRAWS, announcing
from lightning_pipe.rows.reach import Spot
from lightning_pipe.rows.replicas import Counts
from lightning_pipe.rows.witness import Outlet, Witness
from lightning_pipe.ways.screens import APPENDS, Withhold, withholding


@dataclass
class Surround:
    """What lies around a step."""

    outlets: Sequence[Outlet] = ()
    holders: Sequence[object] = ()  # of state, besides the module
    # Within it, whatever would be written to a logger goes by the given function first.
    screening: Callable[[Withhold], AbstractContextManager] = lambda _: nullcontext()
    iterators: Sequence[Spot] = ()
    writers: Sequence[Spot] = ()
    # Within it, a call of a library for its effect goes by the given function first.
    skipping: Callable[[Withhold], AbstractContextManager] = lambda _: nullcontext()
    skips_in_probe: bool = True  # until the probe has failed, perhaps for want of such a call
    may_halt_alone: bool = True  # tensor ranks may not, and only one of them may come to such a call
    is_lenient: bool = False  # the user has asked for microbatches, so each may have its effects


@dataclass
class Work:
    job: Job  # with no inputs yet
    batch: Any
    cut: Callable[[Any, int], list[Microbatch]]  # a batch into at most so many
    count: int
    seed: Callable[[int], int]  # of a microbatch
    surround: Surround = field(default_factory=Surround)
    site: Site | None = None  # of the function
    # For training: the gradient of the batch's loss by that of each microbatch.
    scales: Callable[[Sequence[Microbatch]], list[float | Tensor]] | None = None
    counts: Counts | None = None  # None if the scales are to be believed
    undo: Callable[[], object] | None = None  # takes back the gradients of this batch, if that is possible
    inputs: Sequence[Tensor] = ()  # those tensors of the batch that need their gradients
    # If the function must run exactly once: what the probe may run in its place, the best first.
    rehearsals: Sequence[Callable[[Any], Any]] = ()
    sees_one_model: bool = False  # between its calls of the model, as a hook does
    is_batch_read_later: bool = False  # so what the function does to it must show
    stands_alone: bool = False  # what is not linear in the rows is computed for each microbatch, as in training

    def microbatches(self, fewest_rows: int = 1) -> list[Microbatch]:
        found = self.cut(self.batch, self.count)
        if len(found) > 1 and min(each.rows for each in found) < fewest_rows:
            return self.cut(self.batch, max(sum(each.rows for each in found) // fewest_rows, 1))
        return found

    def uncut(self) -> list[Microbatch]:
        """For the batch's last run."""
        [whole] = self.cut(self.batch, 1)
        return [replace(whole, data=self.batch) if self.is_batch_read_later else whole]

    def job_for(self, microbatches: Sequence[Microbatch]) -> Job:
        seeds = [self.seed(index) for index in range(len(microbatches))]
        scales = self.scales and self.scales(microbatches)
        inputs, rows = [each.data for each in microbatches], [each.rows for each in microbatches]
        return replace(self.job, inputs=inputs, seeds=seeds, scales=scales, rows=rows, checkpoints=Recomputations())


@dataclass
class Turn:
    """The rest of a batch's work, which makes the step's `log` calls. It gives an output for each of `microbatches`."""

    run: Callable[[], list[Any]]
    microbatches: list[Microbatch]
    job: Job  # knows which microbatch is running


@contextmanager
def screened(surround: Surround, withhold: Withhold, skip: Withhold) -> Iterator[None]:
    with surround.screening(withhold), withholding(surround.writers, withhold), surround.skipping(skip):
        yield


@contextmanager
def diverting(interceptor: Interceptor, surround: Surround) -> Iterator[None]:
    """Bring the calls of outlets, output and draws from iterators before the witness of the run that makes them."""

    def witness() -> Witness | None:
        found = interceptor.run and interceptor.run.witness
        return found if isinstance(found, Witness) and not found.is_muted else None

    def withhold(reason: str) -> bool:
        if (present := witness()) is None or present.run.busy:
            return False
        if surround.is_lenient:
            return _is_trial_or_warn(present, reason)
        present.doubt_later(reason)
        if reason == APPENDS and present.run.context.weights.rank:
            warnings.warn(
                "Every rank of a pipeline runs the step on the same rows, so if more than one adds to a file there "
                f"({place_of(current_site())}), each row is written again. "
                "Write under `if self.trainer.is_global_zero`.",
                stacklevel=1,
            )
        return True

    def skip(reason: str) -> bool:
        """It halts the run, since the rest of the step might depend on the call."""
        if (present := witness()) is None:
            return False
        if surround.is_lenient:
            return _is_trial_or_warn(present, reason)
        (present.doubt if surround.may_halt_alone else present.doubt_later)(reason)
        return True

    def before_draw() -> None:
        if (present := witness()) is not None:
            present.doubt(DRAWS)

    def diverted(outlet: Outlet, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if (present := witness()) is None:
                return original(*args, **kwargs)
            return present.put_off(outlet, original, args, kwargs)

        return call

    with ExitStack() as stack:
        for outlet in surround.outlets:
            table, name = vars(outlet.target), outlet.name
            if name in table:
                stack.callback(table.__setitem__, name, table[name])
            else:
                stack.callback(table.pop, name)
            table[name] = diverted(outlet, getattr(outlet.target, name))
        stack.enter_context(screened(surround, withhold, skip))
        stack.enter_context(announcing(surround.iterators, before_draw))
        yield


def _is_trial_or_warn(present: Witness, reason: str) -> bool:
    """To give up the split for such an effect would change the gradients, since each microbatch would stand alone."""
    if not (is_trial := present.run.context.observer is not None):
        warnings.warn(
            f"With the microbatches that you have asked for, {reason} ({place_of(current_site())}) for some of them "
            "rather than once for the batch. Set rows_meet_in='batch' for that.",
            stacklevel=1,
        )
    return is_trial
