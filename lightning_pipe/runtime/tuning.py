"""Planning as the ranks do it together: they survey a step, agree on a plan, time it, and may change it once."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from operator import add
from statistics import fmean, median

import torch
from torch.optim import Optimizer

from lightning_pipe.comm import Topology
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.plan.fitting import Cutting
from lightning_pipe.plan.memory import Savings
from lightning_pipe.plan.report import describe_fit
from lightning_pipe.plan.timing import Timing, fastest
from lightning_pipe.plan.usage import storage_of
from lightning_pipe.runtime.observer import Observer
from lightning_pipe.runtime.offload import Offload
from lightning_pipe.runtime.planning import Decision, Planner, Survey
from lightning_pipe.runtime.slicing import Slicing
from lightning_pipe.runtime.stopwatch import Stopwatch, margins, timing_of
from lightning_pipe.tree import Arguments

_FINER = (2, 4, 8, 16)  # times as many microbatches as by default
_SLICES_IN_LIMIT = 32  # a slice of logits has about five copies at its peak
_FINEST_SLICE = 1 << 20  # bytes. It does not depend on the limit, so the one that a refusal names is enough.
_TIMED_BATCHES = 3  # after the first, which warms up


class Tuning:
    """Makes one run's plan with the other ranks, and times its first steps to improve it.

    Methods that say so are collective over the world, and rank 0 decides for all.
    """

    def __init__(self, planner: Planner, topology: Topology) -> None:
        self.planner, self._topology = planner, topology
        self.decision: Decision | None = None
        self._stream: torch.cuda.Stream | None = None
        self._watches: list[Stopwatch] = []
        self._batches = 0
        self._is_timed = False

    def decide(
        self, survey: Callable[[int], Survey], batch: int, optimizers: Sequence[Optimizer], is_training: bool
    ) -> Decision | None:
        """Choose the plan, the count of microbatches and the slices of the heads. Collective.

        `survey` measures the step for a count of microbatches, and `batch` is the batch's size in bytes.
        """
        planner, world = self.planner, self._topology.world
        if is_training and planner.limit is None and self._topology.device.type == "cuda":
            planner.limit = world.reduce_object(self._free_memory(optimizers), min, what="the free memory")
        counts = self.counts if is_training else [planner.microbatches]
        surveyed = cache(lambda slicing, count: survey(count))
        # The smallest microbatches are measured first, since larger ones may not fit.
        count, sizes = counts[-1] if planner.saved_plan is None else counts[0], self._slice_sizes(is_training)
        planner.slicing = first = Slicing(sizes[0], planner.saved_plan.slicing[1] if planner.saved_plan else 1)
        found = surveyed(first, count)
        logits, shares = world.broadcast_object((found.logits / counts[0], found.shares), what="the plan")
        candidates = [first, *(Slicing(each) for each in sizes[1:] if each < logits)]
        if shares > 1 and is_training and planner.saved_plan is None:
            with_shares = [each for one in candidates[:2] for each in (one._replace(shares=shares), one)]
            candidates = with_shares + candidates[2:]
        for slicing in candidates:
            planner.slicing, is_last = slicing, slicing is candidates[-1]
            with suppress(*() if is_last else [PipeConfigError]):
                decision, left = self._settle(partial(surveyed, slicing), counts, count, batch, is_training)
                if is_last or decision is None or _needs_no_other(slicing, decision):
                    counts = left
                    break
        self.tidy()
        if decision is not None and is_training:
            planner.microbatches = next((each for each in counts if each >= decision.microbatches), counts[-1])
            self.decision, saved = decision, planner.saved_for(decision.plan.pieces)
            timing = planner.timing_for(decision.plan.pieces)
            self._is_timed = bool(saved and saved.is_final)
            self._is_timed |= self.slicing.shares > 1  # the shares of one stage run as one, which no timing divides
            planner.saved_plan = planner.to_saved(decision.plan, timing, self._is_timed)
        return decision

    def _settle(
        self, survey: Callable[[int], Survey], counts: list[int], count: int, batch: int, is_training: bool
    ) -> tuple[Decision | None, list[int]]:
        """Survey and plan at `count` microbatches, and again at any other count that the planner then wants.

        Returns the decision, and those of the candidate `counts` that are not ruled out. `batch` is in bytes.
        """
        while True:
            choose = partial(self._choose, survey(count), counts, batch, is_training)
            decision, wanted, self.planner.holds_all = self._topology.world.together(
                lambda: None, choose, what="the plan"
            )
            if wanted is None:
                return decision, counts
            counts, count = [each for each in counts if each >= wanted], wanted

    def _slice_sizes(self, is_training: bool) -> list[float]:
        """The limits on the bytes of logits in a slice that a plan may choose from, the largest and fastest first."""
        planner = self.planner
        limited = [max(planner.limit / _SLICES_IN_LIMIT, _FINEST_SLICE), _FINEST_SLICE] if planner.limit else []
        default = math.inf if is_training or not limited else limited[0]
        first = planner.saved_plan.slicing[0] if planner.saved_plan else default
        return [first, *(each for each in dict.fromkeys(limited) if each < first)]

    @property
    def slicing_within_limit(self) -> Slicing:
        """The slicing of heads that a plan tries first if whole logits do not fit in memory."""
        return Slicing(self._slice_sizes(False)[0])

    @property
    def slicing(self) -> Slicing:
        """How heads are cut into slices of positions: as the plan has chosen.

        Before there is a plan, they get the smallest slices if memory is limited, and otherwise none.
        """
        return self.planner.slicing or Slicing(_FINEST_SLICE if self.is_limited else math.inf)

    def _choose(
        self, survey: Survey, counts: list[int], batch: int, is_training: bool, _: object
    ) -> tuple[Decision | None, int | None, bool]:
        """Have the planner choose a plan from one survey, and one of the `counts` of microbatches. `batch` is in bytes.

        Returns the decision, the count to survey next if this survey does not suit it, and whether all microbatches go
        forward before any goes backward.
        """
        planner, rows, measured = self.planner, survey.rows, math.ceil(survey.rows / survey.microbatches)
        planner.holds_all, planner.microbatches = survey.holds_all and is_training, counts[0]
        sizes = {min(count, rows): math.ceil(rows / min(count, rows)) for count in counts}
        cuttings = [Cutting(count, size / measured) for count, size in sizes.items()]
        decision = planner.decide(survey.pieces, cuttings, batch, is_training)
        if decision is None or (decision.microbatches == survey.microbatches == cuttings[0].microbatches):
            return decision, None, planner.holds_all
        wanted = next(each for each in counts if min(each, rows) == decision.microbatches)
        return (
            decision,
            None if wanted == counts[0] and sizes[decision.microbatches] == measured else wanted,
            planner.holds_all,
        )

    @property
    def counts(self) -> list[int]:
        """The counts of microbatches from which a plan for training may choose."""
        planner = self.planner
        is_free = planner.options.microbatches is None and self.is_limited
        return [planner.microbatches * factor for factor in (1, *_FINER * is_free)]

    @property
    def is_limited(self) -> bool:
        return self.planner.limit is not None and self.planner.limit < math.inf

    def _free_memory(self, optimizers: Sequence[Optimizer]) -> float:
        """The bytes of GPU memory that a plan may use: what is free, plus what weights and optimizer state take.

        Rounded down, so that small differences between runs rarely change the plan.
        """
        device = self._topology.device
        tensors = [*self.planner.placement.module.parameters(), *self.planner.placement.module.buffers()]
        tensors += Arguments([list(each.state.values()) for each in optimizers], {}).tensors
        storages = {storage_of(each) for each in tensors if each.device == device and not each.is_meta}
        foreign = torch.cuda.memory_allocated(device) - sum(each.nbytes() for each in storages if each is not None)
        usable = torch.cuda.get_device_properties(device).total_memory
        with suppress(AssertionError, AttributeError, RuntimeError):  # a build of torch that cannot ask the driver
            usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return float((usable - max(foreign, 0)) >> 26 << 26)

    def tidy(self) -> None:
        """Collect garbage, if memory is limited or steps have been timed for a new plan.

        Reference cycles left by trials hold memory, and weights that are to move to other ranks.
        """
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
        is_given = bool(options.split_points) and options.schedule != "auto"
        is_open = planner.fixed is None and planner.ranks > 1 and not is_given and self.decision is not None
        # A script's own hook may keep state for each bucket of gradients, and other cuts make other buckets.
        is_open &= not planner.holds_all and not callable(options.update.comm_hook)
        return is_open and not self._is_timed and not torch.are_deterministic_algorithms_enabled()

    def keep_plan(self) -> None:
        """Make the present plan final, so that no further steps are timed to improve it."""
        if (saved_plan := self.planner.saved_plan) is not None and self.decision is not None:
            self._watches, self._is_timed, self.planner.saved_plan = [], True, saved_plan._replace(is_final=True)

    @property
    def has_times(self) -> bool:
        return self._wants_timing and self._batches > _TIMED_BATCHES

    @contextmanager
    def observing(self, observer: Observer) -> Iterator[Observer]:
        """A context for a training pass. It wraps `observer` to offload activations and to time the first batches."""
        device, weights = self._topology.device, self.planner.placement.weights
        with ExitStack() as stack:
            if offloaded := self.savings.offloaded:
                self._stream = self._stream or torch.cuda.Stream(device)
                observer = Offload(observer, self._stream, offloaded)
            if self._wants_timing and self._batches and len(self._watches) < _TIMED_BATCHES:
                self._watches.append(observer := Stopwatch(observer, device, weights))
                stack.callback(self._watches[-1].close)
            self._batches += self._wants_timing
            yield observer

    def finds_better_plan(self, steps: float) -> bool:
        """Whether the timed batches suggest a plan that saves more in the remaining `steps` than the change costs.

        If so, it is saved for the next planning to adopt. Collective; call it once enough batches are timed
        (`has_times`), and not while gradients are being accumulated.
        """
        planner, decision, world = self.planner, self.decision, self._topology.world
        assert decision is not None
        timings = [self._timing(watch) for watch in self._watches]
        self._watches, self._is_timed = [], True
        staying = list(planner.placement.anchored())
        plan = world.together(
            lambda: None, lambda _: planner.improve(decision, timings, staying, steps), what="the timed plan"
        )
        timing = world.broadcast_object(plan and fastest(timings), what="the timed plan")
        planner.saved_plan = planner.to_saved(plan or decision.plan, timing, True)
        return plan is not None

    def _timing(self, watch: Stopwatch) -> Timing:
        pipeline, timed_actions = self._topology.pipeline, watch.timed_actions()
        all_margins = pipeline.reduce_object(margins(timed_actions), add, what="the timed plan")
        befores, afters = zip(*all_margins or [(0.0, 0.0)])
        # The last stage computes the loss after its units, which must not pass for overhead.
        own = timing_of(timed_actions, median(befores), sorted(afters)[(len(afters) - 1) // 2], self.savings.recomputed)
        timings = pipeline.reduce_object([own], add, what="the timed plan")
        times: dict[str, tuple[float, float, float | None]] = {}
        for name, (forward, backward, share) in (item for each in timings for item in each.times.items()):
            before = times.get(name, (0.0, 0.0, None))  # a unit may be called on several ranks
            times[name] = before[0] + forward, before[1] + backward, share
        return Timing(times, fmean(each.overhead for each in timings))


def _needs_no_other(slicing: Slicing, decision: Decision) -> bool:
    """Whether to accept the plan that was made with this slicing of heads, and try no other slicing.

    Yes if slices alone have made it fit in memory. A head that is whole, or in shares, must leave room for the fastest
    plan, and shares must have landed on several ranks.
    """
    if slicing.shares == 1:
        return slicing.most_bytes < math.inf or not decision.is_tight
    rows = zip(decision.plan.layout.placement, decision.plan.stages)
    ranks = {rank for rank, pieces in rows for piece in pieces for call in piece.calls if call.is_share}
    return len(ranks) > 1 and not decision.is_tight
