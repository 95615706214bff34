"""Runs several training batches as one schedule, and puts off the effects of each until its turn."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.batch.microbatch import Microbatch, Uncuttable
from lightning_pipe.engine.job import Job
from lightning_pipe.engine.pipeline import Course, Pipeline
from lightning_pipe.engine.settle import settle
from lightning_pipe.replay.call import BatchContext
from lightning_pipe.replay.program import Program
from lightning_pipe.replay.run import Run
from lightning_pipe.rows.bystander import Bystander
from lightning_pipe.rows.doubt import Doubt, Doubted, place_of
from lightning_pipe.rows.ending import FollowedStep
from lightning_pipe.rows.merging import Merger
from lightning_pipe.rows.witness import Effects
from lightning_pipe.ways.repeating import counterparts, worth_repeating
from lightning_pipe.ways.splitter import Splitter
from lightning_pipe.ways.work import Turn, Work, diverting

Inputs = dict[int, list[Tensor]]  # of a leader and its repeats, by their places in the schedule


def run_joined(
    pipeline: Pipeline, course: Course, splitter: Splitter, works: Sequence[Work], start_over: Callable[[], None]
) -> list[Turn] | Doubt:
    """With a doubt, which some ranks may have alone, the gradients and the state of the units must be put back."""
    joined = _Joined(pipeline, course, splitter, works)
    if not joined.follows and not joined.are_whole:
        return Doubt("the rows of a batch meet in the step")
    if not joined.follows and course.findings.in_sequence:
        return Doubt("the step reads state that an earlier batch has left")
    splitter.habits.begin_batch()
    if groups := joined.repeats():
        found = joined.run(groups)
        splitter.repeater.note(found is not None)
        if found is not None:
            return found
        start_over()
        joined = _Joined(pipeline, course, splitter, works)
    found = joined.run([])
    assert found is not None
    return found


class _Joined:
    """One attempt, on microbatches of its own."""

    def __init__(self, pipeline: Pipeline, course: Course, splitter: Splitter, works: Sequence[Work]) -> None:
        self._pipeline, self._course, self._splitter, self._works = pipeline, course, splitter, works
        try:
            self._cuts = list(map(splitter.cut, works))
        except Uncuttable:
            self._cuts = [work.cut(work.batch, 1) for work in works]
        self.are_whole = all(len(each) == 1 for each in self._cuts)
        self.follows = splitter.is_sound and not (self.are_whole and pipeline.topology.replicas.size == 1)
        self._starts = [0, *accumulate(map(len, self._cuts))]
        self._rows = [[each.rows for each in microbatches] for microbatches in self._cuts]

    def repeats(self) -> list[Inputs]:
        """Each batch runs the step at least once, for its own counts and for the effects that nothing can see."""
        cuts = self._cuts
        if not (inputs := self.follows and self._splitter.repeats(self._works[0], cuts[0])):
            return []
        groups = zip(self._starts, [inputs, *map(worth_repeating, cuts[1:])])
        return [{start + index: tensors for index, tensors in group.items()} for start, group in groups]

    def run(self, groups: Sequence[Inputs]) -> list[Turn] | Doubt | None:
        """None if a repeat has failed."""
        pipeline, works, first = self._pipeline, self._works, self._works[0]
        jobs = [work.job_for(microbatches) for work, microbatches in zip(works, self._cuts)]
        job = replace(
            jobs[0],
            inputs=[data for each in jobs for data in each.inputs],
            seeds=[seed for each in jobs for seed in each.seeds],
            scales=[scale for each in jobs for scale in each.scales or ()],
        )
        batch_of = [index for index, rows in enumerate(self._rows) for _ in rows]

        def attend(run: Run) -> Effects:
            data, index = job.inputs[run.microbatch], batch_of[run.microbatch]
            if not self.follows:
                run.witness = bystander = Bystander(run, shared.kept, shared.late, data)
                return bystander.end(jobs[index].step(data), first.site)
            run.busy = True
            run.witness = follower = FollowedStep(run, followings[index], data)
            run.busy = False
            return follower.end(jobs[index].step(data), first.site, works[index].counts, False)

        with pipeline.intercepting(self._course, job), diverting(pipeline.interceptor, first.surround):
            context, shared, _ = self._splitter.following(first, self._cuts[0], job)
            followings = [
                replace(shared, whole=work.batch, rows=rows, first=start, totals={})
                for work, rows, start in zip(works, self._rows, self._starts)
            ]
            programs = self._splitter.programs(context, groups)
            executor = pipeline.execute(self._course, job, context, attend, programs=programs)
            strays = shared.kept.undo_strays()
        found: list[Merger] | Doubt | None = executor.halt.doubt if isinstance(executor.halt, Doubted) else None
        if executor.halt is None:
            if strays or any(each and each.changes for each in executor.outputs):
                shared.late.append(Doubt("the step changes state that the next batch may read", place_of(first.site)))
            if not executor.outputs[0].roots:  # its backward call would hand over the window's gradients
                shared.late.append(Doubt("the step skips the first of them", place_of(first.site)))
            found = self._merged(job, executor.outputs, context, programs, shared.late)
        for program in programs:
            program.close()
        if not isinstance(found, list):
            return found
        with_formulas = self.follows and shared.has_replicas
        return [
            Turn(partial(_finish, merger, each, with_formulas), [Microbatch(work.batch, rows, rows)], each)
            for merger, each, work, rows in zip(found, jobs, works, map(sum, self._rows))
        ]

    def _merged(
        self, job: Job, outputs: list[Any], context: BatchContext, programs: Sequence[Program], late: Sequence[Doubt]
    ) -> list[Merger] | Doubt | None:
        """Settle the schedule's `outputs`, and merge those of each batch."""
        topology, place = self._pipeline.topology, place_of(self._works[0].site)
        mergers = {
            start: Merger(outputs[start : start + len(rows)], rows, place)
            for start, rows in zip(self._starts, self._rows)
        }
        flaws = {each.leader: each.flaw for each in programs if each.flaw}
        found = {each.leader: counterparts(each, context, outputs[each.leader]) for each in programs if not flaws}
        outputs.clear()
        if settle(context.values, topology.pipeline, topology.device, flaws):
            return None
        if (doubt := next(filter(None, [*late, *(each.doubt for each in mergers.values())]), None)) is not None:
            return doubt
        for leader, counterpart in found.items():
            mergers[leader].add_repeats(counterpart, leader)
        for merger in mergers.values():
            with job.precision():
                merger.merge()
                if (doubt := merger.broken_claim()) is not None:
                    return doubt
        return list(mergers.values())


def _finish(merger: Merger, job: Job, with_formulas: bool) -> list[Any]:
    with job.precision(), torch.no_grad():
        return [merger.apply(with_formulas)]
