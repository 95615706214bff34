"""A module spread over the ranks of a pipeline: probes each kind of step once, and then runs its batches."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pipe.comm import Topology
from lightning_pipe.compat.python import add_note
from lightning_pipe.engine.executor import Attend, Executor, intercepting
from lightning_pipe.engine.job import Job
from lightning_pipe.engine.planning import Decision, Planner, route_step
from lightning_pipe.engine.probe import Findings, Probe
from lightning_pipe.engine.recompute import recomputing
from lightning_pipe.engine.settle import settle
from lightning_pipe.engine.tuning import Recut, Tuning
from lightning_pipe.errors import PipeError
from lightning_pipe.options import Options
from lightning_pipe.patching import replaced
from lightning_pipe.plan.pieces import FREE
from lightning_pipe.plan.stages import Plan
from lightning_pipe.replay.call import BatchContext
from lightning_pipe.replay.chains import Chained
from lightning_pipe.replay.intercept import Interceptor
from lightning_pipe.replay.program import Program
from lightning_pipe.replay.randomness import private_generators, seed_all
from lightning_pipe.replay.route import Route
from lightning_pipe.replay.scratch import Scratch
from lightning_pipe.schedule import Action, Kind, Schedule, StageCost, build_schedule, forward_only, one_at_a_time
from lightning_pipe.weights.placement import Placement
from lightning_pipe.weights.tensor.agreement import check_gradients, check_outputs


@dataclass
class Course:
    """What is known about the way of one kind of step through the ranks."""

    findings: Findings
    route: Route
    schedule_name: str = "auto"
    costs: Sequence[StageCost] = ()
    # None for a call inside a step that runs on the whole batch, which has prepared the modules already.
    chains: dict[nn.Module, Chained] | None = None
    room: Sequence[float] | None = None  # of each rank for activations, where memory is short
    schedules: dict[tuple, Schedule] = field(default_factory=dict)


class Pipeline:
    def __init__(self, module: nn.Module, topology: Topology, options: Options) -> None:
        self.topology, self.options = topology, options
        self.placement = Placement(module, topology, options)
        self.plan: Plan | None = self.placement.fixed_plan
        sizes = topology.pipeline.size, topology.replicas.size
        self.tuning = Tuning(Planner(self.placement, options, *sizes, topology.device, self.plan), topology)
        self._compared: set[Hashable] = set()  # the kinds of step on which the tensor ranks were seen to agree
        self._planned_kind: Hashable = None
        self._collecting: list[nn.Module] = []
        self.is_working = False
        self.has_values = True  # or else only sizes, which serve for a plan
        self._running: Job | None = None
        self.courses: dict[Hashable, Course] = {}
        self.interceptor = Interceptor(topology.device)

    @property
    def ranks(self) -> int:
        """That it plans for."""
        return self.tuning.planner.ranks

    @property
    def microbatches(self) -> int:
        return self.tuning.planner.microbatches

    @contextmanager
    def working(self, is_working: bool = True) -> Iterator[None]:
        """Around the pipeline's own work within a step that runs on the whole batch."""
        with replaced(self, "is_working", is_working):
            yield

    @contextmanager
    def opened(self, is_resting: bool = False) -> Iterator[None]:
        """Around code that sees one model. An error ends the job or has struck all ranks, and leaves the store open."""
        if self.placement.members.store.is_open or self.topology.world.size == 1:
            yield
            return
        with self.working():
            self.placement.open(is_resting)
        try:
            yield
        except StopIteration:
            self._close_store()
            raise
        self._close_store()

    @contextmanager
    def closed(self, is_resting: Callable[[], bool] = bool) -> Iterator[None]:
        """Around work on each rank's own weights, which such code may ask for."""
        store = self.placement.members.store
        if not store.is_open or self.topology.closed:
            yield
            return
        self._close_store()
        try:
            yield
        finally:
            if not self.topology.closed and not store.is_open:
                with self.working():
                    self.placement.open(is_resting())

    def _close_store(self) -> None:
        with self.working():
            self.placement.close()

    def is_in_last_backward(self) -> bool:
        """Whether the running backward pass is expected to complete the batch's gradients."""
        job = self._running
        return job is not None and job.scales is not None and job.current == len(job.inputs) - 1

    def close(self) -> None:
        self.interceptor.close()

    def is_prepared(self, kind: Hashable) -> bool:
        return kind in self.courses or not self._needs_plan

    @property
    def _needs_plan(self) -> bool:
        planner = self.tuning.planner
        return planner.ranks > 1 or planner.options.memory_limit is not None or bool(planner.options.offloads)

    def prepare(
        self,
        kind: Hashable,
        job: Job,
        isolate: Callable[[Job], AbstractContextManager],
        optimizers: Sequence[Optimizer] | None,
        opened: Sequence[nn.Module] = (),
        recut: Recut | None = None,
    ) -> None:
        """Probe a kind of step. With `optimizers`, also plan by it and move the weights, on all replicas together.

        With `recut`, the plan may change `microbatches`.
        """
        topology, placement, planner = self.topology, self.placement, self.tuning.planner
        size, is_fixed = topology.pipeline.size, planner.fixed is not None
        if not self._needs_plan or (job.scales is None and (is_fixed or planner.ranks == 1)):
            optimizers = None
        group = topology.pipeline if optimizers is None else topology.world
        probe = Probe(topology, placement, group, isolate, planner.machine, self._collecting)
        follows = placement.fixed_plan is not None or (kind in self.courses and kind == self._planned_kind)
        with private_generators(topology.device):
            if optimizers is None:
                findings, decision = probe.run(job, None, opened), None
            else:
                findings, decision = self.tuning.decide(probe, job, recut, optimizers)
        if decision is not None and optimizers is not None:
            _refuse_split_statistics(placement, decision.plan)
            self._adopt(decision, optimizers)
            self._planned_kind = kind
            # Another replica's microbatch may have taken another path, and the plan is that of the first.
            follows = True
        fit = self.tuning.decision.fit if kind == self._planned_kind and self.tuning.decision else None
        route, name, costs, chains, room = route_step(
            findings, placement.weights, self.plan, fit, self.options, size, follows_plan=follows
        )
        findings.sum_up(placement.members.renormed)
        if kind not in self.courses or not opened:
            self.courses[kind] = Course(findings, route, name, costs, chains, room)
        else:
            vars(self.courses[kind]).update(vars(Course(findings, route, name, costs, chains, room)))
        # Shares of a sequence may differ in length, and all tensor ranks must build the same schedule.
        self.courses[kind].costs = topology.tensor.broadcast_object(costs)

    def _adopt(self, decision: Decision, optimizers: Sequence[Optimizer]) -> None:
        if self.placement.fixed_plan is None:
            self.plan = decision.plan
            self.placement.move(self.plan, optimizers)
            self.courses.clear()

    def run(self, kind: Hashable, job: Job) -> list[Any]:
        """Run each microbatch by itself, backward too if the job has scales. Returns what the step gave for each."""
        if self.topology.pipeline.size == 1:
            with (
                private_generators(self.topology.device),
                recomputing(job.recomputed, job.reentrant, job.checkpoints),
                replaced(self, "_running", job),
            ):
                outputs = [self._run_whole(job, microbatch) for microbatch in range(len(job.inputs))]
        else:
            course = self.courses[kind]
            context = self.context(course, job, Scratch(course.findings.scratch))
            with self.intercepting(course, job):
                executor = self.execute(course, job, context, in_sequence=course.findings.in_sequence)
            settle(context.values, self.topology.pipeline, self.topology.device)
            outputs = executor.outputs
        self.compare_tensor_ranks(kind, outputs, job.scales is not None)
        return outputs

    def compare_tensor_ranks(self, kind: Hashable, outputs: Sequence[Any], has_gradients: bool) -> None:
        if (tensor := self.topology.tensor).size > 1 and kind not in self._compared:
            self._compared.add(kind)
            check_outputs(outputs, tensor)
            if has_gradients:
                check_gradients(self.placement.weights.tensors, tensor)

    def _run_whole(self, job: Job, microbatch: int) -> Any:
        job.current = microbatch
        seed_all(job.seeds[microbatch], self.topology.device)
        try:
            with job.tracer.action(Action(Kind.FORWARD, 0, microbatch)), job.precision():
                output = job.step(job.inputs[microbatch])
            if job.scales is not None and (roots := job.roots_of(output)):
                [loss], scale = roots, job.scales[microbatch]
                if isinstance(scale, Tensor) or scale:
                    with job.tracer.action(Action(Kind.BACKWARD, 0, microbatch)):
                        loss.backward(torch.ones_like(loss) * scale)
        except Exception as error:
            add_note(error, f"in microbatch {microbatch}")
            raise
        return output

    def context(self, course: Course, job: Job, scratch: Scratch) -> BatchContext:
        findings, weights = course.findings, self.placement.current_weights()
        return BatchContext(
            weights, findings.tree.units, course.route, self.topology.device, scratch, job.roots_of,
            findings.draws_in_units,
        )  # fmt: skip

    def intercepting(self, course: Course, job: Job) -> AbstractContextManager:
        if course.chains is None:
            return nullcontext()
        return intercepting(self.interceptor, course.findings.tree, job, course.chains)

    def execute(
        self,
        course: Course,
        job: Job,
        context: BatchContext,
        attend: Attend | None = None,
        in_sequence: bool = False,
        programs: Sequence[Program] = (),
    ) -> Executor:
        """Run a job by its schedule, within `intercepting`. What it leaves is not settled yet."""
        executor = Executor(self.topology, self.interceptor, context, job, attend, programs)
        try:
            with private_generators(self.topology.device), replaced(self, "_running", job):
                executor.run(self._schedule(course, job, in_sequence))
        except BaseException:
            self.close()  # Lightning skips its teardown if an `on_exception` hook raises too
            raise
        finally:
            executor.close()
            context.scratch.close()
        for entries in executor.detours:
            course.route.learn(entries, course.findings.tree.units, context.weights)
        if executor.halt is None:
            course.route.note_use(executor.stages)
        else:
            context.values.clear()
            job.checkpoints.abandon()
        return executor

    def _schedule(self, course: Course, job: Job, in_sequence: bool) -> Schedule:
        ranks, count = course.route.ranks, len(job.inputs)
        key = len(ranks), count, in_sequence, job.scales is None
        if key not in course.schedules:
            if in_sequence:
                schedule = one_at_a_time(ranks, count, job.scales is not None)
                _warn_of_sequence(count)
            elif job.scales is None:
                schedule = forward_only(ranks, count)
            else:
                costs = [*course.costs, *[FREE] * len(ranks)][: len(ranks)]
                share = self.options.activation_memory
                schedule = build_schedule(course.schedule_name, ranks, count, costs, share, course.room)
            course.schedules[key] = schedule
        return course.schedules[key]


def _warn_of_sequence(microbatches: int) -> None:
    if microbatches > 1:
        warnings.warn(
            "The step changes state of the module and reads it in another stage, so its microbatches run one after "
            "the other, and each sees what the one before it left. The stages do not work in parallel. Update that "
            "state in a hook such as on_train_batch_end, or only after the step's last call of a submodule.",
            stacklevel=1,
        )


def _refuse_split_statistics(placement: Placement, plan: Plan) -> None:
    for name, holders in plan.holders.items():
        if len(holders) > 1 and name.endswith("running_mean") and name not in placement.pinned:
            raise PipeError(
                f"`{name}` is updated by stages on pipeline ranks {sorted(holders)}, whose copies would drift apart. "
                "Give each block a norm of its own, or put the blocks on one stage with split_points."
            )
