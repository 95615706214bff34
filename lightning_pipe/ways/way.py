"""Chooses, for each batch of one kind of step, the fastest way that gives the whole batch's result."""

import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_pipe.batch.microbatch import Microbatch, Uncuttable
from lightning_pipe.compat.autograd import run_engine
from lightning_pipe.engine.job import Job
from lightning_pipe.engine.pipeline import Course, Pipeline
from lightning_pipe.engine.planning import NothingToPlan
from lightning_pipe.engine.probe import ProbeFailure, with_their_kind
from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.plan.observer import Note
from lightning_pipe.plan.units import can_open
from lightning_pipe.replay.randomness import private_generators, seed_all
from lightning_pipe.rows.doubt import Doubt, place_of, site_of_error
from lightning_pipe.rows.iterators import noting
from lightning_pipe.rows.replicas import warn_of_own_rows
from lightning_pipe.rows.steady import BATCH_NORMS
from lightning_pipe.ways.auditing import failure_doubt, reduced
from lightning_pipe.ways.joining import run_joined
from lightning_pipe.ways.splitter import Outcome, Splitter
from lightning_pipe.ways.whole_step import WholeStep
from lightning_pipe.ways.work import Turn, Work

Isolate = Callable[[Job], AbstractContextManager]
_FASTER = (
    "For the faster schedules, change that line, or set rows_meet_in='microbatch' if each microbatch may stand alone."
)


class Way:
    """With `is_lenient`, the user has asked for microbatches, and rows that meet do so within each."""

    def __init__(self, pipeline: Pipeline, kind: Hashable, isolate: Isolate, is_lenient: bool) -> None:
        self._pipeline, self._kind, self._isolate, self._is_lenient = pipeline, kind, isolate, is_lenient
        self._splitter: Splitter | None = None
        self._whole: WholeStep | None = None
        self._apart: Doubt | None = None  # why each microbatch stands alone
        self._unsplit: Doubt | None = None  # why no batch is cut
        self._is_examined = False
        self._told: set[Doubt] = set()
        self._course: Course | None = None
        self._generates = False
        self.lacks_plan = False
        self.microbatches = 1  # of the first batch
        self.news: list[str] = []  # for the user to read

    @property
    def constants(self) -> set[Any]:
        return self._splitter.constants if self._splitter else set()

    @property
    def notes(self) -> Collection[Note]:
        return self._course.findings.notes if self._course else ()

    @property
    def name(self) -> str:
        return str(self._kind[0] if isinstance(self._kind, tuple) else self._kind)

    @property
    def exchanges_counts(self) -> bool:
        """Whether this is the rank that does so for its pipeline."""
        topology = self._pipeline.topology
        return topology.replicas.size > 1 and topology.pipeline.rank == (self._splitter.host if self._splitter else 0)

    @property
    def holds_all(self) -> bool:
        """Whether the activations of the whole batch are held at once."""
        is_whole = self._unsplit is not None or (bool(self._told) and self._apart is None)
        return is_whole and self._splitter is not None

    @property
    def stands_alone(self) -> bool:
        """Whether rows meet within each microbatch."""
        return self._apart is not None

    @property
    def is_outdated(self) -> bool:
        has_moved = self._course is not None and self._pipeline.courses.get(self._kind) is not self._course
        return has_moved or self.lacks_plan

    @property
    def obstacle_to_joining(self) -> str | None:
        """Why several batches cannot run as one schedule."""
        if (splitter := self._splitter) is None or self._unsplit or self._apart or self._generates:
            return "the step does not split into microbatches exactly"
        return "the rows of a batch meet in the step" if self.microbatches > 1 and not splitter.is_sound else None

    def join(self, works: Sequence[Work], start_over: Callable[[], None]) -> list[Turn] | Doubt:
        """Run the batches as one schedule, backward too. `start_over` takes back what they have done."""
        assert self._splitter is not None
        assert self._course is not None
        counts = [work.counts for work in works if work.counts is not None]
        for earlier, later in pairwise(counts):
            later.earlier = earlier
        found = run_joined(self._pipeline, self._course, self._splitter, works, start_over)
        for each in counts if self.exchanges_counts else ():
            each.exchange()
        return found

    def prepare(self, work: Work, optimizers: Sequence[Optimizer] | None) -> int:
        """Probe, plan if there are `optimizers`, and find the way. Returns the count of microbatches."""
        pipeline, topology = self._pipeline, self._pipeline.topology
        is_alone = pipeline.ranks == 1
        if is_alone and pipeline.is_prepared(self._kind) and not self._needs_following(work, work.count):
            return 1
        try:
            microbatches, doubt = self._probe(work, optimizers)
        except PipeError as error:
            if not is_alone or isinstance(error, PipeConfigError):
                raise
            # One rank can run what replay refuses.
            self._fall_back(Doubt(str(error).partition(". ")[0], place_of(site_of_error(error))), work)
            return work.count
        self._course = course = pipeline.courses[self._kind]
        findings = course.findings
        if findings.rereads and not self._is_lenient:
            doubt = doubt or Doubt(f"max_norm rewrites `{findings.rereads}` for each row, and all rows then read it")
        if findings.reads_gradients and work.scales is not None:
            warnings.warn(
                "training_step looks at the `.grad` of a weight, and will not find there what one device has: the "
                "gradients of earlier batches. Read them in on_before_optimizer_step or on_train_batch_end.",
                stacklevel=1,
            )
        bytes_per_row = findings.result_bytes / max(microbatches[0].rows, 1)
        self._splitter = splitter = Splitter(pipeline, course, bytes_per_row, self._reopen)
        splitter.may_wait = not self._is_lenient
        splitter.fewest_rows = self._fewest_rows
        if pipeline.options.tensor.size == 1 and not is_alone and not (findings.hides_weights or findings.loops):
            self._whole = WholeStep(pipeline, course, bytes_per_row)
        if findings.generates and not self._is_lenient and pipeline.options.microbatches is None and not is_alone:
            self._generates, microbatches = True, work.cut(work.batch, 1)
            self.news.append("The step generates, which microbatches would slow down, so it runs on the whole batch.")
        elif doubt is not None:
            self._unsplit = doubt
            self._tell(doubt, work)
        elif self._needs_following(work, len(microbatches)) and pipeline.has_values:
            self._examine(work)
        if work.scales is not None:
            splitter.host = topology.replicas.broadcast_object(course.route.ranks[-1])
        return len(microbatches if splitter.fewest_rows == self._fewest_rows else splitter.cut(work))

    def _needs_following(self, work: Work, count: int) -> bool:
        return count > 1 or self._pipeline.topology.replicas.size > 1

    def _probe(self, work: Work, optimizers: Sequence[Optimizer] | None) -> tuple[list[Microbatch], Doubt | None]:
        """On a microbatch, or on the whole batch if the step cannot take a part of it."""
        pipeline, doubt = self._pipeline, None
        has_norm = any(isinstance(each, BATCH_NORMS) and each.training for each in pipeline.placement.module.modules())
        self._fewest_rows = 2 if has_norm and not self._is_lenient else 1
        try:
            microbatches = work.microbatches(self._fewest_rows)
        except Uncuttable:
            microbatches = work.cut(work.batch, 1)
        while True:
            try:
                recut = partial(self._recut, work) if len(microbatches) == work.count else None
                pipeline.prepare(self._kind, work.job_for(microbatches), self._isolate, optimizers, recut=recut)
                if recut is not None and work.count != pipeline.microbatches:
                    work.count = pipeline.microbatches
                    microbatches = work.microbatches(self._fewest_rows)
                return microbatches, doubt
            except NothingToPlan:
                self._plan_by_all_rows(work, optimizers)
                return microbatches, doubt
            except ProbeFailure as failure:
                error = failure.error
            if work.surround.skips_in_probe and not isinstance(error, (PipeError, torch.OutOfMemoryError)):
                work.surround.skips_in_probe = False
                continue
            if isinstance(error, (PipeError, torch.OutOfMemoryError)) or self._is_lenient or self._fewest_rows > 2:
                raise error
            if self._fewest_rows == 1:
                self._fewest_rows, microbatches = 2, work.microbatches(2) if len(microbatches) > 1 else microbatches
            else:
                self._fewest_rows, microbatches = 3, work.cut(work.batch, 1)
                doubt = failure_doubt(error, work)

    def _plan_by_all_rows(self, work: Work, optimizers: Sequence[Optimizer] | None) -> None:
        """If the step skips the whole batch too, the plan waits for a later one."""
        job = work.job_for(work.cut(work.batch, 1))
        try:
            try:
                self._pipeline.prepare(self._kind, job, self._isolate, optimizers)
            except NothingToPlan:
                self.lacks_plan = True
                self._pipeline.prepare(self._kind, job, self._isolate, None)
        except ProbeFailure as failure:
            raise failure.error from None

    def _recut(self, work: Work, count: int) -> Job:
        try:
            return work.job_for(replace(work, count=count).microbatches(self._fewest_rows))
        except Uncuttable:
            return work.job_for(work.cut(work.batch, 1))

    def _reopen(self, work: Work, names: set[str]) -> bool:
        assert self._course is not None
        pipeline, tree = self._pipeline, self._course.findings.tree
        modules = [each for each in with_their_kind(tree, names) if can_open(each)]
        if modules := [each for each in modules if each not in pipeline.placement.closed]:
            assert self._splitter is not None
            job = work.job_for(self._splitter.cut(work))
            pipeline.prepare(self._kind, job, self._isolate, None, [*tree.opened, *modules])
        return bool(modules)

    def _examine(self, work: Work) -> None:
        assert self._splitter is not None
        self._is_examined = True
        if (doubt := self._splitter.examine(work)) is not None:
            self._fall_back(doubt, work)
        elif self._splitter.waits_for is not None:
            self._tell(self._splitter.waits_for, work)
        elif not self._told:
            self.news.append("The step runs on microbatches, and gives the result of the whole batch.")

    def _fall_back(self, doubt: Doubt, work: Work) -> None:
        if self._is_lenient and work.count > 1:
            self._apart = doubt
        self._tell(doubt, work)

    def _tell(self, doubt: Doubt, work: Work) -> None:
        if (doubt := replace(doubt, microbatch=0)) in self._told:
            return
        self._told.add(doubt)
        if doubt is not self._apart and doubt != (self._apart and replace(self._apart, microbatch=0)):
            how = (
                "All microbatches go forward before any goes backward"
                if doubt.only_needs_all_rows
                else "The step runs on the whole batch, and the largest calls in it are pipelined"
                if self._whole is not None
                else "The step runs on the whole batch, one stage after the other"
            )
            self.news.append(f"{how}, because {doubt}. {_FASTER}")
            if work.counts is not None and self._pipeline.topology.replicas.size > 1:
                warn_of_own_rows(doubt)
        elif self._pipeline.options.rows_meet_in == "auto":
            warnings.warn(
                "Each microbatch stands alone, as under gradient accumulation, so the result may differ from the whole "
                f"batch's: {doubt}. Set rows_meet_in='batch' for the whole batch's result, or 'microbatch' to keep "
                "this one without the warning.",
                stacklevel=1,
            )

    def begin(self, work: Work, weigh: Callable[[list[Microbatch]], list[Microbatch]]) -> Turn:
        """Do what can be done before the step's `log` calls are captured."""
        splitter, outcome = self._splitter, Outcome()
        if self._generates:
            work = replace(work, count=1)
        try:
            microbatches = work.cut(work.batch, work.count) if splitter is None else splitter.cut(work)
        except Uncuttable as error:
            microbatches = work.cut(work.batch, 1)
            outcome.doubt = Doubt(f"the batch cannot be cut: {error}", "define split_batch to cut it")
            self._tell(outcome.doubt, work)
        outcome.doubt = outcome.doubt or self._unsplit
        is_split = not (outcome.doubt or self._apart or self._generates)
        if splitter and is_split and self._needs_following(work, len(microbatches)):
            if not self._is_examined:
                self._examine(work)
            if self._apart is None:
                outcome = splitter.run(work, microbatches)
                if doubt := outcome.doubt or splitter.waits_for:
                    self._fall_back(doubt, work)
        if outcome.has_gradients:
            work = replace(work, scales=lambda microbatches: [0.0] * len(microbatches))
        if outcome.finish is not None:
            whole = [Microbatch(work.batch, rows := sum(each.rows for each in microbatches), rows)]
            return Turn(lambda: [self._finish(outcome, work, whole)], whole, work.job)
        if self._apart is not None and self._unsplit is None and len(microbatches) > 1:
            microbatches = weigh(work.cut(work.batch, work.count))
        else:
            microbatches = work.uncut()
        job = work.job_for(microbatches)
        if self._whole is not None and outcome.doubt is not None and self._apart is None and work.count > 1:
            return self._turn(work, lambda: [self._try_whole(work, job)], microbatches, job)
        return self._turn(work, lambda: self._pipeline.run(self._kind, job), microbatches, job)

    def _turn(self, work: Work, run: Callable[[], list[Any]], microbatches: list[Microbatch], job: Job) -> Turn:
        """Of a step that is not followed. Each rank takes items from its own iterators, and those must be the same."""
        pipeline = self._pipeline

        def is_everywhere() -> bool:
            return pipeline.interceptor.run is None or not pipeline.interceptor.run.busy

        def compared() -> list[Any]:
            with noting(work.surround.iterators, is_everywhere, job.seeds[0], pipeline.topology.device) as digests:
                outputs = run()
            if len(found := reduced(pipeline, digests, or_)) > len({each[:2] for each in found}):
                raise PipeError(
                    f"`{self.name}` takes items from an iterator, and the ranks that share its batch got different "
                    "ones. Give that loader a seeded `generator=` of its own, or return it from the dataloader hook "
                    "together with the other one."
                )
            return outputs

        return Turn(compared, microbatches, job)

    def _finish(self, outcome: Outcome, work: Work, whole: list[Microbatch]) -> Any:
        assert outcome.finish is not None
        output = outcome.finish()
        if not outcome.has_gradients:
            _differentiate(work.job_for(whole), output)
        self._pipeline.compare_tensor_ranks(self._kind, [output], work.scales is not None)
        return output

    def _run_whole(self, work: Work, job: Job) -> Any:
        whole, device = self._whole, self._pipeline.topology.device
        assert whole is not None
        with private_generators(device), whole.running(work):
            seed_all(job.seeds[0], device)
            with job.precision():
                output = job.step(job.inputs[0])
            _differentiate(job, output)
        return output

    def _try_whole(self, work: Work, job: Job) -> Any:
        output = self._run_whole(work, job)
        if self._whole is not None and not self._whole.pipelined:
            self._whole = None  # replay is quicker than this at one stage after the other
            self.news.append("No call in the step can be split, so its stages run one after the other.")
        return output


def _differentiate(job: Job, output: Any) -> None:
    for loss in job.roots_of(output):
        assert job.scales is not None
        if not loss.requires_grad:
            raise PipeError("The loss does not require a gradient: it depends on no trainable parameter.")
        if isinstance(scale := job.scales[0], Tensor) or scale:
            with torch.autograd.set_multithreading_enabled(False):
                run_engine([loss], [torch.ones_like(loss) * scale])
