"""The ranks' part in planning: they probe, agree on a plan that fits, time it, and may change it once."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import add, or_
from statistics import fmean, median

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_pipe.comm import Topology
from lightning_pipe.engine.job import Job
from lightning_pipe.engine.offload import Offload
from lightning_pipe.engine.planning import Decision, Planner
from lightning_pipe.engine.probe import Findings, Probe, ProbeFailure
from lightning_pipe.engine.stopwatch import Stopwatch, margins, timing_of
from lightning_pipe.patching import replaced
from lightning_pipe.plan.fitting import HEADROOM, Cutting
from lightning_pipe.plan.memory import Savings, trial_memory
from lightning_pipe.plan.observer import state_of
from lightning_pipe.plan.pieces import find_pieces
from lightning_pipe.plan.report import describe_fit
from lightning_pipe.plan.stages import shares_of
from lightning_pipe.plan.timing import Timing, fastest
from lightning_pipe.plan.units import UnitTree
from lightning_pipe.plan.usage import bytes_of, storage_of
from lightning_pipe.tree import Arguments

Recut = Callable[[int], Job]  # the same batch, in at most so many microbatches
_FINER = (2, 4, 8, 16)  # times as many microbatches as by default
AUDITED_ROWS = 4  # at least, so that each half has two
_BATCH_COPIES = 3  # during a probe
_TIMED_BATCHES = 3  # after the first, which warms up


class Tuning:
    """For one run. Methods that say so are collective over the world, and rank 0 decides for all."""

    def __init__(self, planner: Planner, topology: Topology) -> None:
        self.planner, self._topology = planner, topology
        self.decision: Decision | None = None
        self._tree: UnitTree | None = None
        self._stream: torch.cuda.Stream | None = None
        self._watches: list[Stopwatch] = []
        self._batches = 0
        self._states: dict[str, object] = {}  # of the units, when the plan was made
        self._is_timed = False
        self._most_microbatches = math.inf  # that the step can take

    def decide(
        self, probe: Probe, job: Job, recut: Recut | None, optimizers: Sequence[Optimizer]
    ) -> tuple[Findings, Decision | None]:
        """Collective. If the plan wants other microbatches, they are probed too, so that its sizes are exact."""
        planner, world, is_training = self.planner, self._topology.world, job.scales is not None
        stages = None if planner.fixed is not None else planner.options.expected_stages(planner.ranks)
        if is_training and planner.limit is None and self._topology.device.type == "cuda":
            planner.limit = world.reduce_object(self._free_memory(optimizers), min, what="the free memory")
        planner.window = job.window
        first, rows = planner.microbatches, {planner.microbatches: job.rows}

        def cut(count: int) -> Job:
            return job if recut is None or count == first else recut(count)

        if is_training and planner.options.microbatches is None and self.is_limited:
            for count in (first * factor for factor in _FINER if first * factor <= self._most_microbatches):
                rows |= {count: found} if (found := cut(count).rows) not in rows.values() else {}
            rows = world.broadcast_object(rows, what="the plan")
            if len(rows) > 1 and planner.pin is None:
                rows = self._probeable(probe, cut(max(rows)), rows)
        while True:
            planner.microbatches = count = min(rows)
            findings = probe.run(cut(count), stages)
            self.tidy()
            cuttings = [_cutting(each, rows[count]) for each in rows.values()]
            choose = partial(planner.decide, findings, cuttings, _bytes(job.inputs), is_training)
            decision = world.together(lambda: None, lambda _, choose=choose: choose(), what="the plan")  # type: ignore[misc]
            if len(rows) == 1 or decision is None or decision.microbatches == len(rows[count]):
                break
            rows = {count: each for count, each in rows.items() if len(each) >= decision.microbatches}
        if decision is not None and is_training:
            self.decision, self._tree, pin = decision, findings.tree, planner.pin
            timing = planner.timing_for(decision.plan.pieces)
            self._is_timed = bool(pin and pin.is_final and pin.pieces == [each.name for each in decision.plan.pieces])
            planner.pin = planner.pinning(decision.plan, timing, self._is_timed)
        return findings, decision

    @property
    def is_limited(self) -> bool:
        return self.planner.limit is not None and self.planner.limit < math.inf

    def room_left(self) -> float:
        """On the device, under the limit."""
        device, limit = self._topology.device, self.planner.limit
        return math.inf if limit is None or device.type != "cuda" else limit - torch.cuda.memory_allocated(device)

    def _free_memory(self, optimizers: Sequence[Optimizer]) -> float:
        """With what the plan will count already. Rounded down, so that most runs on a card plan alike."""
        device = self._topology.device
        tensors = [*self.planner.placement.module.parameters(), *self.planner.placement.module.buffers()]
        tensors += Arguments([list(each.state.values()) for each in optimizers], {}).tensors
        storages = {storage_of(each) for each in tensors if each.device == device and not each.is_meta}
        foreign = torch.cuda.memory_allocated(device) - sum(each.nbytes() for each in storages if each is not None)
        usable = torch.cuda.get_device_properties(device).total_memory
        with suppress(AssertionError, AttributeError, RuntimeError):  # a build of torch that cannot ask the driver
            usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return float((usable - max(foreign, 0)) >> 26 << 26)

    def _probeable(self, probe: Probe, finest: Job, rows: dict[int, Sequence[int]]) -> dict[int, Sequence[int]]:
        """The counts for which the probe itself fits the limit, judging by one on the smallest microbatches."""
        planner, weights = self.planner, self.planner.placement.weights
        try:
            findings = probe.run(finest, None)
        except ProbeFailure:
            return rows
        pieces = find_pieces(findings.entries, findings.tree.units, weights, planner.placement.pinned, planner.machine)
        shares = shares_of(weights.tensors, planner.holders or weights.holders, planner.ranks)
        room = (planner.limit or 0) * HEADROOM - max(shares) - _BATCH_COPIES * _bytes(finest.inputs)
        needs = {count: trial_memory(pieces, each[0] / finest.rows[0], planner.ranks) for count, each in rows.items()}
        fewest = min((count for count in rows if needs[count] <= room), default=max(rows))
        fewest = self._topology.world.broadcast_object(fewest, what="the probe")
        return {count: each for count, each in rows.items() if count >= fewest}

    def must_plan_again(self, holds_all: bool, microbatches: int) -> bool:
        """Collective. The step may turn out to hold the whole batch's activations, or to need larger microbatches."""
        planner, decision, world = self.planner, self.decision, self._topology.world
        self.tidy()
        holds_all, microbatches = world.broadcast_object((holds_all, microbatches), what="the plan")
        is_news, planner.holds_all = holds_all and not planner.holds_all, holds_all or planner.holds_all
        if decision is None:
            return False
        has_chunks = is_news and len(decision.plan.stages) > planner.ranks
        is_slow = has_chunks and world.broadcast_object(planner.drains_faster_than(decision.plan), what="the plan")
        if (fit := decision.fit) is not None and microbatches < min(decision.microbatches, self._most_microbatches):
            is_news, self._most_microbatches = True, microbatches
        if not is_slow:
            if fit is None or not is_news:
                return False
            if found := world.together(lambda: None, lambda _: planner.as_it_runs(fit, microbatches), what="the plan"):
                self.decision = decision._replace(fit=found, microbatches=found.cutting.microbatches)
                return False
        if fit is not None:
            planner.microbatches = min(planner.options.microbatch_count(planner.ranks), microbatches)
        planner.pin = None
        return True

    def tidy(self) -> None:
        """Trials leave tensors in cycles, and graphs that keep weights which are about to move."""
        if self.is_limited or self._batches:
            gc.collect()

    def describe_memory(self) -> str | None:
        decision, limit = self.decision, self.planner.limit
        return describe_fit(decision.fit, limit, decision.is_tight) if decision and decision.fit and limit else None

    @property
    def savings(self) -> Savings:
        return self.decision.fit.savings if self.decision and self.decision.fit else Savings()

    @property
    def _wants_timing(self) -> bool:
        planner, options = self.planner, self.planner.options
        is_pinned = bool(options.split_points) and options.schedule != "auto"
        is_open = planner.fixed is None and planner.ranks > 1 and not is_pinned and self.decision is not None
        # A script's own hook may keep state for each bucket of gradients, and other cuts make other buckets.
        is_open &= not planner.holds_all and not callable(options.update.comm_hook)
        return is_open and not self._is_timed and not torch.are_deterministic_algorithms_enabled()

    def keep_plan(self) -> None:
        """Time nothing more, if there is a plan."""
        if (pin := self.planner.pin) is not None and self.decision is not None:
            self._watches, self._is_timed, self.planner.pin = [], True, pin._replace(is_final=True)

    @property
    def has_times(self) -> bool:
        return self._wants_timing and self._batches > _TIMED_BATCHES

    @contextmanager
    def applied(self, job: Job) -> Iterator[None]:
        """Around a training batch: have its job save the memory that was planned, and time it if it is an early one."""
        if self._tree is None or not (any(self.savings) or self._wants_timing):
            yield
            return
        units, device, weights = self._tree.units, self._topology.device, self.planner.placement.weights
        with ExitStack() as stack:
            modules = dict(self._tree.root.named_modules(remove_duplicate=False))  # a hook may have replaced some
            recomputed, offloaded = ([modules[x] for x in sorted(names) if x in modules] for names in self.savings)
            stack.enter_context(replaced(job, "recomputed", [*job.recomputed, *recomputed]))
            stack.callback(setattr, job, "tracer", job.tracer)
            if offloaded:
                self._stream = self._stream or torch.cuda.Stream(device)
                job.tracer = offload = Offload(job.tracer, self._stream)
                stack.enter_context(offload.of(offloaded))
            if self._wants_timing and not self._batches:
                self._states = {name: state_of(unit.module) for name, unit in units.items()}
            elif self._wants_timing and len(self._watches) < _TIMED_BATCHES:
                job.tracer = watch = Stopwatch(job.tracer, device)
                self._watches.append(watch)
                held = {name: each for name, each in weights.tensors.items() if weights.rank in weights.holders[name]}
                stack.enter_context(watch.watching(units.values(), held))
            self._batches += 1
            yield

    def finds_better_plan(self, steps: float) -> bool:
        """Collective, once it `has_times` and no gradients are pending. If true, the next probe leads to that plan.

        So many optimizer `steps` are left to repay the change.
        """
        planner, decision, world, tree = self.planner, self.decision, self._topology.world, self._tree
        assert decision is not None
        assert tree is not None
        timings = [self._timing(watch) for watch in self._watches]
        self._watches, self._is_timed = [], True
        # A unit's weights can move, but not what it has noted in its attributes since it began to run here.
        changed = {name for name, unit in tree.units.items() if state_of(unit.module) != self._states.get(name)}
        changed, self._states = world.reduce_object(changed, or_, what="the timed plan"), {}
        staying = [name for unit in changed for name in tree.units[unit].weights]
        staying += planner.placement.anchored()
        plan = world.together(
            lambda: None, lambda _: planner.improve(decision, timings, staying, steps), what="the timed plan"
        )
        timing = world.broadcast_object(plan and fastest(timings), what="the timed plan")
        planner.pin = planner.pinning(plan or decision.plan, timing, True)
        return plan is not None

    def _timing(self, watch: Stopwatch) -> Timing:
        pipeline, laps = self._topology.pipeline, watch.laps()
        heads, tails = zip(*pipeline.reduce_object(margins(laps), add, what="the timed plan") or [(0.0, 0.0)])
        # The last stage's tail has the loss, which must not pass for the usual.
        own = timing_of(laps, median(heads), sorted(tails)[(len(tails) - 1) // 2], self.savings.recomputed)
        timings = pipeline.reduce_object([own], add, what="the timed plan")
        times: dict[str, tuple[float, float, float | None]] = {}
        for name, (forward, backward, share) in (item for each in timings for item in each.times.items()):
            before = times.get(name, (0.0, 0.0, None))  # a unit may be called on several ranks
            times[name] = before[0] + forward, before[1] + backward, share
        return Timing(times, fmean(each.overhead for each in timings))


def _bytes(inputs: Sequence[object]) -> int:
    tensors: list[Tensor] = Arguments(inputs, {}).tensors
    return bytes_of({id(each): each for each in tensors}.values())


def _cutting(rows: Sequence[int], probed: Sequence[int]) -> Cutting:
    """The first microbatch is the largest."""
    audited = math.ceil(sum(rows) / max(sum(rows) // max(AUDITED_ROWS, rows[0]), 1))
    return Cutting(len(rows), rows[0] / max(probed[0], 1) or 1.0, audited / max(probed[0], 1))
