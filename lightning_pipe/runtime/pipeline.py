"""A module spread over the ranks of a pipeline, with its plan and its compiled programs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import or_
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pipe.capture.callees import Traces
from lightning_pipe.capture.ending import let_go
from lightning_pipe.capture.pending import take_over
from lightning_pipe.comm import Topology
from lightning_pipe.comm.script_ranks import as_replica, script_ranks
from lightning_pipe.compat import modes
from lightning_pipe.compat.lightning import rank_zero_warn
from lightning_pipe.graph.job import Job
from lightning_pipe.options import Options
from lightning_pipe.patching import replaced
from lightning_pipe.plan.pieces import find_pieces
from lightning_pipe.plan.stages import Plan
from lightning_pipe.randomness import private_generators, private_torch_generators, seed_all
from lightning_pipe.runtime.agreement import gather
from lightning_pipe.runtime.caches import ProgramCache, ScheduleCache
from lightning_pipe.runtime.compiler import compile_graph
from lightning_pipe.runtime.execution import Execution
from lightning_pipe.runtime.executor import Executor
from lightning_pipe.runtime.forecast import Forecast
from lightning_pipe.runtime.lowering import Lowering
from lightning_pipe.runtime.measuring import Measuring
from lightning_pipe.runtime.observer import Observer
from lightning_pipe.runtime.orders import describe_order
from lightning_pipe.runtime.passes import Pass, Training
from lightning_pipe.runtime.planning import Decision, Planner, Survey
from lightning_pipe.runtime.probe import Probe
from lightning_pipe.runtime.program import Program, StageLayout
from lightning_pipe.runtime.recompute import choose_recomputed
from lightning_pipe.runtime.retracing import Retracing, can_open
from lightning_pipe.runtime.row_analysis import RowAnalysis
from lightning_pipe.runtime.session import Session
from lightning_pipe.runtime.slicing import weigh_head
from lightning_pipe.runtime.trials import Trials
from lightning_pipe.runtime.tuning import Tuning
from lightning_pipe.runtime.waiting import Waiting, chain_writes, run_together
from lightning_pipe.weights.placement import Placement
from lightning_pipe.weights.remote import local_class
from lightning_pipe.weights.tensor.agreement import check_gradients, check_outputs
from lightning_pipe.weights.tensor.layers import joining_layers


class Pipeline:
    """A module spread over the ranks for one run of the Trainer, with its placement, plan and compiled programs.

    The trainer sets callbacks on it, such as `tell`, which prints a notice for the user.
    """

    placement_class = Placement
    trials_class = Trials

    def __init__(self, module: nn.Module, topology: Topology, options: Options) -> None:
        self.topology, self.options = topology, options
        self.placement = self.placement_class(module, topology, options)
        self.plan: Plan | None = self.placement.fixed_plan
        sizes = topology.pipeline.size, topology.replicas.size
        self.tuning = Tuning(Planner(self.placement, options, *sizes, topology.device, self.plan), topology)
        self.observer = Observer()
        self.session: Session | None = None
        self.waiting: list[Waiting] = []
        self.on_demand: Callable[[], None] = self.run_waiting  # when code outside a step needs their results
        self.most_microbatches = 0  # that a training schedule has had
        self.optimizers: Callable[[], Sequence[Optimizer]] = tuple
        self.plans_for_training: bool | None = None  # the kind of step that the next plan is made for, if any
        self.on_plan: Callable[[Decision, bool], None] = lambda decision, is_training: None
        self.tell: Callable[[Hashable, str], None] = lambda kind, text: None
        self._executor: Executor | None = None
        self._forecasts: dict[Hashable, Forecast] = defaultdict(Forecast)
        self._compared: set[Hashable] = set()
        self._is_linear: dict[Hashable, bool] = {}
        self.programs, self._schedules = ProgramCache(), ScheduleCache(options, self.plan, None)
        self.forget_model()

    def forget_model(self) -> None:
        """Reset the traces, probes and programs: at the start, and when a hook has changed the module's structure."""
        placement, module = self.placement, self.placement.module
        recomputed = choose_recomputed(module, self.options.recomputed)
        # Operations on these are not aten's, on the ranks that hold them.
        special = {
            name for name, each in placement.weights.tensors.items() if local_class(each) not in (nn.Parameter, Tensor)
        }
        special |= placement.distributed
        self.traces = Traces(
            module, placement.tree.opened, placement.closed, recomputed, special, joining_layers(module)
        )
        self.traces.splits_means = self.options.microbatches != 1 or bool(
            self.options.memory_limit or placement.divided
        )
        self.traces.opens_losses = self.topology.replicas.size > 1
        self._trials = self.trials_class(self.topology, placement.current_weights)
        self.probe = Probe(self._trials)
        self._retracing = retracing = Retracing(self.traces, self._trials, self.probe)
        self.row_analysis = RowAnalysis(self._trials, retracing)
        self._lowering = Lowering(
            retracing,
            self.row_analysis,
            lambda names: self.placement.weights.common_holders(names),
            lambda: self.tuning.slicing,
        )
        self.programs.clear()
        self._hooks_agreed: int | None = None

    @property
    def ranks(self) -> int:
        """The number of pipeline ranks that the plan is for. In a dry run it can exceed the number of processes."""
        return self.tuning.planner.ranks

    @property
    def microbatches(self) -> int:
        return self.tuning.planner.microbatches

    @property
    def microbatches_before_plan(self) -> int:
        """The count of microbatches for a step that may precede the plan: the largest, which is safest for memory."""
        is_unplanned = self.plans_for_training and self.tuning.planner.saved_plan is None
        return self.tuning.counts[-1] if is_unplanned else self.microbatches

    @property
    def needs_graph(self) -> bool:
        """Whether steps must be captured. If not, a step runs as ordinary eager code."""
        return self._needs_plan or self.microbatches > 1 or bool(self.traces.recomputed)

    @property
    def _needs_plan(self) -> bool:
        planner = self.tuning.planner
        return planner.ranks > 1 or planner.options.memory_limit is not None or bool(planner.options.offloads)

    @property
    def _may_move(self) -> bool:
        """Whether a plan that may move weights between ranks is still to come.

        Until then steps are hidden from torch's profiler, whose references to the weights would prevent the move.
        """
        return self._needs_plan and self.plans_for_training is not None

    # Steps

    @contextmanager
    def stepping(
        self, kind: Hashable, batch: Any, rows: int, training: Training | None, parts: int = 1
    ) -> Iterator[Session]:
        """A context for one call of a step, which gives its `Session`. `kind` identifies the hook and its loader.

        `rows` is a guess at the batch size, and `training` is None in evaluation. If `batch` is one of several `parts`
        of the loader's batch, it is not cut into microbatches.
        """
        if self._hooks_agreed != self.placement.closings:
            self._hooks_agreed = self.placement.closings
            self.traces.expect_hooks(frozenset().union(*gather(self.topology, self.traces.own_hooks())))
        session = Session(self, kind, batch, rows, training)
        session.parts, session.count = parts, session.count if parts == 1 else 1
        if self.waiting:
            self.waiting[-1].pending = take_over(self.waiting[-1].capture, session.capture)
        try:
            with (
                replaced(self, "session", session),
                modes.profiled(not self._may_move),
                replaced(script_ranks(self.topology), "call", session.capture.collective),
            ):
                yield session
        finally:
            session.close()

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """A context that seeds this rank's random generators for a step, and restores their states afterwards.

        The ranks of a replica pass the same `seed`, so that their steps draw the same numbers.
        """
        with private_generators(self.topology.device):
            seed_all(seed, self.topology.device)
            yield

    @property
    def is_capturing(self) -> bool:
        return self.session is not None and self.session.capture.is_running

    def forecast(self, kind: Hashable) -> Forecast:
        return self._forecasts[kind]

    def is_linear_in_gradients(self, kind: Hashable) -> bool:
        return self._is_linear.get(kind, False)

    def is_in_last_backward(self) -> bool:
        """Whether this rank is at the schedule's last microbatch, whose backward pass completes the gradients."""
        return self._executor is not None and self._executor.is_in_last_backward

    # The store of weights

    @property
    def is_store_open(self) -> bool:
        return self.placement.members.store.is_open

    def open_store(self, is_resting: bool = False) -> None:
        if not self.is_store_open:
            self.placement.open(is_resting)

    def close_store(self) -> None:
        if self.is_store_open:
            self.placement.close()

    @contextmanager
    def opened(self, is_resting: bool = False) -> Iterator[None]:
        """A context that opens the weight store, so that the code inside can use weights that other ranks hold.

        `is_resting` says that each replica has only its shard of the weights. After an error the store stays open,
        since closing is collective and other ranks may not get there.
        """
        if self.is_store_open or self.topology.world.size == 1 or self.is_capturing:
            yield
            return
        self.placement.open(is_resting)
        try:
            yield
        except StopIteration:
            self.placement.close()
            raise
        self.placement.close()

    @contextmanager
    def closed(self, is_resting: Callable[[], bool] = bool) -> Iterator[None]:
        """A context for work on each rank's own weights: it suspends any capture, and access to other ranks' weights.

        Outside a step, a store that was open is opened again afterwards. `is_resting()` then says whether each replica
        has only its shard of the weights.
        """
        if self.session is not None and self.is_capturing:
            with self.session.capture.suspended():
                self.session.synchronize()
                self.close_store()
                yield
            return
        if not self.is_store_open or self.topology.closed:
            yield
            return
        self.placement.close()
        try:
            yield
        finally:
            if not self.topology.closed:
                self.open_store(is_resting())

    # Programs

    def program(self, session: Session, job: Job) -> Program:
        entry, weights = self.programs.entry(job, session.count, session.rows), self.placement.current_weights()
        if entry.program is None:
            layout = self._layout()
            graph = self._lowering.lower(job, session.count, session.rows, layout.shares)
            entry.program = program = compile_graph(graph, weights, layout, self.topology.pipeline.size)
            graph.forget_data()
            # A training step's read meets the barrier that its backward pass will name.
            is_told = self.topology.pipeline.size > 1 and (bool(job.roots) or not session.is_training)
            if is_told and (text := describe_order(program, session.rows, self._schedules.name_of)):
                self.tell(session.kind, text)
        if job.roots:
            self._is_linear[session.kind] = entry.program.is_linear_in_gradients
        return entry.program

    def _layout(self) -> StageLayout:
        if self.plan is None or self.ranks != self.topology.pipeline.size:
            return StageLayout(range(self.topology.pipeline.size), {}, self.tuning.savings.recomputed)
        return self._layout_of(self.plan)

    def _layout_of(self, plan: Plan) -> StageLayout:
        pieces = [(stage, piece) for stage, row in enumerate(plan.stages) for piece in row][::-1]
        stages = {name: stage for stage, piece in pieces for name in piece.weights}
        shares = {str(call.unit): stage for stage, piece in pieces for call in piece.calls if call.is_share}
        return StageLayout(plan.layout.placement, stages, self.tuning.savings.recomputed, shares)

    def execute(self, passes: Sequence[tuple[Program, Pass]]) -> list[Execution]:
        """Run this rank's stages of the passes' programs. Several passes, of a window's steps, share one schedule."""
        topology, reentrant = self.topology, self.options.reentrant
        rank, device = topology.pipeline.rank, topology.device
        observed = self.tuning.observing(self.observer) if passes[0][1].job.roots else nullcontext(self.observer)
        count = sum(program.main.count for program, _ in passes if program.main is not None)
        self.most_microbatches = max(self.most_microbatches, count)
        is_random = any(program.is_random for program, _ in passes)
        profiled = modes.profiled(not self._may_move)
        with observed as observer, as_replica(topology), private_torch_generators(device, is_random), profiled:
            executions = [
                Execution(program, each.job, each.gradients, rank, device, observer, reentrant)
                for program, each in passes
            ]
            chain_writes(executions, rank)
            with replaced(self, "_executor", executor := Executor(topology, observer, self._schedules.schedule)):
                executor.execute(executions)
        return executions

    def run_waiting(self) -> None:
        """Run the postponed steps of an accumulation window, sharing schedules. Collective over a replica's ranks."""
        steps, self.waiting = self.waiting, []
        try:
            if steps:
                self.close_store()
                run_together(steps, self.execute, self.topology)
        finally:
            for step in steps:
                let_go(step.capture)

    def compare_tensor_ranks(self, kind: Hashable, results: Sequence[Tensor | None], has_gradients: bool) -> None:
        """Check that tensor ranks have equal `results`, and with `has_gradients` equal gradients of undivided weights.

        It does so only for the first step of each `kind`, such as training. Collective.
        """
        if (tensor := self.topology.tensor).size > 1 and kind not in self._compared:
            self._compared.add(kind)
            check_outputs(results, tensor)
            if has_gradients:
                check_gradients(self.placement.weights.tensors, tensor)

    def had_wrong_shapes(self, execution: Execution) -> bool:
        """Whether a call returned unexpected shapes for a microbatch, so that the pass must be repeated. Collective.

        From then on such calls run on the whole batch.
        """
        if not execution.program.is_shaped_by_data:
            return False
        kinds = execution.binder.mispredicted
        for group in (self.topology.pipeline, self.topology.tensor):
            kinds = group.reduce_object(kinds, or_, what="the microbatches' shapes")
        if kinds:
            self.row_analysis.unsplit |= kinds
            self.programs.clear()
        return bool(kinds)

    # Plans

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Restore a checkpoint's plan and opened units, so that a resumed run draws the same random numbers."""
        self.tuning.planner.resume(saved)
        names = self.tuning.planner.opened
        self.traces.opened.update(module for module, name in self.traces.names.items() if name in names)

    def wants_plan(self, is_training: bool) -> bool:
        return self._needs_plan and self.plans_for_training is is_training

    def plan_if_wanted(self, session: Session, job: Job, is_training: bool) -> None:
        """If a plan is due, make it from this job's costs and move the weights. Collective over the world."""
        if not self.wants_plan(is_training):
            return
        is_fit = bool(job.roots) if is_training else bool(job.nodes)
        if not all(self.topology.world.distinct(is_fit, what="the plan")):
            return
        self.close_store()
        optimizers, self.plans_for_training = self.optimizers(), None
        decision = self.tuning.decide(
            partial(self._survey_step, session, job), session.constant_bytes(job), optimizers, is_training
        )
        if decision is not None:
            self._adopt(decision, optimizers)
            session.count = self.microbatches if session.parts == 1 else 1
            session.capture.recorder.weights = self.placement.current_weights()
            self.programs.clear()
            self._schedules = ScheduleCache(self.options, self.plan, self.tuning.decision and self.tuning.decision.fit)
            self.on_plan(decision, is_training)

    def _adopt(self, decision: Decision, optimizers: Sequence[Optimizer]) -> None:
        if self.placement.fixed_plan is not None:
            return
        if self.placement.is_profiled():
            rank_zero_warn("The weights stay where they are, since a profiler that records shapes refers to them.")
            self.tuning.keep_plan()
        else:
            self.plan = decision.plan
            self.placement.move(self.plan, optimizers)

    def _survey_step(self, session: Session, job: Job, count: int) -> Survey:
        if session.parts == 1:
            return self._survey(job, session.rows, count)
        return self._survey(job, session.rows, 1)._replace(microbatches=session.parts, rows=session.parts)

    def _survey(self, job: Job, rows: int, count: int) -> Survey:
        """Measure a job's pieces at `count` microbatches, opening units that are too slow for one stage. Collective."""
        planner, placement = self.tuning.planner, self.placement
        measuring = Measuring(self._trials, self._retracing, planner.machine, self.tuning.counts[-1])
        stages = planner.options.expected_stages(planner.ranks)
        while True:
            graph = self._lowering.lower(job, count, rows)
            measured, times = measuring.measure(graph), defaultdict[str, float](float)
            for each in measured:
                times[each.node.label] += each.usage.cost.time
            tree = placement.tree.opening([each for each in self.traces.opened if each is not placement.module])
            closed = {node.call.module for node in graph.nodes if node.call and can_open(node)}
            slow = [
                each for each in tree.too_large(times, stages) if each in closed and each not in self.traces.recomputed
            ]
            if planner.fixed is not None or not slow:
                break
            self.traces.opened.update(slow)
            planner.opened = sorted({*planner.opened, *(self.traces.names[each] for each in slow)})
        pieces = find_pieces(measured, graph.nodes, tree.units, placement.weights, placement.pinned, planner.machine)
        logits, shares = weigh_head(measured, planner.ranks if planner.fixed is None else 1)
        program = compile_graph(graph, placement.current_weights(), self._layout(), self.topology.pipeline.size)
        graph.forget_data()
        cuts, found = graph.batching
        rows = max((each.rows for each in cuts.values()), default=1)
        # If it has fewer microbatches than were asked for, the batch cannot be cut any finer.
        rows = rows if found == count else found
        return Survey(pieces, found, rows, program.barrier is not None and found > 1, logits, shares)
