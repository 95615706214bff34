"""Runs one batch on this rank: any schedule, and then the microbatches that left the expected route."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_pipe.comm import Message, PointToPoint, Topology
from lightning_pipe.comm.objects import first_given
from lightning_pipe.compat.python import add_note
from lightning_pipe.engine.backward.passes import input_backward, whole_backward
from lightning_pipe.engine.distributed_tensors import from_wire, to_wire
from lightning_pipe.engine.job import Job
from lightning_pipe.engine.recompute import recomputing
from lightning_pipe.errors import PipeError
from lightning_pipe.plan.units import UnitTree
from lightning_pipe.replay.baton import Baton, pack_backward, pack_forward, unpack_backward, unpack_forward
from lightning_pipe.replay.call import BatchContext, Halt
from lightning_pipe.replay.chains import Chained
from lightning_pipe.replay.divergence import diverged
from lightning_pipe.replay.intercept import Interceptor
from lightning_pipe.replay.program import REST, Program, Unrepeatable
from lightning_pipe.replay.repeat import Repeat
from lightning_pipe.replay.run import Run
from lightning_pipe.replay.tape import Entry
from lightning_pipe.schedule import Action, Kind, Schedule

# One lap fetches what a call lacks and another brings it to the call, so a third without progress is in vain.
_MOST_IDLE_LAPS = 3
Attend = Callable[[Run], Any]
AnyRun = Run | Repeat


class Executor:
    """`attend` may stand in for the plain call of the step, to give the run a witness.

    The microbatches that one of `programs` has inputs for repeat its leader.
    """

    def __init__(
        self,
        topology: Topology,
        interceptor: Interceptor,
        context: BatchContext,
        job: Job,
        attend: Attend | None = None,
        programs: Sequence[Program] = (),
    ) -> None:
        self._topology, self._interceptor, self._context, self._job = topology, interceptor, context, job
        self._attend = attend or (lambda run: job.step(job.inputs[run.microbatch]))
        self._rank = topology.pipeline.rank
        self._link = PointToPoint(topology.channels, context.route.ranks)
        self.placement = self._link.placement
        self._runs: dict[int, Run] = {}
        self._programs = {microbatch: program for program in programs for microbatch in program.inputs}
        self._leaders: dict[int, Run] = {}
        self._repeats: dict[int, Repeat] = {}
        self._weight_passes: dict[tuple[int, int], Callable[[], None]] = {}
        # Once a microbatch is stuck at a stage, later ones wait too, so that the step's side effects keep their order.
        self._held_from = len(self._link.placement)
        self.outputs: list[Any] = [None] * len(job.inputs)
        self.detours: list[list[Entry]] = []  # the tapes of the microbatches that left the route
        self.stages = 0  # the most that a microbatch has needed
        self.halt: Halt | None = None  # the same on all ranks, once `run` has returned
        self.unfinished: list[int] = []  # the microbatches that the halt has kept from their backward pass
        self.finished: dict[int, AnyRun] = {}  # those whose backward is still to come, if the job has no scales

    def run(self, schedule: Schedule) -> None:
        self._link.follow(schedule)
        for action in schedule.actions[self._rank] if self._rank < len(schedule.actions) else ():
            with self._job.tracer.action(action):
                self._perform(action)
        if self._runs or self._repeats:
            self._share_halt()
        for run in sorted(self._runs.values(), key=lambda run: run.microbatch):
            if self.halt is None:
                self._finish_off_route(run)
        self.unfinished = sorted([*self._runs, *self._repeats])
        self._link.flush()

    def _share_halt(self) -> None:
        self.halt = self._topology.pipeline.reduce_object(self.halt, first_given, what="the end of the schedule")

    def drain(self, schedule: Schedule, gradients: Sequence[Mapping[int, Tensor]], keep: bool) -> None:
        """The backward passes of a job that ran forward only, from the gradients of each microbatch's roots.

        Gradients flow as activations would through the route in reverse, and `schedule` is the evaluation's for that.
        With `keep`, the graphs stay for another pass.
        """
        link, last = PointToPoint(self._topology.channels, schedule.placement), len(schedule.placement) - 1
        link.follow(schedule)
        for kind, place, microbatch in schedule.actions[self._rank]:
            if kind is Kind.RETURN:
                link.recv_backward(place, microbatch)
                link.send_backward(Message(None, []), place, microbatch)
            elif len(self.finished[microbatch].ranks) > last + 1:
                link.recv_forward(place, microbatch)
                link.send_forward(Message(None, []), place, microbatch)
            else:
                with self._job.tracer.action(Action(Kind.BACKWARD, last - place, microbatch)):
                    self._pass_back(link, place, self.finished[microbatch], gradients[microbatch], keep)
        for microbatch, run in sorted(self.finished.items()):
            if len(run.ranks) > last + 1:
                detour = PointToPoint(self._topology.channels, run.ranks[::-1])
                for place in (place for place, rank in enumerate(detour.placement) if rank == self._rank):
                    self._pass_back(detour, place, run, gradients[microbatch], keep)
        link.flush()
        if not keep:
            self.finished.clear()

    def _pass_back(self, link: PointToPoint, place: int, run: AnyRun, seeds: Mapping[int, Tensor], keep: bool) -> None:
        waiting, stage = run.boundary.gradients, len(link.placement) - 1 - place
        if (message := link.recv_forward(place, run.microbatch)) is not None:
            waiting.update(zip(*from_wire(message, self._topology)))
        self._job.tracer.received()
        self._differentiate(run, stage, Kind.BACKWARD, seeds, keep)
        link.send_forward(_message((list(waiting), list(waiting.values()))), place, run.microbatch)
        waiting.clear()

    def close(self) -> None:
        """Unwind the steps that an error left suspended."""
        for run in self._runs.values():
            if not run.done:
                self._interceptor.run = run
                run.abandon()
        self._interceptor.run = None
        self._runs.clear()
        self._repeats.clear()
        for leader in self._leaders.values():
            leader.witness = leader.boundary.program = None
        self._leaders, self._programs = {}, {}

    def _perform(self, action: Action) -> None:
        kind, stage, microbatch = action
        self._job.current = microbatch
        program = self._programs.get(microbatch)
        try:
            if kind is Kind.WEIGHT_GRAD:
                if (weight_pass := self._weight_passes.pop((stage, microbatch), None)) is not None:
                    weight_pass()
            elif program is not None and microbatch != program.leader:
                self._repeat(program, microbatch, stage, kind)
            elif kind is Kind.FORWARD:
                self._forward(self._run_of(microbatch), stage)
            else:
                self._backward(self._runs[microbatch], stage, kind)
        except Exception as error:
            add_note(error, f"in the {kind.name.lower()} pass of stage {stage}, microbatch {microbatch}")
            raise

    def _run_of(self, microbatch: int) -> Run:
        if microbatch not in self._runs:
            step = partial(_intercepted, self._interceptor, self._job, self._attend)
            self._runs[microbatch] = Run(self._context, microbatch, self._job.seeds[microbatch], step)
            if microbatch in self._programs:
                leader = self._leaders[microbatch] = self._runs[microbatch]
                leader.boundary.program = self._programs[microbatch]
        return self._runs[microbatch]

    def _resume(self, run: Run, how: Callable[[], None]) -> None:
        self._interceptor.run, self._job.current = run, run.microbatch
        try:
            how()
        except Halt as halt:
            self.halt = self.halt or halt.with_traceback(None)
            run.stalled = run.skipped = run.aborted = True
            run.tape.write([], None)
        finally:
            self._interceptor.run = None
        if run.done and run.output is not None:
            self.outputs[run.microbatch] = run.output

    def _advance(self, run: Run, stage: int) -> None:
        self._resume(run, partial(run.advance, stage))

    def _forward(self, run: Run, stage: int) -> None:
        received: Sequence[Tensor] = ()
        if (message := self._link.recv_forward(stage, run.microbatch)) is not None:
            unpack_forward(run, message := from_wire(message, self._topology))
            received = message.tensors if run.tape.end is None else ()
        self._job.tracer.received()
        program, was_done = run.boundary.program, run.done
        if program is not None:
            program.begin(stage, received)
        del message, received
        run.skipped = run.stalled = run.tape.end is None and (run.stalled or stage >= self._held_from)
        if run.skipped:
            run.tape.write([], None)
        else:
            self._advance(run, stage)
        if run.stalled:
            self._held_from = min(self._held_from, stage)
        baton = pack_forward(run, stage) if stage + 1 < len(run.ranks) else None
        if baton is not None:
            self._link.send_forward(_message(baton), stage, run.microbatch)
        if program is not None:
            if run.stalled or run.has_drawn_on_host or (baton is None and not run.done):
                program.refuse("the step leaves the route, or draws from Python's or NumPy's generator")
            if run.done and not was_done:
                program.finish(run.output)
            program.end(baton[1] if baton is not None and not run.done else ())

    def _backward(self, run: Run, stage: int, kind: Kind, link: PointToPoint | None = None) -> None:
        link = link or self._link
        if (message := link.recv_backward(stage, run.microbatch)) is not None:
            unpack_backward(run, from_wire(message, self._topology))
        self._job.tracer.received()
        if run.tape.end is not None:
            if not run.done:
                self._finish(run)
            if self._job.scales is not None:
                self._differentiate(run, stage, kind, {0: self._job.scales[run.microbatch]})
        if stage:
            link.send_backward(_message(pack_backward(run, stage)), stage, run.microbatch)
        if run.done and stage == run.ranks.index(self._rank):
            del self._runs[run.microbatch]
            self.stages = max(self.stages, run.tape.stages)
            if self._job.drains_later:
                self.finished[run.microbatch], run.output = run, None

    def _finish(self, run: Run) -> None:
        if (program := run.boundary.program) is not None:
            program.begin(REST)
        self._resume(run, run.finish)
        if program is not None:
            program.finish(run.output)
            program.end()

    def _repeat(self, program: Program, microbatch: int, stage: int, kind: Kind) -> None:
        """A message without a header says that the repeat has failed on some stage."""
        if (repeat := self._repeats.get(microbatch)) is None:
            repeat = self._repeats[microbatch] = program.new_repeat(
                microbatch, self._job.seeds[microbatch], self._leaders[program.leader].boundary
            )
        is_forward = kind is Kind.FORWARD
        message = (self._link.recv_forward if is_forward else self._link.recv_backward)(stage, microbatch)
        self._job.tracer.received()
        if message is not None:
            repeat.has_failed |= message.header is None
        if is_forward:
            if message is not None and not repeat.has_failed:
                repeat.draws.state, repeat.carried = message
            del message
            self._link.send_forward(self._repeat_forward(program, repeat, stage), stage, microbatch)
            return
        gradients = repeat.boundary.gradients
        if not repeat.has_failed:
            if message is not None:
                gradients.update(zip(*message))
            if not repeat.has_ended:
                self._perform_part(program, repeat, REST)
            if self._job.scales is not None:
                self._differentiate(repeat, stage, kind, {0: self._job.scales[microbatch]})
        header = None if repeat.has_failed else list(gradients)
        self._link.send_backward(Message(header, list(gradients.values())), stage, microbatch)
        gradients.clear()
        if not repeat.has_failed and stage == repeat.ranks.index(self._rank):
            del self._repeats[microbatch]
            if self._job.drains_later:
                self.finished[microbatch] = repeat

    def _repeat_forward(self, program: Program, repeat: Repeat, stage: int) -> Message:
        if not repeat.has_failed and stage < self._held_from:
            repeat.draws.enter()
            if self._perform_part(program, repeat, stage):
                repeat.draws.leave()
                sent, repeat.carried = repeat.carried, ()
                return Message(repeat.draws.state, sent)
        repeat.has_failed, self._held_from = True, min(self._held_from, stage)
        self.halt = self.halt or Unrepeatable()
        return Message(None, [])

    def _perform_part(self, program: Program, repeat: Repeat, stage: int) -> bool:
        """The leader is inside a call or has ended, so nothing is intercepted. Its witness halts a unit that logs."""
        leader = self._interceptor.run = self._leaders[program.leader]
        was_live, leader.is_live = leader.is_live, True
        try:
            with self._job.precision():
                return program.perform(repeat, stage)
        finally:
            self._interceptor.run, leader.is_live = None, was_live

    def _differentiate(self, run: AnyRun, stage: int, kind: Kind, seeds: Mapping[int, Any], keep: bool = False) -> None:
        run.boundary.seed(stage, seeds, self._context.device)
        roots, gradients, arrivals = run.boundary.backward_inputs(stage, keep)
        if kind is Kind.BACKWARD:
            whole_backward(roots, gradients, keep)
        elif roots:
            self._weight_passes[stage, run.microbatch] = input_backward(roots, gradients, arrivals)

    def _finish_off_route(self, run: Run) -> None:
        if not self.circle(run):
            self._share_halt()
            return
        self.detours.append(run.tape.entries)
        link = PointToPoint(self._topology.channels, run.ranks)
        for stage in reversed(range(len(run.ranks))):
            if run.ranks[stage] == self._rank:
                self._backward(run, stage, Kind.BACKWARD, link)

    def circle(self, run: Run, advance: Callable[[Run, int], None] | None = None) -> bool:
        """Pass the step round the ring until it ends. Any path through the model can be run this way.

        `advance` may stand in for the rank's turn. The result is false if a rank has aborted the run.
        """
        pipeline, idle_laps, length = self._topology.pipeline, 0, -1
        while True:
            last = len(run.ranks) - 1
            lap = [(run.ranks[last] + hop) % pipeline.size for hop in range(1, pipeline.size + 1)]
            run.ranks = run.ranks + lap
            link, stage = PointToPoint(self._topology.channels, run.ranks), last + 1 + lap.index(self._rank)
            if lap[-1] == self._rank:
                link.send_forward(_message(pack_forward(run, last)), last, run.microbatch)
            message = link.recv_forward(stage, run.microbatch)
            assert message is not None
            unpack_forward(run, from_wire(message, self._topology))
            run.skipped = run.aborted
            if run.aborted:
                run.tape.write([], None)
            else:
                (advance or self._advance)(run, stage)
            if lap[-1] != self._rank:
                link.send_forward(_message(pack_forward(run, stage)), stage, run.microbatch)
            end = (run.tape.end is not None, len(run.tape.entries)) if lap[-1] == self._rank else None
            states = pipeline.distinct((not run.aborted, end), what="the end of a lap")
            has_ended, now = next(end for _, end in states if end is not None)
            if has_ended or not all(state[0] for state in states):
                return all(state[0] for state in states)
            idle_laps, length = (idle_laps + 1 if now == length else 0), now
            if idle_laps >= _MOST_IDLE_LAPS:
                raise _stuck(run)

    def trial(self, microbatch: int) -> tuple[list[Entry], Exception | None]:
        """Run the step forward with no route. An error on any rank ends it on all, and leaves the channels usable."""
        run, errors = self._run_of(microbatch), []

        def attempt(how: Callable[[], None]) -> None:
            try:
                self._resume(run, how)
            except Exception as error:
                errors.append(error)

        def advance(run: Run, stage: int) -> None:
            attempt(partial(run.advance, stage))
            if errors:
                run.skipped = run.aborted = True
                run.tape.write([], None)

        if self._rank == 0:
            advance(run, 0)
        if self.circle(run, advance):
            link = PointToPoint(self._topology.channels, run.ranks)
            for stage in reversed(range(len(run.ranks) - self._topology.pipeline.size, len(run.ranks))):
                if run.ranks[stage] == self._rank:
                    if (message := link.recv_backward(stage, microbatch)) is not None:
                        unpack_backward(run, from_wire(message, self._topology))
                    attempt(run.finish)
                    if stage > len(run.ranks) - self._topology.pipeline.size:
                        link.send_backward(_message(pack_backward(run, stage)), stage, microbatch)
        self._link.flush()
        run.results = []  # or they would look as if the step had kept them
        return run.tape.entries, errors[0] if errors else None


@contextmanager
def intercepting(
    interceptor: Interceptor, tree: UnitTree, job: Job, chains: Mapping[nn.Module, Chained]
) -> Iterator[None]:
    """Prepare the modules for a batch."""
    # The body of an opened module is glue, which a reentrant checkpoint would hide.
    opened = [module for module in job.recomputed if module in tree.opened]
    closed = [module for module in job.recomputed if module not in tree.opened]
    with (
        recomputing(closed, job.reentrant, job.checkpoints),
        interceptor.installed(tree.units.values(), tree.opened, chains),
        recomputing(opened, False, job.checkpoints),
    ):
        yield


def _intercepted(interceptor: Interceptor, job: Job, attend: Attend, run: Run) -> Any:
    with job.precision(), interceptor:
        return attend(run)


def _message(baton: Baton) -> Message:
    return to_wire(Message(*baton))


def _stuck(run: Run) -> PipeError:
    name = run.tape.pause.signature[0] if run.tape.pause else "the step"
    return diverged(f"no rank has the tensors that `{name}` needs")
