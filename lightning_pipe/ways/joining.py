"""Runs several training batches as one schedule, and puts off the effects of each until its turn."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from lightning_pipe.batch.microbatch import Microbatch, Uncuttable
from lightning_pipe.engine.job import Job
from lightning_pipe.engine.pipeline import Course, Pipeline
from lightning_pipe.engine.settle import settle
from lightning_pipe.replay.call import BatchContext
from lightning_pipe.replay.run import Run
from lightning_pipe.rows.bystander import Bystander
from lightning_pipe.rows.doubt import Doubt, Doubted, place_of
from lightning_pipe.rows.ending import FollowedStep
from lightning_pipe.rows.follower import Following
from lightning_pipe.rows.merging import Merger
from lightning_pipe.rows.witness import Effects
from lightning_pipe.ways.splitter import Splitter
from lightning_pipe.ways.work import Turn, Work, diverting


def run_joined(pipeline: Pipeline, course: Course, splitter: Splitter, works: Sequence[Work]) -> list[Turn] | Doubt:
    """With a doubt, which some ranks may have alone, the gradients and the state of the units must be put back."""
    try:
        cuts = list(map(splitter.cut, works))
    except Uncuttable:
        cuts = [work.cut(work.batch, 1) for work in works]
    is_whole = all(len(each) == 1 for each in cuts)
    follows = splitter.is_sound and not (is_whole and pipeline.topology.replicas.size == 1)
    if not follows and not is_whole:
        return Doubt("the rows of a batch meet in the step")
    if not follows and course.findings.in_sequence:
        return Doubt("the step reads state that an earlier batch has left")
    first, jobs = works[0], [work.job_for(microbatches) for work, microbatches in zip(works, cuts)]
    job = replace(
        jobs[0],
        inputs=[data for each in jobs for data in each.inputs],
        seeds=[seed for each in jobs for seed in each.seeds],
        scales=[scale for each in jobs for scale in each.scales or ()],
    )
    starts = [0, *accumulate(map(len, cuts))]
    batch_of = [index for index, microbatches in enumerate(cuts) for _ in microbatches]

    def attend(run: Run) -> Effects:
        data, index = job.inputs[run.microbatch], batch_of[run.microbatch]
        if not follows:
            run.witness = bystander = Bystander(run, shared.kept, shared.late, data)
            return bystander.end(jobs[index].step(data), first.site)
        run.busy = True
        run.witness = follower = FollowedStep(run, followings[index], data)
        run.busy = False
        return follower.end(jobs[index].step(data), first.site, works[index].counts, False)

    with pipeline.intercepting(course, job), diverting(pipeline.interceptor, first.surround):
        context, shared, _ = splitter.following(first, cuts[0], job)
        followings = [
            replace(shared, whole=work.batch, rows=[each.rows for each in microbatches], first=start, totals={})
            for work, microbatches, start in zip(works, cuts, starts)
        ]
        executor = pipeline.execute(course, job, context, attend)
        strays = shared.kept.undo_strays()
    if isinstance(executor.halt, Doubted):
        return executor.halt.doubt
    if isinstance(mergers := _merged(pipeline, job, executor.outputs, context, followings, strays, first), Doubt):
        return mergers
    return [
        Turn(
            partial(_finish, merger, each, follows and shared.has_replicas), [Microbatch(work.batch, rows, rows)], each
        )
        for merger, each, work, following in zip(mergers, jobs, works, followings)
        for rows in [sum(following.rows)]
    ]


def _merged(
    pipeline: Pipeline, job: Job, outputs: list[Effects], context: BatchContext, followings: Sequence[Following],
    strays: Sequence[Hashable], work: Work,
) -> list[Merger] | Doubt:  # fmt: skip
    """Settle the schedule's `outputs`, and merge those of each batch."""
    doubts, place = list[Doubt | None](followings[0].late), place_of(work.site)
    if strays or any(each.changes for each in outputs):
        doubts.append(Doubt("the step changes state that the next batch may read", place))
    mergers = [Merger(outputs[each.first : each.first + len(each.rows)], each.rows, place) for each in followings]
    outputs.clear()
    settle(context.values, pipeline.topology.pipeline, pipeline.topology.device)
    if (doubt := next(filter(None, [*doubts, *(each.doubt for each in mergers)]), None)) is not None:
        return doubt
    for merger in mergers:
        with job.precision():
            merger.merge()
            if (doubt := merger.broken_claim()) is not None:
                return doubt
    return mergers


def _finish(merger: Merger, job: Job, with_formulas: bool) -> list[Any]:
    with job.precision(), torch.no_grad():
        return [merger.apply(with_formulas)]
