"""The steps of a window that have been captured but not yet run, so that several can share one schedule."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from lightning_pipe.capture.capture import Capture
from lightning_pipe.capture.ending import fill_written, materialize
from lightning_pipe.capture.pending import fill_pending
from lightning_pipe.comm import Topology
from lightning_pipe.graph.ir import Value
from lightning_pipe.runtime.execution import Execution
from lightning_pipe.runtime.passes import Pass, Training, commit_writes, store_results
from lightning_pipe.runtime.program import Program


@dataclass
class Waiting:
    """A step that has been captured but not yet run, with its program, so that it can share a later schedule."""

    session: object  # which its capture needs
    capture: Capture
    training: Training
    wanted: Pass
    program: Program
    written: list[Tensor]  # the weights of the job's writes
    pending: dict[Value, Value] = field(default_factory=dict)  # the next step's constants, by the values that they are


def can_share_schedule(program: Program) -> bool:
    """Whether several accumulated batches that have this program may run as one schedule.

    Not with a barrier, at which all their activations would be held at once, nor if a call's shapes depend on its data,
    which may force a pass to be repeated.
    """
    has_one_schedule = program.main is not None and (program.barrier is None or len(program.phases) == 1)
    return has_one_schedule and not program.is_shaped_by_data


def run_together(
    steps: Sequence[Waiting], execute: Callable[[Sequence[tuple[Program, Pass]]], list[Execution]], topology: Topology
) -> None:
    """Execute postponed steps in as few schedules as possible, and give their deferred tensors their data."""
    group, results = topology.pipeline, []
    with steps[-1].training.computing():
        for sharing in _group_steps(steps):
            for step, execution in zip(sharing, execute([(each.program, each.wanted) for each in sharing])):
                commit_writes(execution, step.written.__getitem__, group.rank)
                results.append((execution, step.wanted.shared))
        store_results(results, group)
    for step in steps:
        fill_pending(step.pending)
    fill_written(steps[-1].capture.recorder)
    materialize(steps[-1].capture)


def _group_steps(steps: Sequence[Waiting]) -> list[list[Waiting]]:
    """Split a window's postponed steps into runs of consecutive ones that can share one schedule."""
    groups: list[list[Waiting]] = []
    for step in steps:
        if groups and all(_can_follow(each, step.program) for each in {each.program for each in groups[-1]}):
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups


def _can_follow(earlier: Program, later: Program) -> bool:
    """Whether two steps' programs can run as one schedule.

    Their stages must be on the same ranks, and only one stage may use each buffer that `earlier` writes to.
    """
    assert earlier.main is not None
    assert later.main is not None
    if earlier.main.placement != later.main.placement:
        return False
    if not earlier.writes:
        return True
    before, after = _stages_of_weights(earlier), _stages_of_weights(later)
    stages = (before[name] | after[name] for name, _, _ in earlier.writes)
    return all(len(each) == 1 and None not in each for each in stages)


def _stages_of_weights(program: Program) -> dict[str, set[int | None]]:
    """For each weight or buffer, the stages of the main phase that read or write it.

    None stands for any other use: inside a unit, in another phase, or with a gradient.
    """
    found: dict[str, set[int | None]] = defaultdict(set)
    written = {value: name for name, _, value in program.writes}
    for phase in program.phases:
        for index, stage in enumerate(phase.stages):
            place = index if phase is program.main else None
            for value in stage.given:
                if value.weight is not None:
                    found[value.weight].add(None if value.grad else place)
            for name in (written[value] for value, _ in stage.kept if value in written):
                found[name].add(place)
            for name in (name for each in stage.nodes if each.node.call for name in each.node.call.weights):
                found[name].add(None)
    return found


def chain_writes(executions: Sequence[Execution], rank: int) -> None:
    """Link steps that share a schedule, so that each reads the values that the earlier ones write to buffers."""
    latest: dict[str, tuple[Execution, Value]] = {}
    for execution in executions:
        execution.earlier_writes = dict(latest)
        latest |= {name: (execution, value) for name, holder, value in execution.program.writes if holder == rank}
