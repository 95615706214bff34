"""A callback that measures the timeline of all ranks, and writes it as one trace for Perfetto."""

import json
import os
import reprlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import fsspec
import torch
from typing_extensions import override

from lightning_pipe import limits
from lightning_pipe.comm import Group, Topology
from lightning_pipe.compat.lightning import Callback, LightningModule, Trainer, rank_zero_info, rank_zero_warn
from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.runtime.observer import Observer, mark_time
from lightning_pipe.schedule import Action, Kind
from lightning_pipe.trainer.ranks import RanksStrategy
from lightning_pipe.trainer.steps.running import Steps

BUBBLE_METRIC = "pipeline_bubble"
_LETTERS = {Kind.FORWARD: "F", Kind.BACKWARD: "B", Kind.INPUT_GRAD: "I", Kind.WEIGHT_GRAD: "W", Kind.RETURN: "R"}
_BARRIERS = 8

TimeSpan = tuple[float, float]


class ActionSpan(NamedTuple):
    """The times of one schedule action, in seconds: it waits for its input from `start`, and works from `received`."""

    action: Action
    start: float
    received: float
    end: float


class TracedBatch(NamedTuple):
    """The measured times of one batch and of its actions on one rank."""

    stage_rank: int
    replica: int
    batch: TimeSpan
    spans: list[ActionSpan]

    def shifted(self, by: float) -> "TracedBatch":
        spans = [ActionSpan(action, start + by, received + by, end + by) for action, start, received, end in self.spans]
        return self._replace(batch=(self.batch[0] + by, self.batch[1] + by), spans=spans)


class ActionTimer(Observer):
    """Times each action of the schedule, such as a microbatch's forward pass. On a GPU it uses events, without a sync.

    It forwards each call to `inner`, so that several callbacks can time the same batch.
    """

    def __init__(self, device: torch.device, inner: Observer | None = None) -> None:
        self._device, self.inner = device, inner or Observer()
        self._marks: list[tuple[Action, Any, Any, Any]] = []
        self._received: Any = None
        self._mark = partial(mark_time, device)
        self._began = self._mark()

    @override
    @contextmanager
    def action(self, action: Action) -> Iterator[None]:
        start = self._received = self._mark()
        with self.inner.action(action):
            yield
        self._marks.append((action, start, self._received, self._mark()))

    @override
    def received(self) -> None:
        self._received = self._mark()
        self.inner.received()

    def finish(self) -> tuple[TimeSpan, list[ActionSpan]]:
        """Stop timing, and return the times of the batch and of its actions by the host's clock."""
        last, on_gpu = self._mark(), self._device.type == "cuda"
        if on_gpu:
            last.synchronize()
        now = time.perf_counter()

        def seconds(mark: Any) -> float:
            return now - mark.elapsed_time(last) / 1000 if on_gpu else mark

        return (seconds(self._began), now), [ActionSpan(action, *map(seconds, marks)) for action, *marks in self._marks]


def start_timer(steps: Steps) -> ActionTimer:
    steps.pipeline.observer = timer = ActionTimer(steps.pipeline.topology.device, steps.pipeline.observer)
    return timer


def stop_timer(steps: Steps, timer: ActionTimer) -> None:
    """Detach one callback's timer from the pipeline, and leave those that other callbacks have started in place."""
    outer = steps.pipeline.observer
    if outer is timer:
        steps.pipeline.observer = timer.inner
    while isinstance(outer, ActionTimer):
        if outer.inner is timer:
            outer.inner = timer.inner
        outer = outer.inner


def _time_barriers(world: Group) -> list[TimeSpan]:
    times = []
    for _ in range(_BARRIERS):
        entered = time.perf_counter()
        world.barrier()
        times.append((entered, time.perf_counter()))
    return times


def clock_offset(own: Sequence[TimeSpan], reference: Sequence[TimeSpan]) -> float:
    """How far a clock is ahead of the reference, from when each rank entered and left the same barriers.

    No rank leaves a barrier before the other has entered it, which bounds the offset from both sides.
    """
    low = max(entered - left for (entered, _), (_, left) in zip(own, reference))
    high = min(left - entered for (_, left), (entered, _) in zip(own, reference))
    return 0.0 if low <= 0 <= high else (low + high) / 2  # the ranks of one machine share their clock


def gather_timelines(timer: ActionTimer, topology: Topology) -> list[TracedBatch]:
    """Gather every rank's measured times for a batch on rank 0, converted to its clock. Collective; empty elsewhere."""
    own = TracedBatch(topology.pipeline.rank, topology.replicas.rank, *timer.finish())
    gathered = topology.world.gather_object((own, _time_barriers(topology.world)), what="the trace") or []
    return [measured.shifted(-clock_offset(barriers, gathered[0][1])) for measured, barriers in gathered]


def bubble_share(ranks: Sequence[TracedBatch]) -> float:
    """The measured bubble: the fraction of a batch's time that a pipeline's ranks are idle, averaged over replicas."""
    shares = []
    for replica in {rank.replica for rank in ranks}:
        pipeline = [rank for rank in ranks if rank.replica == replica]
        spans = [span for rank in pipeline for span in rank.spans]
        length = max(span.end for span in spans) - min(span.received for span in spans) if spans else 0.0
        busy = sum(span.end - span.received for span in spans)
        shares.append(max(0.0, 1 - busy / (length * len(pipeline))) if length else 0.0)
    return fmean(shares)


def _slices(ranks: Sequence[TracedBatch], origin: float, step: int, bubble: float) -> Iterator[dict[str, Any]]:
    def event(rank: int, name: str, category: str, start: float, end: float, **details: Any) -> dict[str, Any]:
        # Whole microseconds, since viewers drop a slice that overlaps its neighbour by a rounding error.
        first, last = round((start - origin) * 1e6), round((end - origin) * 1e6)
        place = {"pid": ranks[rank].replica + 1, "tid": len(ranks) + rank + 1}  # viewers set the ids 0 and pid apart
        return {"name": name, "cat": category, "ph": "X", "ts": first, "dur": last - first, **place, "args": details}

    for rank, measured in enumerate(ranks):
        yield event(rank, f"step {step}", "batch", *measured.batch, step=step, bubble=bubble)
        for (kind, stage, microbatch), start, received, end in measured.spans:
            details = {"step": step, "stage": stage, "microbatch": microbatch}
            if received > start:
                yield event(rank, "wait", "wait", start, received, **details)
            yield event(rank, f"{_LETTERS[kind]}{microbatch}", kind.name.lower(), received, end, **details)


def _track_names(ranks: Sequence[TracedBatch]) -> Iterator[dict[str, Any]]:
    for rank, measured in enumerate(ranks):
        place = {"ph": "M", "pid": measured.replica + 1, "tid": len(ranks) + rank + 1}
        if not measured.stage_rank:
            yield {"name": "process_name", **place, "args": {"name": f"replica {measured.replica}"}}
        yield {"name": "thread_name", **place, "args": {"name": f"rank {rank} (pipeline rank {measured.stage_rank})"}}


class PipelineTrace(Callback):
    """Writes the measured timeline of all ranks as one Perfetto trace, and logs the bubble as `pipeline_bubble`.

    Args:
        path: The JSON file, as a path or an fsspec URL. By default `pipeline_trace.json` in `default_root_dir`.
        steps: The values of `trainer.global_step` whose training batches are traced. The first steps are atypical.
    """

    def __init__(self, path: str | Path | None = None, steps: int | Sequence[int] = 3) -> None:
        most, remedy = limits.TRACED_STEPS
        chosen = list(islice(steps, most + 1)) if isinstance(steps, (Sequence, set, frozenset)) else [steps]
        if len(chosen) > most:
            raise PipeConfigError(f"Got steps={reprlib.repr(steps)}, but the limit is {most:,} steps. {remedy}")
        if not chosen or not all(type(step) is int and step >= 0 for step in chosen):
            raise PipeConfigError(f"Got steps={steps!r}. Give the steps to trace, counted from 0, such as [3, 4].")
        limits.STEP_NUMBER.check("steps", max(chosen))
        self.path, self.steps = path, frozenset(chosen)
        self._events: list[dict[str, Any]] = []
        self._origin: float | None = None
        self._running: tuple[int, ActionTimer] | None = None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pipe_strategy(trainer, self)
        self._running = None

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._stop(trainer)  # a batch that the module skips has no end
        if trainer.global_step in self.steps:
            self._running = trainer.global_step, start_timer(pipe_strategy(trainer, self).steps)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._running is None:
            return
        step, timer = self._running
        self._stop(trainer)
        topology = pipe_strategy(trainer, self).topology
        ranks = gather_timelines(timer, topology)
        bubble = topology.world.broadcast_object(bubble_share(ranks) if ranks else 0.0, what="the trace")
        # Straight to the loggers, because `log` reaches them only every `log_every_n_steps`.
        pl_module.log(BUBBLE_METRIC, bubble, logger=False, on_step=True, on_epoch=False, batch_size=1)
        for logger in trainer.loggers:
            logger.log_metrics({BUBBLE_METRIC: bubble}, step)
        if trainer.is_global_zero:
            if self._origin is None:
                self._origin = min(rank.batch[0] for rank in ranks)
                self._events += _track_names(ranks)
            self._events += _slices(ranks, self._origin, step, bubble)
            rank_zero_info(f"Step {step}: measured bubble {bubble:.1%}, trace in {self._write(trainer)}")

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop(trainer)
        if self._origin is None:
            rank_zero_warn(
                f"PipelineTrace wrote nothing, because this run had none of the steps {sorted(self.steps)}. "
                f"It ended at step {trainer.global_step}."
            )

    def _stop(self, trainer: Trainer) -> None:
        if self._running is not None:
            stop_timer(pipe_strategy(trainer, self).steps, self._running[1])
            self._running = None

    def _write(self, trainer: Trainer) -> str:
        """Write the trace file, and return its path. It runs after each traced batch, in case the run fails later."""
        path = str(self.path or os.path.join(trainer.default_root_dir, "pipeline_trace.json"))
        try:
            with fsspec.open(path, "w", compression="infer") as file:
                json.dump({"traceEvents": self._events, "displayTimeUnit": "ms"}, file)
        except OSError as error:
            raise PipeError(f"PipelineTrace cannot write {path}: {error}. Give it another `path`.") from error
        return path


def pipe_strategy(trainer: Trainer, callback: Callback) -> RanksStrategy:
    if not isinstance(trainer.strategy, RanksStrategy):
        raise PipeConfigError(
            f"{type(callback).__name__} measures a pipeline, but the strategy is {type(trainer.strategy).__name__}. "
            "Set strategy='pipe', or remove the callback."
        )
    return trainer.strategy
