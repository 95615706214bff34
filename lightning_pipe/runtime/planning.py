"""Chooses a plan from the costs of a step's pieces. It needs no process group, so a dry run can plan for a cluster."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, NamedTuple

import torch

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import MICROBATCHES_PER_RANK, Options
from lightning_pipe.plan.costs import machine_of
from lightning_pipe.plan.fitting import Cutting, Fit, Problem, scheduled
from lightning_pipe.plan.memory import Sizes
from lightning_pipe.plan.pieces import Piece
from lightning_pipe.plan.report import describe_shortage
from lightning_pipe.plan.stages import Plan, cuts_at, discounted, draining_layout, following, make_plan, plan_of
from lightning_pipe.plan.timing import Timing, fastest, timed
from lightning_pipe.plan.update_time import UpdateTime
from lightning_pipe.runtime.slicing import Slicing
from lightning_pipe.schedule import Layout, StageCost, build_schedule, stage_costs
from lightning_pipe.schedule.simulator import price
from lightning_pipe.weights.placement import Placement

_LEAST_GAIN = 0.03  # of a step, beyond the noise, for which the weights move again
_PRICE_OF_A_CHANGE = 20  # for surveying and compiling anew, as a multiple of the pipeline's own work on one step


class Survey(NamedTuple):
    """A step's graph as the planner sees it, for one count of microbatches."""

    pieces: list[Piece]
    microbatches: int
    rows: int
    holds_all: bool  # every microbatch goes forward before any goes backward
    logits: int = 0  # the bytes of the whole batch's largest
    shares: int = 1  # into which the head would have to be divided, so that no stage holds up the others


class Decision(NamedTuple):
    plan: Plan
    microbatches: int  # in the batch that it was made for
    fit: Fit | None = None  # if memory was counted
    is_tight: bool = False  # the fastest plan did not fit


class SavedPlan(NamedTuple):
    """A chosen plan as plain values, from which it is rebuilt after a new survey or from a checkpoint."""

    settings: str
    pieces: list[str]
    schedule: str
    cuts: list[int]
    placement: list[int]
    microbatches: int
    timing: tuple[dict[str, tuple[float, float, float | None]], float] | None
    opened: list[str]  # the units that were too slow for one stage
    slicing: tuple[float, int]
    is_final: bool  # the costs have been timed, whether or not that changed anything


@dataclass
class Planner:
    """Chooses the cuts, schedule and count of microbatches for a pipeline of `ranks` on this kind of `device`."""

    placement: Placement
    options: Options
    ranks: int
    replicas: int
    device: torch.device
    fixed: Plan | None  # if the weights cannot move
    # Gives the sizes for some options, and is set once there are optimizers.
    sizes: Callable[[Options], Sizes] | None = None
    limit: float | None = None
    holds_all: bool = False
    window: int = 1  # the batches that may share a schedule
    saved_plan: SavedPlan | None = None
    slicing: Slicing | None = None  # once it is chosen
    holders: Mapping[str, frozenset[int]] | None = None  # where the weights would be, if the ranks are only imagined

    def __post_init__(self) -> None:
        self.machine, self.limit = machine_of(self.device), self.options.memory_limit
        self._batch = self._count = 0
        self.opened: list[str] = []
        self.microbatches = self.options.microbatch_count(self.ranks)
        if not self.machine.host_bytes:  # they are in host memory anyway
            self.options = replace(self.options, offloads=None)

    @property
    def settings(self) -> str:
        options = self.options
        chosen = options.microbatches, options.schedule, options.chunks_per_rank, options.split_points
        memory = options.activation_memory, options.memory_limit, options.offloads, options.recomputed
        return repr((self.ranks, self.device.type, *chosen, *memory))

    def resume(self, saved: Mapping[str, Any]) -> None:
        if saved.keys() == set(SavedPlan._fields) and saved["settings"] == self.settings:
            self.saved_plan = SavedPlan(**saved)
            self.microbatches, self.opened = saved["microbatches"], list(saved["opened"])
            self.slicing = Slicing(*saved["slicing"])

    def to_saved(self, plan: Plan, timing: Timing | None, is_final: bool) -> SavedPlan:
        names, layout = [piece.name for piece in plan.pieces], plan.layout
        cuts, placement, times = list(layout.cuts), list(layout.placement), timing and (timing.times, timing.overhead)
        most_bytes, shares = self.slicing or Slicing()
        return SavedPlan(
            self.settings, names, layout.schedule, cuts, placement, self.microbatches, times, self.opened,
            (most_bytes, shares), is_final,
        )  # fmt: skip

    def saved_for(self, pieces: Sequence[Piece]) -> SavedPlan | None:
        """The plan that was chosen earlier, in this run or in a checkpoint, if it was made for these same pieces."""
        saved = self.saved_plan
        return saved if saved and saved.pieces == [piece.name for piece in pieces] else None

    def timing_for(self, pieces: Sequence[Piece]) -> Timing | None:
        saved = self.saved_for(pieces)
        return Timing(*saved.timing) if saved and saved.timing else None

    def decide(
        self, pieces: list[Piece], cuttings: Sequence[Cutting], batch: int, is_training: bool
    ) -> Decision | None:
        """Choose the plan and the count of microbatches. None if the step has too few pieces to plan by.

        `cuttings` are the counts to choose from, and `pieces` were measured at the first. `batch` is its size in bytes.
        """
        if not is_training:
            count = cuttings[0].microbatches
            return Decision(self._fastest(pieces, count, None, None), count) if len(pieces) >= self.ranks else None
        if not pieces:
            return None
        self._batch, self._count = batch, cuttings[0].microbatches
        if self.fixed is None:
            saved = self.saved_for(pieces)
            layout = Layout(saved.schedule, tuple(saved.cuts), tuple(saved.placement)) if saved else None
            return self._choose(pieces, cuttings, self.timing_for(pieces), layout)
        if not self._counts_memory:
            return Decision(self.fixed, cuttings[0].microbatches)
        pieces, layout = following(pieces, self.fixed)
        holders = self.fixed.holders | dict.fromkeys(self.placement.pinned, frozenset(range(self.ranks)))
        problem = replace(self._problem(pieces, cuttings, 0.0), layout=layout, holders=holders)
        return self._fit(problem, self.fixed, layout, self.fixed.costs)

    @property
    def _counts_memory(self) -> bool:
        return self.limit is not None and self.sizes is not None

    def _update_time(self, pieces: Sequence[Piece]) -> UpdateTime:
        return UpdateTime(pieces, self.placement.weights.tensors, self.machine)

    def _fastest(self, pieces: list[Piece], count: int, overhead: float | None, update: UpdateTime | None) -> Plan:
        names, points = list(self.placement.weights.tensors), self.placement.split_points
        count = max(min(count, self.microbatches), min(self.ranks, self.microbatches))
        return make_plan(pieces, names, self.options, points, self.ranks, count, update, overhead)

    def _choose(
        self, pieces: list[Piece], cuttings: Sequence[Cutting], timing: Timing | None, layout: Layout | None
    ) -> Decision:
        """Choose the fastest training plan that fits the memory. A given `layout` is kept if it can be made to fit.

        `cuttings` are the counts of microbatches to choose from. A measured `timing` replaces the estimated costs.
        """
        pieces, overhead = (
            discounted(pieces) if timing is None else (timed(pieces, timing, self.machine), timing.overhead)
        )
        count, names = cuttings[0].microbatches, self.placement.weights.tensors
        is_open = self.options.schedule == "auto" and not self.options.split_points and len(pieces) >= self.ranks
        arguments = pieces, self.ranks, count, self.options.chunks_per_rank, overhead
        if layout is None and self.holds_all and is_open:
            plan = plan_of(pieces, draining_layout(*arguments), names)
        elif layout is None:
            plan = self._fastest(pieces, count * self.window, overhead, self._update_time(pieces))
        else:
            plan = plan_of(pieces, layout, names)
        if not self._counts_memory:
            return Decision(plan, count)
        problem = replace(self._problem(pieces, cuttings, overhead), cuts=cuts_at(pieces, self.placement.split_points))
        if layout is not None:
            options = replace(self.options, schedule=layout.schedule)
            kept = replace(problem, layout=layout, cuttings=cuttings[:1], options=options)
            if min(kept.as_it_is(layout, plan.costs).needed, kept.smallest().needed) <= problem.limit:
                problem = kept
        decision = self._fit(problem, plan, plan.layout, plan.costs)
        assert decision.fit is not None
        return decision._replace(plan=plan_of(pieces, decision.fit.layout, names))

    def _problem(self, pieces: Sequence[Piece], cuttings: Sequence[Cutting], overhead: float) -> Problem:
        assert self.limit is not None
        return Problem(
            pieces, self._sizes(self.options), self.options, self.ranks, self.machine, self.limit,
            cuttings[:1] if self.holds_all else cuttings, overhead, self._update_time(pieces),
            pinned=self.placement.pinned, holds_all=self.holds_all, window=self.window,
        )  # fmt: skip

    def _sizes(self, options: Options) -> Sizes:
        assert self.sizes is not None
        sizes = self.sizes(options)
        holders = None if self.fixed is not None else self.holders or self.placement.weights.holders
        is_joined = not self.holds_all and self.ranks > 1 and self._count < MICROBATCHES_PER_RANK * self.ranks
        return replace(sizes, batch=self._batch, batches=self.window if is_joined else 1, holders=holders)

    def _fit(self, problem: Problem, plan: Plan, layout: Layout, costs: Sequence[StageCost]) -> Decision:
        fit = problem.as_it_is(layout, costs)
        if is_tight := fit.needed > problem.limit:
            fit = problem.solve()
        if fit.needed > problem.limit:
            fit = problem.smallest()
            remedies = [text for text, other in self._others(problem) if _would_fit(other)]
            raise PipeConfigError(describe_shortage(fit, problem.limit, self.options.memory_limit is None, remedies))
        return Decision(plan, fit.cutting.microbatches, fit, is_tight)

    def _others(self, problem: Problem) -> Iterator[tuple[str, Problem]]:
        """When no plan fits in memory, yield candidate remedies, such as sharding, for the error message.

        Each is a phrase for the user, with the memory-fitting `problem` as it would then be.
        """
        options, update = self.options, self.options.update
        changes: dict[str, dict[str, Any]] = {}
        if options.offloads is False:
            changes["leave out offload_activations"] = {"offloads": None}
        if options.recomputed is not None:
            changes["leave out activation_checkpointing"] = {"recomputed": None}
        if options.schedule != "auto" or options.chunks_per_rank:
            changes["leave out schedule and chunks_per_rank"] = {"schedule": "auto", "chunks_per_rank": None}
        if self.replicas > 1 and update.sharding == "none":
            changes["set sharding='optimizer'"] = {"update": replace(update, sharding="optimizer")}
        if self.machine.host_bytes and not update.offload_optimizer:
            changes["set offload_optimizer=True"] = {"update": replace(update, offload_optimizer=True)}
        for text, change in changes.items():
            yield text, replace(problem, options=(other := replace(options, **change)), sizes=self._sizes(other))
        last, count = problem.cuttings[-1], problem.cuttings[-1].microbatches
        for factor in (2, 4, 8):
            text = f"make the batch {factor} times smaller, with accumulate_grad_batches"
            sizes = replace(problem.sizes, batch=self._batch // factor)
            smaller = last._replace(microbatches=max(count // factor, 1))
            if options.microbatches is not None:
                text, sizes = f"set num_microbatches={count * factor}, if the batch has the rows", problem.sizes
                smaller = Cutting(count * factor, last.scale / factor)
            if _would_fit(other_cut := replace(problem, sizes=replace(sizes, accumulates=True), cuttings=[smaller])):
                yield text, other_cut
                break
        if problem.layout is None and problem.cuts is not None:
            yield "leave out split_points", replace(problem, cuts=None)
        elif problem.layout is None:
            anew = replace(problem.sizes, holders=None)
            more = [replace(problem, ranks=self.ranks * factor, sizes=anew) for factor in (2, 4)]
            if (enough := next(filter(_would_fit, more), None)) is not None:
                yield f"use {enough.ranks} pipeline ranks", enough

    def improve(
        self, decision: Decision, timings: Sequence[Timing], staying: Sequence[str], steps: float
    ) -> Plan | None:
        """A new plan from measured `timings`, if it saves enough time in the remaining `steps`. Otherwise None.

        It must not move the weights that `staying` names.
        """
        pieces, count = decision.plan.pieces, decision.microbatches
        if decision.fit is not None and decision.fit.layout != decision.plan.layout:
            return None  # the step does not follow the plan's sequence of stages
        try:
            better = self._choose(
                pieces, [decision.fit.cutting if decision.fit else Cutting(count)], fastest(timings), None
            )
        except PipeConfigError:
            return None
        if any(better.plan.holders[name] != decision.plan.holders[name] for name in staying):
            return None
        times = [self._time(each, timings) for each in (decision, better)]
        gains = [1 - new / old for old, new in zip(*times)]
        noise = (median(gains) - min(gains)) / 2
        actions = 2 * self._scheduled(count) * len(decision.plan.stages) / self.ranks
        own_work = actions * median(each.overhead for each in timings)
        repays = median(gains) * min(times[0]) * steps > _PRICE_OF_A_CHANGE * own_work
        return better.plan if repays and median(gains) > _LEAST_GAIN + noise else None

    def _scheduled(self, microbatches: int) -> int:
        return scheduled(microbatches, 1 if self.holds_all else self.window, self.ranks, self.options)

    def _time(self, decision: Decision, timings: Sequence[Timing]) -> list[float]:
        """The simulated time of this plan's schedule and optimizer step, for each of the measured `timings`."""
        plan, fit, times = decision.plan, decision.fit, []
        layout, costs, room = plan.layout, fit.costs if fit else plan.costs, fit.room if fit else None
        name, share = ("gpipe", 1.0) if self.holds_all else (layout.schedule, self.options.activation_memory)
        actions = build_schedule(
            name, layout.placement, self._scheduled(decision.microbatches), costs, share, room
        ).actions
        again = fit.savings.recomputed if fit else frozenset()
        for timing in timings:
            pieces = timed(plan.pieces, timing, self.machine)
            costs = stage_costs([piece.repeating(again) for piece in pieces], layout.cuts)
            times.append(price(actions, layout.placement, costs, timing.overhead) + self._update_time(pieces)(layout))
        return times


def _would_fit(problem: Problem) -> bool:
    try:
        return problem.smallest().needed <= problem.limit
    except PipeConfigError:  # there are too few pieces for it
        return False
