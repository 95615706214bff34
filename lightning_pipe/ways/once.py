"""The way of a step that must run exactly once: it steps its own optimizers, or reads its own batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_pipe.batch.microbatch import Microbatch
from lightning_pipe.engine.job import Job
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.patching import replaced
from lightning_pipe.rows.replicas import warn_of_own_rows
from lightning_pipe.rows.steady import Steady
from lightning_pipe.ways.way import Way
from lightning_pipe.ways.whole_step import WholeStep
from lightning_pipe.ways.work import Turn, Work


class Once(Way):
    @property
    def holds_all(self) -> bool:
        return True

    def prepare(self, work: Work, optimizers: Sequence[Optimizer] | None) -> int:
        pipeline, cause = self._pipeline, "the step runs its own backward passes or reads its own batches"
        if work.counts is not None and pipeline.topology.replicas.size > 1:
            warn_of_own_rows(cause)
        if pipeline.ranks == 1:
            return 1
        if pipeline.options.tensor.size > 1:
            raise PipeConfigError(
                f"Got tensor_parallel_size={pipeline.options.tensor.size} with several stages, but {cause}. Leave "
                "one of the two out, or let training_step take a batch and return its loss."
            )
        microbatches = self._probe_rehearsals(work, optimizers)
        self._course = course = pipeline.courses[self._kind]
        if course.findings.hides_weights:
            raise PipeConfigError(
                f"The step gives a weight to an autograd function or a script outside any submodule, and {cause}. "
                "Make that call in the `forward` of the submodule that has the weight."
            )
        self._whole = WholeStep(pipeline, course, course.findings.result_bytes / max(microbatches[0].rows, 1))
        self.news.append(f"The step runs once, and the largest calls in it are pipelined, because {cause}.")
        return len(microbatches)

    def _probe_rehearsals(self, work: Work, optimizers: Sequence[Optimizer] | None) -> list[Microbatch]:
        steady, isolate = Steady(self._pipeline.placement.current_weights().tensors), self._isolate

        def rehearse(step: Callable[[Any], Any], data: Any) -> None:
            with steady:
                step(data)

        @contextmanager
        def undoing(job: Job) -> Iterator[None]:
            """Such a step may clamp its weights."""
            try:
                with isolate(job):
                    yield
            finally:
                steady.undo()

        *fuller, last = (replace(work, job=replace(work.job, step=partial(rehearse, each))) for each in work.rehearsals)
        with replaced(self, "_isolate", undoing):
            for each in fuller:
                with suppress(Exception):  # on all ranks alike, and perhaps for want of what was left out
                    return self._probe(each, optimizers)[0]
            return self._probe(last, optimizers)[0]

    def begin(self, work: Work, weigh: Callable[[list[Microbatch]], list[Microbatch]]) -> Turn:
        microbatches = work.uncut()
        job = work.job_for(microbatches)
        if self._whole is None:
            return self._turn(work, lambda: self._pipeline.run(self._kind, job), microbatches, job)
        if work.sees_one_model:
            job.step = self._pipeline.opened()(job.step)
        return self._turn(work, lambda: [self._run_whole(work, job)], microbatches, job)
