"""The loop that performs this rank's actions in a schedule's order. It serves every schedule and phase."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch

from lightning_pipe.comm import Message, PointToPoint, Topology
from lightning_pipe.compat.python import add_note
from lightning_pipe.runtime.distributed_tensors import from_wire, to_wire, whole
from lightning_pipe.runtime.execution import Execution
from lightning_pipe.runtime.observer import Observer
from lightning_pipe.runtime.program import Phase
from lightning_pipe.schedule import Action, Kind, Schedule, forward_only

_Work = tuple[Execution, Phase, int]  # a schedule's microbatch: its step's execution, its phase and its index
_EMPTY = Message(None, [])


@lru_cache(maxsize=256)
def _one_way(placement: tuple[int, ...], count: int) -> Schedule:
    """A forward-only schedule for `count` microbatches, through stages on the ranks in `placement`.

    With several microbatches, later stages acknowledge each, so that early stages do not pile up activations.
    """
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

    def __init__(self, topology: Topology, observer: Observer, schedule_of: Callable[[Phase, int], Schedule]) -> None:
        self._topology, self._observer, self._schedule_of = topology, observer, schedule_of
        self._rank = topology.pipeline.rank
        self.is_in_last_backward = False  # the running pass is expected to complete some weights' gradients

    def execute(self, executions: Sequence[Execution]) -> None:
        """Run these programs forward and backward. Those of a window's waiting steps share one schedule."""
        with torch.enable_grad():
            for execution in executions:
                phases, main = execution.program.phases, execution.program.main
                for phase in phases[: phases.index(main)] if main else phases:
                    self._forward(execution, phase)
            if (first := executions[0].program.main) is not None:
                microbatches = [
                    (execution, main, each)
                    for execution in executions
                    if (main := execution.program.main)
                    for each in range(main.count)
                ]
                self._follow(self._schedule_of(first, len(microbatches)), microbatches)
            for execution in executions:
                phases, main = execution.program.phases, execution.program.main
                for phase in phases[phases.index(main) + 1 :] if main else ():
                    self._forward(execution, phase)
                for phase in reversed(phases):
                    if phase.learns and phase is not main and self._has_work_backward(execution, phase):
                        self._backward(execution, phase)
        self.is_in_last_backward = False

    def _has_work_backward(self, execution: Execution, phase: Phase) -> bool:
        """Whether a phase needs its own backward pass. One that only adds up the microbatches' losses does not."""
        tail = execution.program.tail
        if tail is None:
            return True
        settled = {*tail.terms, *(each for node in tail.nodes for each in node.outs)}
        nodes = (placed for stage in phase.stages for placed in stage.nodes if placed.learns)
        kept = (value for stage in phase.stages for value, _ in stage.kept)
        reached = (*(each for placed in nodes for each in placed.ins), *kept)
        return any(each in execution.program.learning and each not in settled for each in reached)

    def _forward(self, execution: Execution, phase: Phase) -> None:
        self._follow(_one_way(phase.placement, phase.count), [(execution, phase, each) for each in range(phase.count)])
        execution.end_phase(phase)

    def _backward(self, execution: Execution, phase: Phase) -> None:
        """Run all backward passes of a phase other than the main one, once its forward passes are done.

        Gradients flow one way, so it follows a forward-only schedule over the stages in reverse.
        """
        execution.begin_backward(phase)
        self._run_hooks(execution, phase)
        microbatches = [(execution, phase, each) for each in range(phase.count)]
        self._follow(_one_way(phase.placement[::-1], phase.count), microbatches, True)

    def _run_hooks(self, execution: Execution, phase: Phase) -> None:
        """Call the step's gradient hooks on this phase's tensors: on every rank, with the whole batch's gradient."""
        kept = {value for stage in phase.stages for value, _ in stage.kept}
        for index, value in reversed(execution.program.graph.hooked):
            if value in kept and value in execution.program.learning:
                owner = execution.program.ranks[value]
                own = execution.known[value].grad if owner == self._rank else None
                gradient = self._topology.pipeline.broadcast_object(
                    own if own is None else whole(own), owner, what="a hook's gradient"
                )
                hooks = (list(execution.job.slots)[index].hooks or {}) if gradient is not None else {}
                for hook in list(hooks.values()):
                    with torch.no_grad():
                        gradient = gradient if (returned := hook(gradient)) is None else returned
                if owner == self._rank:
                    execution.known[value].grad = gradient

    def _follow(self, schedule: Schedule, microbatches: Sequence[_Work], is_reversed: bool = False) -> None:
        if self._rank not in schedule.placement:
            return
        link, last = PointToPoint(self._topology.channels, schedule.placement), len(schedule.placement) - 1
        if schedule.name != "one_way":
            link.follow(schedule)
        observer = self._observer if microbatches[0][1].has_model else Observer()
        for action in schedule.actions[self._rank]:
            kind, position, number = action
            if kind is Kind.RETURN:
                link.recv_backward(position, number)
                link.send_backward(_EMPTY, position, number)
                continue
            action = Action(Kind.BACKWARD, last - position, number) if is_reversed else action
            self.is_in_last_backward = number == len(microbatches) - 1
            try:
                with observer.action(action):
                    self._perform(link, observer, action, microbatches[number], position, is_reversed)
            except Exception as error:
                add_note(error, f"in the {action.kind.name.lower()} pass of stage {action.stage}, microbatch {number}")
                raise
        link.flush()

    def _perform(
        self, link: PointToPoint, observer: Observer, action: Action, work: _Work, position: int, is_reversed: bool
    ) -> None:
        (kind, index, number), (execution, phase, microbatch) = action, work
        stage = phase.stages[index]
        if kind is Kind.WEIGHT_GRAD:
            return execution.weight_gradients(stage, microbatch)
        goes_on = is_reversed or kind is Kind.FORWARD
        message = (link.recv_forward if goes_on else link.recv_backward)(position, number)
        header, tensors = _EMPTY if message is None else from_wire(message, self._topology)
        observer.received()
        del message
        if kind is Kind.FORWARD:
            answer = Message(None, execution.forward(phase, stage, microbatch, tensors))
        else:
            present = iter(tensors)
            gradients = tensors if header is None else [next(present) if each else None for each in header]
            found = execution.backward(phase, stage, microbatch, gradients, kind is Kind.INPUT_GRAD)
            tensors = [each for each in found if each is not None]
            answer = Message(None if len(tensors) == len(found) else [each is not None for each in found], tensors)
        (link.send_forward if goes_on else link.send_backward)(to_wire(answer), position, number)
