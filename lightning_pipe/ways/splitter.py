"""Runs a function on microbatches if that can be shown to give the whole batch's result, or says why not."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from operator import or_
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.batch.microbatch import Microbatch
from lightning_pipe.comm.objects import first_by_key
from lightning_pipe.compat.internals import forward_hooks
from lightning_pipe.engine.executor import Attend, Executor
from lightning_pipe.engine.job import Job, Tracer
from lightning_pipe.engine.pipeline import Course, Pipeline
from lightning_pipe.engine.settle import settle
from lightning_pipe.errors import PipeError
from lightning_pipe.replay.call import BatchContext
from lightning_pipe.replay.program import Program
from lightning_pipe.replay.randomness import private_generators
from lightning_pipe.replay.route import Route
from lightning_pipe.replay.run import Run
from lightning_pipe.replay.weights import Unit
from lightning_pipe.rows.doubt import Doubt, Doubted, place_of
from lightning_pipe.rows.ending import COUNTED_LOSS, FollowedStep
from lightning_pipe.rows.follower import Following
from lightning_pipe.rows.habits import NEW_OPERATIONS, NEW_STATE, Habits
from lightning_pipe.rows.kept import Kept, snapshot_of
from lightning_pipe.rows.merging import Merger
from lightning_pipe.rows.reach import is_scripts_function, unbound
from lightning_pipe.rows.replicas import Counts
from lightning_pipe.rows.rules import Rules
from lightning_pipe.rows.steady import Steady
from lightning_pipe.rows.witness import Effects
from lightning_pipe.ways.auditing import Forgetful, audit, reduced, samples, trial
from lightning_pipe.ways.draining import with_graph
from lightning_pipe.ways.repeating import Comparing, Repeater, UnitStates, counterparts, inputs_of, left_by
from lightning_pipe.ways.work import Work, diverting

_LONGEST_REST = 1024  # batches


@dataclass
class Outcome:
    """Either `finish` makes the batch's calls and changes and gives its output, or there is a doubt."""

    finish: Callable[[], Any] | None = None
    doubt: Doubt | None = None
    has_gradients: bool = False  # the batch's are complete. If not, and it needs them, the output has a graph.


class Splitter:
    """For one kind of step, or for one call inside a whole step. `reopen` probes again with more units opened."""

    def __init__(
        self, pipeline: Pipeline, course: Course, bytes_per_row: float, reopen: Callable[[Work, set[str]], bool] | None
    ) -> None:
        self._pipeline, self._course, self._bytes_per_row, self._reopen = pipeline, course, bytes_per_row, reopen
        self._is_call = course.chains is None
        self.rules = Rules()
        self.constants: set[Any] = set()  # the paths of the numbers that were seen not to depend on the rows
        self.fewest_rows = 1  # in a microbatch
        self.may_wait = True
        self.waits_for: Doubt | None = None  # why the backward passes wait for all forward passes
        self.host = 0  # the rank that exchanges counts with other replicas
        self._doubt: Doubt | None = None
        self._failures = self._rest = 0
        self.repeater, self.habits = Repeater(), Habits()

    @property
    def is_sound(self) -> bool:
        """Whether the last batch was split, each microbatch with its own backward pass."""
        return not self._failures and self.waits_for is None

    def cut(self, work: Work) -> list[Microbatch]:
        return work.microbatches(self.fewest_rows)

    def examine(self, work: Work) -> Doubt | None:
        """Learn the rules from this batch, and try them on a microbatch. Nothing is changed."""
        microbatches = self.cut(work)
        doubt = self._audit(work, microbatches, 0) or self._rehearse(work, microbatches)
        if doubt is not None and (doubt.is_news or doubt.is_failure) and self._widen(microbatches):
            doubt = self._audit(work, self.cut(work), 0) or self._rehearse(work, self.cut(work))
        if doubt is not None:
            self._note_failure(doubt)
            self._rest += 1  # this very batch
        return doubt

    def _widen(self, microbatches: Sequence[Microbatch]) -> bool:
        """Code that squeezes, or takes a variance, may only be right for more than one row."""
        rows = [each.rows for each in microbatches]
        if self.fewest_rows > 1 or min(rows) > 1 or sum(rows) < 4:
            return False
        self.fewest_rows = 2
        return True

    def _note_failure(self, doubt: Doubt) -> None:
        """A doubt that keeps coming back is tried ever more seldom, but one batch does not slow all later ones."""
        self._doubt, self._rest = doubt, min(2**self._failures - 1, _LONGEST_REST)
        self._failures += 1

    def run(self, work: Work, microbatches: list[Microbatch]) -> Outcome:
        if self._rest:
            self._rest -= 1
            return Outcome(doubt=self._doubt)
        done: set[int] = set()  # the microbatches that have given their gradients
        heard: set[Doubt] = set()
        may_be_late = False
        self.habits.begin_batch()
        while (outcome := self._attempt(work, microbatches, done)).doubt is not None and not outcome.has_gradients:
            doubt = outcome.doubt
            if doubt.is_news and doubt not in heard:
                heard.add(doubt)
                self.habits.surprises += doubt.reason == NEW_OPERATIONS
                may_be_late |= doubt.reason == NEW_STATE and self.habits.may_be_late
                if (doubt := self._audit(work, microbatches, doubt.microbatch) or doubt) is outcome.doubt:
                    microbatches = work.cut(work.batch, len(microbatches))
                    continue
            self._take_back(work, done, doubt)
            if doubt.only_needs_all_rows and self.may_wait:
                self.waits_for = doubt
            elif not (doubt.is_news and self._widen(microbatches)):
                outcome.doubt = doubt
                break
            microbatches = self.cut(work)
        self.habits.end_batch()
        if outcome.doubt is None:
            self._failures = 0
        else:
            if may_be_late and not self._failures:
                _warn_of_late_finding(outcome.doubt)
            self._note_failure(outcome.doubt)
        return outcome

    def _take_back(self, work: Work, done: set[int], doubt: Doubt) -> None:
        if done and work.scales is not None:
            if work.undo is None:
                raise PipeError(
                    f"Microbatch {doubt.microbatch} took a path that the earlier ones did not: {doubt}. Their "
                    "gradients have been added to those of earlier batches by now, and cannot be taken back. Take the "
                    "same path for all rows of a batch, or set num_microbatches=1."
                )
            work.undo()
        done.clear()

    def _holders(self, work: Work) -> list[object]:
        """What has state that the glue may change: all modules but those inside units, and the surroundings."""
        findings, outlets = self._course.findings, {id(each.target) for each in work.surround.outlets if each.answers}
        return [each for each in findings.glue if id(each) not in outlets] + list(work.surround.holders)

    def _audit(self, work: Work, microbatches: Sequence[Microbatch], microbatch: int) -> Doubt | None:
        rows = sum(each.rows for each in microbatches)
        room = microbatches[0].rows if self._pipeline.tuning.is_limited else rows
        while three := samples(work, rows, self._bytes_per_row, room):
            rules, doubt, to_open = audit(
                self._pipeline, self._course, work, three, work.seed(microbatch), self._holders(work)
            )
            if self.rules.calls and rules.changing - self.rules.changing:
                _warn_of_late_hooks(self._course.findings.tree.units.values())
            self.constants |= {path for path, ways in rules.numbers.items() if ways == {"same"}}
            if doubt is None and to_open and self._reopen is not None and self._reopen(work, set(to_open)):
                continue
            if doubt is None:
                self.rules.learn(rules)
                weights, units = self._pipeline.placement.weights, self._course.findings.tree.units.values()
                self.habits.accept((each.module for each in units if not weights.elsewhere(each.weights)), microbatch)
            return doubt
        return Doubt("the batch has too few rows to show how they meet", place_of(work.site))

    def following(
        self, work: Work, microbatches: Sequence[Microbatch], job: Job, is_trial: bool = False
    ) -> tuple[BatchContext, Following, Attend]:
        pipeline, counts = self._pipeline, work.counts if job.scales is not None else None
        kept = Kept(self._holders(work), self.rules.changing, self._course.findings.scratch)
        has_replicas = pipeline.topology.replicas.size > 1 and not self._is_call
        following = Following(
            self.rules, kept, work.batch, [each.rows for each in microbatches], has_replicas,
            may_undo=job.scales is None or work.undo is not None, may_write_batch=not self._is_call,
            statistics=frozenset(map(id, self._statistics())), is_weighed=job.scales is not None and counts is None,
            stands_alone=work.stands_alone,
        )  # fmt: skip
        if not is_trial:
            # Tensor ranks must halt at the same call.
            following.habits = self.habits if pipeline.topology.tensor.size == 1 else None
            following.has_news = pipeline.topology.tensor.reduce_object(self.habits.has_news, or_, what="the step")

        def attend(run: Run) -> Effects:
            data = job.inputs[run.microbatch]
            run.busy = True
            run.witness = follower = FollowedStep(run, following, data)
            run.busy = False
            return follower.end(job.step(data), work.site, counts, job.drains_later)

        context = pipeline.context(self._course, job, kept)
        context.roots_of = lambda effects: effects.roots if job.scales is not None or job.drains_later else []
        context.hosts = {COUNTED_LOSS: self.host}
        return context, following, attend

    def _statistics(self) -> list[Tensor]:
        """The buffers of batch norms, as far as this rank has them."""
        return [each for norm in self._course.findings.norms for each in norm.buffers(False) if not each.is_meta]

    def _job(self, work: Work, microbatches: Sequence[Microbatch]) -> Job:
        job = work.job_for(microbatches)
        if self.waits_for is not None or (self._is_call and torch.is_grad_enabled()):
            job.scales, job.drains_later = None, True
        return job

    @contextmanager
    def _trying(
        self, work: Work, microbatches: Sequence[Microbatch], job: Job, steady: Steady
    ) -> Iterator[tuple[BatchContext, Attend]]:
        """Around a run whose effects are undone, and which other replicas have no part in."""
        pipeline = self._pipeline
        with (
            private_generators(pipeline.topology.device),
            torch.compiler.set_stance("force_eager"),
            pipeline.intercepting(self._course, job),
            diverting(pipeline.interceptor, work.surround),
        ):
            snapshot = snapshot_of(pipeline.placement.module, work.surround.holders)
            alone = replace(work, counts=work.counts and Counts(None, ()))
            context, following, attend = self.following(alone, microbatches, job, is_trial=True)
            try:
                yield context, attend
            finally:
                context.values.clear()
                job.checkpoints.abandon()
                following.kept.close()
                following.kept.undo_strays()
                snapshot.restore()
                steady.undo()

    def _rehearse(self, work: Work, microbatches: Sequence[Microbatch]) -> Doubt | None:
        """Follow the first microbatch, to know the way before any batch runs, and the route with all its calls."""
        pipeline, course = self._pipeline, self._course
        job = self._job(work, microbatches)
        steady = Steady(pipeline.placement.current_weights().tensors)
        with self._trying(work, microbatches, job, steady) as (context, attend):
            context.route, context.observer, context.hosts = Route(course.route.size), Forgetful(steady), {}
            context.route.copied = course.route.copied
            with closing(Executor(pipeline.topology, pipeline.interceptor, context, job, attend)) as executor:
                entries, doubt = trial(pipeline, executor, 0, work)
        if doubt is not None and doubt.only_needs_all_rows and self.may_wait:
            self.waits_for = doubt
            return self._rehearse(work, self.cut(work))
        if doubt is None:
            course.route.forget_tensors()
            course.route.learn(entries, course.findings.tree.units, context.weights)
        return doubt

    def repeats(self, work: Work, microbatches: Sequence[Microbatch]) -> dict[int, list[Tensor]]:
        """The inputs of the first microbatch and of those that are to repeat it."""
        repeater = self.repeater
        # Tensor ranks could not give up a repeat together.
        if self._pipeline.topology.tensor.size > 1 or self._course.findings.draws_in_units:
            return {}
        if (inputs := repeater.choose(microbatches)) and not repeater.is_confirmed:
            repeater.note(self._try_repeat(work, len(microbatches)))
            self._pipeline.tuning.tidy()
        return inputs if repeater.is_confirmed else {}

    def programs(self, context: BatchContext, groups: Sequence[dict[int, list[Tensor]]]) -> list[Program]:
        """One for each group of inputs that is not empty."""
        groups = [each for each in groups if each]
        lookout = UnitStates(context.units, self.repeater.places if groups else {})
        confirmed = self.repeater.confirmed if self.repeater.is_confirmed else None
        return [Program(context, min(inputs), inputs, left_by, lookout, confirmed) for inputs in groups]

    def _try_repeat(self, work: Work, count: int) -> bool:
        """Send the second microbatch forward both as a repeat and by itself, and compare each call."""
        pipeline, second = self._pipeline, work.cut(work.batch, count)[1].data
        microbatches = work.cut(work.batch, count)
        job = self._job(work, microbatches)
        microbatches[2:] = [Microbatch(None, each.rows, each.weight) for each in microbatches[2:]]  # they take room
        job.inputs = [*job.inputs[:2], second]
        job.seeds, job.tracer = [*job.seeds[:2], job.seeds[1]], Tracer()
        steady = Steady(pipeline.placement.current_weights().tensors)
        forward = replace(job, scales=None, drains_later=False)
        if len(inputs := inputs_of(microbatches[:2])) < 2:  # the script's own `split_batch` may cut otherwise each time
            return False
        self.repeater.places = {}
        with self._trying(work, microbatches, job, steady) as (context, attend):
            context.observer = comparing = Comparing(steady, forward)
            with closing(self.programs(context, [inputs])[0]) as program:
                halt = pipeline.execute(self._course, forward, context, attend, programs=[program]).halt
        own = program.flaw or (None if halt or comparing.agree(1, 2) else "a repeat gives other values")
        self.repeater.flaw = reduced(pipeline, own) or (None if halt is None else "the step was halted")
        if self.repeater.flaw is None:
            self.repeater.confirmed |= program.outlines
        return self.repeater.flaw is None

    def _attempt(self, work: Work, microbatches: Sequence[Microbatch], done: set[int]) -> Outcome:
        if inputs := self.repeats(work, microbatches):
            outcome = self._execute(work, microbatches, done, inputs)
            self.repeater.note(outcome is not None)
            if outcome is not None:
                return outcome
            microbatches = work.cut(work.batch, len(microbatches))
        outcome = self._execute(work, microbatches, done, {})
        assert outcome is not None
        return outcome

    def _execute(
        self, work: Work, microbatches: Sequence[Microbatch], done: set[int], inputs: dict[int, list[Tensor]]
    ) -> Outcome | None:
        """None if the microbatches that have `inputs` could not repeat the first."""
        pipeline = self._pipeline
        job = self._job(work, microbatches)
        if job.scales is not None:
            job.scales = [0.0 if index in done else scale for index, scale in enumerate(job.scales)]
        statistics = [(each, each.clone()) for each in self._statistics()]
        with pipeline.intercepting(self._course, job), diverting(pipeline.interceptor, work.surround):
            context, following, attend = self.following(work, microbatches, job)
            programs = self.programs(context, [inputs])
            executor = pipeline.execute(self._course, job, context, attend, programs=programs)
            strays = following.kept.undo_strays()
        if job.scales is not None:
            done.update(set(range(len(microbatches))) - set(executor.unfinished))
        if executor.halt is not None:
            outcome = Outcome(doubt=executor.halt.doubt) if isinstance(executor.halt, Doubted) else None
        else:
            self.rules.changing.update(strays)
            if strays:
                _warn_of_late_hooks(context.units.values())
                following.late.append(
                    Doubt("the step changes state that it has not changed before", place_of(work.site))
                )
            outcome = self._merge(work, job, executor, context, following, next(iter(programs), None))
        for program in programs:
            program.close()
        for buffer, before in statistics if outcome is None or outcome.doubt is not None else ():
            buffer.detach().copy_(before)
        return outcome

    def _merge(
        self,
        work: Work,
        job: Job,
        executor: Executor,
        context: BatchContext,
        following: Following,
        program: Program | None,
    ) -> Outcome | None:
        pipeline, topology = self._pipeline, self._pipeline.topology
        is_bent = executor.outputs[0].is_bent
        merger = Merger(executor.outputs, following.rows, place_of(work.site))
        own = {"unlike": merger.doubt, "late": next(iter(following.late), None), "flaw": program and program.flaw}
        counterpart = counterparts(program, context, executor.outputs[0]) if program and not program.flaw else None
        executor.outputs.clear()
        notes = settle(context.values, topology.pipeline, topology.device, {k: v for k, v in own.items() if v})
        notes = topology.tensor.reduce_object(notes, first_by_key, what="the end of the step")
        unlike, late, flaw = map(notes.get, own)
        if flaw is not None:
            return None
        if counterpart is not None:
            merger.add_repeats(counterpart)
        is_trained = job.scales is not None
        if unlike is not None:
            return Outcome(doubt=late or unlike, has_gradients=is_trained and work.undo is None)
        if job.drains_later and late is None:
            leaves = merger.differentiable()
            roots = [(microbatch, position, leaf.value) for microbatch, position, leaf in leaves]
            for (*_, leaf), tensor in zip(
                leaves, with_graph(pipeline, self._course, job, executor, roots, work.inputs)
            ):
                leaf.value = tensor
        with job.precision():
            merger.merge()
            broken = merger.broken_claim()
        if broken or late:
            return Outcome(doubt=broken or late, has_gradients=is_trained and broken is None)
        if not is_bent:
            self.waits_for = None

        def finish() -> Any:
            with job.precision(), torch.set_grad_enabled(job.drains_later):
                return merger.apply(following.has_replicas)

        return Outcome(finish, has_gradients=is_trained)


def _warn_of_late_finding(doubt: Doubt) -> None:
    warnings.warn(
        f"After a change of a submodule's state, {doubt}. That state changes often and is tested ever more seldom, so "
        "the batches since the last test may have been split though their rows met. From here on they are exact.",
        stacklevel=1,
    )


def _warn_of_late_hooks(units: Iterable[Unit]) -> None:
    """The probe opens a unit whose hooks collect something. One that has begun to do so since stays whole."""
    for unit in units:
        if any(is_scripts_function(unbound(hook)) for part in unit.module.modules() for hook in forward_hooks(part)):
            warnings.warn(
                f"A forward hook in `{unit.name}` runs only on the rank that holds that module, so other ranks lack "
                "what it collects. Register it, and let it collect, from the first batch on.",
                stacklevel=1,
            )
            return
