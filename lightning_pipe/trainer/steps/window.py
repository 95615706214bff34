"""Makes the batches of one window of gradient accumulation fill the pipeline together.

They run at the window's first step, and each later step only makes its batch's calls and returns its output. That is
tried after a window in which nothing has stood in its way, and is taken back if something does.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice, takewhile
from typing import Any

from torch import nn

from lightning_pipe.comm.objects import first_given
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import LightningModule, rank_zero_info, rank_zero_warn
from lightning_pipe.engine.pipeline import Pipeline
from lightning_pipe.errors import PipeError
from lightning_pipe.replay.snapshot import Snapshot
from lightning_pipe.rows.doubt import Doubt
from lightning_pipe.trainer.steps.between import Interval, Obstacle, noting_reads, scripts_hooks
from lightning_pipe.trainer.steps.surroundings import overridden_transfer_hook
from lightning_pipe.ways.way import Way
from lightning_pipe.ways.work import Turn, Work

_FULL = 4  # microbatches per rank, with which one batch fills the pipeline by itself
_MOST_MICROBATCHES = 1024  # in one schedule
_LONGEST_REST = 256  # windows


class _Ahead:
    """An epoch's batches, of which some have been read early."""

    def __init__(self, source: Iterator[Any]) -> None:
        # Lightning's iterator would start over if it were asked for an iterator.
        self._source, self._waiting = iter(partial(next, source, None), None), deque[Any]()

    def __iter__(self) -> "_Ahead":
        return self

    def __next__(self) -> Any:
        return self._waiting.popleft() if self._waiting else next(self._source)

    def peek(self, count: int) -> list[Any]:
        self._waiting.extend(islice(self._source, max(count - len(self._waiting), 0)))
        return list(islice(self._waiting, max(count, 0)))


class Windows:
    """`holders` gives what has state that a step may read, besides the module."""

    def __init__(self, module: LightningModule, pipeline: Pipeline, holders: Callable[[], Sequence[object]]) -> None:
        self._module, self._pipeline, self._holders = module, pipeline, holders
        self._turns: deque[Turn] = deque()
        self._works: list[Work] = []
        self._start: Snapshot | None = None
        self._interval: Interval | None = None
        self._read: set[str] = set()
        self._progress_read: set[str] = set()
        self._rest, self._failures = 1, 0  # windows to go one batch at a time, and attempts that were in vain
        self._is_watching = self._is_barred = self._has_told = False

    def close(self) -> None:
        if self._interval is not None:
            self._interval.close()
        self._interval, self._start, self._works = None, None, []
        self._turns.clear()

    def state(self) -> list[int]:
        """For a checkpoint: a window that runs as one schedule rounds differently, so a resumed run must join alike."""
        return [self._rest, self._failures, self._is_watching, self._is_barred]

    def resume(self, state: Sequence[int]) -> None:
        self._rest, self._failures, self._is_watching, self._is_barred = state[0], state[1], *map(bool, state[2:])

    def stepping(self) -> AbstractContextManager[None]:
        """Around a step, or the steps of a window."""
        return noting_reads(self._module, self._read, self._progress_read) if self._is_watching else nullcontext()

    def after_step(self, is_accumulating: bool) -> None:
        if is_accumulating and self._is_watching and (self._rest or scripts_hooks(self._module)):
            self._interval = self._interval or Interval(self._module, self._holders(), self._read)

    def open(self, way: Way, batch: Any, work_for: Callable[[Any, int], Work], obstacle: str | None) -> None:
        """At a window's first step. `work_for` takes a batch, and how far ahead it is."""
        self.close()
        size, ranks = self._module.trainer.accumulate_grad_batches, self._pipeline.topology.pipeline.size
        was_watching, self._is_watching = self._is_watching, False
        if ranks == 1 or self._is_barred or way.microbatches >= _FULL * ranks:
            return
        if size == 1:
            return self._warn_if_idle(way)
        if obstacle := obstacle or way.obstacle_to_joining or self._obstacle_in_setup():
            return self._tell(way, obstacle)
        self._is_watching, self._rest = True, max(self._rest - was_watching, 0)
        if not self._rest and (later := self._peek(min(size, _MOST_MICROBATCHES // way.microbatches) - 1)):
            self._attempt(way, [work_for(each, ahead) for ahead, each in enumerate([batch, *later])])

    def _obstacle_in_setup(self) -> str | None:
        trainer: Any = self._module.trainer
        if hook := overridden_transfer_hook(self._module):
            return f"`{hook}` must see each batch in its turn"
        if internals.validation_seconds(trainer) is not None or internals.saves_loaders_by_clock(trainer):
            return "validation or a checkpoint goes by the clock"
        if self._pipeline.options.schedule == "gpipe":
            return "schedule='gpipe' would keep the activations of them all"
        return f"the step reads `trainer.{min(self._progress_read)}`" if self._progress_read else None

    def _peek(self, count: int) -> list[Any]:
        """The next batches, as the Trainer will give them to the step, up to the next validation."""
        trainer = self._module.trainer
        loop, fetcher = trainer.fit_loop.epoch_loop, internals.training_fetcher(trainer)
        count = int(min(count, trainer.num_training_batches - loop.batch_idx - 1))
        if trainer.enable_validation and (period := trainer.val_check_batch):
            position = loop.total_batch_idx if trainer.check_val_every_n_epoch is None else loop.batch_idx
            count = int(min(count, period - 1 - position % period))
        if not isinstance(fetcher.iterator, _Ahead):
            fetcher.iterator = _Ahead(fetcher.iterator)
        items = [*fetcher.batches, *fetcher.iterator.peek(count - len(fetcher.batches))][:count]
        batches = list(takewhile(lambda batch: batch is not None, (item[0] for item in items)))
        count = self._pipeline.topology.replicas.reduce_object(len(batches), min, what="the next batches")
        return [
            trainer.strategy.batch_to_device(trainer.precision_plugin.convert_input(each)) for each in batches[:count]
        ]

    def _attempt(self, way: Way, works: list[Work]) -> None:
        start = Snapshot(self._module)
        with self.stepping(), self._pipeline.tuning.applied(works[0].job):
            found = way.join(works, partial(_start_over, start, works[0]))
        doubt = str(found) if isinstance(found, Doubt) else self._progress_read and self._obstacle_in_setup()
        if (doubt := self._on_any_rank(doubt or None)) is None:
            assert not isinstance(found, Doubt)
            self._turns, self._works, self._start, self._failures = deque(found), works, start, 0
            return
        _start_over(start, works[0])
        self._is_barred = self._on_any_rank(bool(self._progress_read) or None) is not None
        self._rest, self._failures = min(2**self._failures, _LONGEST_REST), self._failures + 1
        if self._is_barred or self._failures > 1:  # a path that is new is learned in the window that follows
            self._tell(way, doubt)

    def _on_any_rank(self, own: Any) -> Any:
        return self._pipeline.topology.world.reduce_object(own, first_given, what="the window of accumulation")

    def take_turn(self) -> Turn | None:
        """The rest of this batch's work, if it has run already."""
        return self._turns.popleft() if self._turns else None

    def go_on(self, way: Way) -> None:
        """At a window's later steps."""
        if (interval := self._interval) is None:
            return
        obstacle = self._on_any_rank(self._seen_in(interval))
        if obstacle is not None or len(self._turns) <= 1:  # or else it lasts, since a turn changes nothing
            interval.close()
            self._interval = None
        if obstacle is not None:
            if self._turns:
                self._take_back(way, interval, obstacle)
            self._rest = max(self._rest, 2)
            self._is_barred = obstacle.is_past_repair or bool(self._on_any_rank(bool(self._progress_read) or None))
            self._is_watching = not self._is_barred
            self._tell(way, obstacle.cause)

    def _seen_in(self, interval: Interval) -> Obstacle | None:
        return interval.obstacle() or (Obstacle(str(self._obstacle_in_setup())) if self._progress_read else None)

    def _take_back(self, way: Way, interval: Interval, obstacle: Obstacle) -> None:
        """Leave the gradients and the statistics of the batches that have had their turn."""
        assert self._start is not None
        if obstacle.is_past_repair:
            warnings.warn(
                f"The later batches of this window of accumulation had run early, and then {obstacle.cause}. For this "
                "one window, what the hook saw or did may differ from one device. To rule that out, let the hook do it "
                "in the first window too, or in on_before_optimizer_step.",
                stacklevel=1,
            )
        done, now = self._works[: -len(self._turns)], Snapshot(self._module)
        self._turns.clear()
        with interval.undone(), self._pipeline.tuning.applied(done[0].job):
            start_over = partial(_start_over, self._start, done[0])
            start_over()
            if isinstance(doubt := way.join(done, start_over), Doubt):
                raise PipeError(f"The batches of this window cannot be run again after {obstacle.cause}: {doubt}.")
            tensors = self._pipeline.placement.current_weights().tensors.values()
            buffers = [(each, each.clone()) for each in tensors if not (isinstance(each, nn.Parameter) or each.is_meta)]
        now.restore()
        for buffer, value in () if obstacle.is_past_repair else buffers:
            buffer.data = value

    def _tell(self, way: Way, cause: str) -> None:
        if not self._has_told:
            rank_zero_info(f"Each batch of a window of accumulation fills and drains the pipeline, because {cause}.")
            self._warn_if_idle(way)

    def _warn_if_idle(self, way: Way) -> None:
        ranks = self._pipeline.topology.pipeline.size
        if not self._has_told and way.microbatches < ranks:
            rank_zero_warn(
                f"The pipeline is idle most of the time: its {ranks} ranks get {way.microbatches} microbatch(es) at "
                f"once. Use batches of {_FULL * ranks} rows or more, and leave num_microbatches at that or at 'auto'."
            )
        self._has_told = True


def _start_over(start: Snapshot, first: Work) -> None:
    assert first.undo is not None
    start.restore()
    first.undo()
