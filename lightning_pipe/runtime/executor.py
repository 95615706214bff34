"""Takes this rank through the schedules of some runs. One loop serves every schedule and phase."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from lightning_pipe.comm import Message, PointToPoint, Topology
from lightning_pipe.compat.python import add_note
from lightning_pipe.runtime.distributed_tensors import from_wire, to_wire, whole
from lightning_pipe.runtime.program import Phase
from lightning_pipe.runtime.run import Run
from lightning_pipe.runtime.tracer import Tracer
from lightning_pipe.schedule import Action, Kind, Schedule, forward_only

Slot = tuple[Run, Phase, int]  # what a schedule's microbatch is
_EMPTY = Message(None, [])


@lru_cache(maxsize=256)
def _one_way(placement: tuple[int, ...], count: int) -> Schedule:
    """A forward-only schedule. With several microbatches, ranks wait for replies, so that none runs far ahead."""
    if count > 1 and len(set(placement)) > 1:
        return forward_only(placement, count)
    ranks, stages = range(max(placement) + 1), list(enumerate(placement))
    actions = [
        [Action(Kind.FORWARD, stage, each) for each in range(count) for stage, at in stages if at == rank]
        for rank in ranks
    ]
    return Schedule("one_way", placement, count, tuple(map(tuple, actions)))


class Executor:
    """Performs this rank's forward and backward actions in the schedule's order, with their sends and receives.

    `schedule_of` gives the training schedule for a phase and a count of microbatches.
    """

    def __init__(self, topology: Topology, tracer: Tracer, schedule_of: Callable[[Phase, int], Schedule]) -> None:
        self._topology, self._tracer, self._schedule_of = topology, tracer, schedule_of
        self._rank = topology.pipeline.rank
        self.is_in_last_backward = False  # the running pass is expected to complete some weights' gradients

    def execute(self, runs: Sequence[Run]) -> None:
        """Run all phases of these runs, forward and backward. Their main phases share one schedule and placement."""
        with torch.enable_grad():
            for run in runs:
                phases, main = run.program.phases, run.program.main
                for phase in phases[: phases.index(main)] if main else phases:
                    self._forward(run, phase)
            if (first := runs[0].program.main) is not None:
                slots = [(run, main, each) for run in runs if (main := run.program.main) for each in range(main.count)]
                self._follow(self._schedule_of(first, len(slots)), slots)
            for run in runs:
                phases, main = run.program.phases, run.program.main
                for phase in phases[phases.index(main) + 1 :] if main else ():
                    self._forward(run, phase)
                for phase in reversed(phases):
                    if phase.learns and phase is not main and self._has_work_backward(run, phase):
                        self._backward(run, phase)
        self.is_in_last_backward = False

    def _has_work_backward(self, run: Run, phase: Phase) -> bool:
        """Whether a phase needs its own backward pass. One that only adds up the microbatches' losses does not."""
        tail = run.program.tail
        if tail is None:
            return True
        settled = {*tail.terms, *(each for node in tail.nodes for each in node.outs)}
        steps = (step for stage in phase.stages for step in stage.steps if step.learns)
        kept = (value for stage in phase.stages for value, _ in stage.kept)
        reached = (*(each for step in steps for each in step.ins), *kept)
        return any(each in run.program.learning and each not in settled for each in reached)

    def _forward(self, run: Run, phase: Phase) -> None:
        self._follow(_one_way(phase.placement, phase.count), [(run, phase, each) for each in range(phase.count)])
        run.end_phase(phase)

    def _backward(self, run: Run, phase: Phase) -> None:
        """Run a phase's backward pass by itself, as a forward-only schedule through its stages in reverse."""
        run.begin_backward(phase)
        self._run_hooks(run, phase)
        self._follow(
            _one_way(phase.placement[::-1], phase.count), [(run, phase, each) for each in range(phase.count)], True
        )

    def _run_hooks(self, run: Run, phase: Phase) -> None:
        """Run the step's hooks on the phase's tensors, on every rank, with the whole batch's gradient."""
        kept = {value for stage in phase.stages for value, _ in stage.kept}
        for slot, value in reversed(run.program.graph.hooked):
            if value in kept and value in run.program.learning:
                owner = run.program.ranks[value]
                own = run.known[value].grad if owner == self._rank else None
                gradient = self._topology.pipeline.broadcast_object(
                    own if own is None else whole(own), owner, what="a hook's gradient"
                )
                for hook in list((list(run.job.slots)[slot].hooks or {}).values()) if gradient is not None else ():
                    with torch.no_grad():
                        gradient = gradient if (returned := hook(gradient)) is None else returned
                if owner == self._rank:
                    run.known[value].grad = gradient

    def _follow(self, schedule: Schedule, slots: Sequence[Slot], is_reversed: bool = False) -> None:
        if self._rank not in schedule.placement:
            return
        link, last = PointToPoint(self._topology.channels, schedule.placement), len(schedule.placement) - 1
        if schedule.name != "one_way":
            link.follow(schedule)
        tracer = self._tracer if slots[0][1].has_model else Tracer()
        for action in schedule.actions[self._rank]:
            kind, place, number = action
            if kind is Kind.RETURN:
                link.recv_backward(place, number)
                link.send_backward(_EMPTY, place, number)
                continue
            action = Action(Kind.BACKWARD, last - place, number) if is_reversed else action
            self.is_in_last_backward = number == len(slots) - 1
            try:
                with tracer.action(action):
                    self._perform(link, tracer, action, slots[number], place, is_reversed)
            except Exception as error:
                add_note(error, f"in the {action.kind.name.lower()} pass of stage {action.stage}, microbatch {number}")
                raise
        link.flush()

    def _perform(
        self, link: PointToPoint, tracer: Tracer, action: Action, slot: Slot, place: int, is_reversed: bool
    ) -> None:
        (kind, index, number), (run, phase, microbatch) = action, slot
        stage = phase.stages[index]
        if kind is Kind.WEIGHT_GRAD:
            return run.weight_gradients(stage, microbatch)
        goes_on = is_reversed or kind is Kind.FORWARD
        message = (link.recv_forward if goes_on else link.recv_backward)(place, number)
        header, tensors = _EMPTY if message is None else from_wire(message, self._topology)
        tracer.received()
        del message
        if kind is Kind.FORWARD:
            answer = Message(None, run.forward(phase, stage, microbatch, tensors))
        else:
            present = iter(tensors)
            gradients = tensors if header is None else [next(present) if each else None for each in header]
            found: list[Tensor | None] = run.backward(phase, stage, microbatch, gradients, kind is Kind.INPUT_GRAD)
            tensors = [each for each in found if each is not None]
            answer = Message(None if len(tensors) == len(found) else [each is not None for each in found], tensors)
        (link.send_forward if goes_on else link.send_backward)(to_wire(answer), place, number)
