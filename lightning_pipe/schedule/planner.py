"""Chooses the cuts, the placement and the schedule together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from lightning_pipe.schedule.bound import lower_bound
from lightning_pipe.schedule.build import WHOLE_BACKWARD, build_schedule, check_microbatches, schedule_name
from lightning_pipe.schedule.costs import StageCost, check_amount, stage_costs
from lightning_pipe.schedule.cuts import nearby_cuts
from lightning_pipe.schedule.layouts import Layout, first_layouts
from lightning_pipe.schedule.memory import (
    ROUNDING,
    check_activation_memory,
    full_allowance,
    least_activation_memory,
    least_memory,
    one_f_one_b_peak,
    too_little_memory,
)
from lightning_pipe.schedule.search import search_effort
from lightning_pipe.schedule.simulator import peak_memory, price

# Effort is counted in actions and never timed, so that every rank makes the same plan.
_BUDGET = 50_000  # for trying other cuts
_CEILING = 150_000  # beyond it, not even another schedule or placement is tried
_EFFORT_PER_LAYOUT = 100
_NEARBY = 24


def plan_layout(
    units: Sequence[StageCost],
    ranks: int,
    microbatches: int,
    schedule: str = "auto",
    chunks_per_rank: int | None = None,
    cuts: Sequence[int] | None = None,
    activation_memory: float = 1.0,
    action_overhead: float = 0.0,
    update_time: Callable[[Layout], float] | None = None,
) -> Layout:
    """The fastest layout that the settings leave open, by simulation.

    Args:
        units: The cost of each unit, in the order that they run.
        ranks: The ranks of the pipeline.
        microbatches: How many microbatches a batch is cut into.
        schedule: One of ``SCHEDULES``, or "auto".
        chunks_per_rank: The stages of each rank; None leaves it open.
        cuts: The index of each stage's first unit, starting with 0; None leaves them open.
        activation_memory: The allowance, as a multiple of what 1F1B's fullest rank holds.
        action_overhead: The runtime's fixed time for each action, in the unit of the costs.
        update_time: The time that follows a layout's last action, such as the optimizer's step on its slowest rank.
    """
    name = schedule_name(schedule)
    check_microbatches(microbatches)
    check_activation_memory(activation_memory)
    check_amount("action_overhead", action_overhead)
    layouts = first_layouts([unit.time for unit in units], ranks, microbatches, name, chunks_per_rank, cuts)
    if cuts is None:
        full = one_f_one_b_peak(units, ranks, microbatches)
    else:
        full = min(full_allowance(layout.placement, stage_costs(units, cuts), microbatches) for layout in layouts)
    unlimited = not full or (name in WHOLE_BACKWARD and activation_memory >= 1)
    allowance = math.inf if unlimited else full * activation_memory * ROUNDING
    update_time = update_time or (lambda layout: 0.0)
    planner = _Planner(units, microbatches, activation_memory, action_overhead, update_time, full, allowance)

    needed = min(map(planner.needed_activation_memory, layouts))
    if activation_memory < 1 and needed > activation_memory * ROUNDING:
        raise too_little_memory(activation_memory, needed)
    if len(layouts) == 1 and (cuts is not None or name in ("gpipe", "1f1b")):
        if activation_memory < 1:
            planner.consider(layouts[0])  # so that an order that cannot be built is refused here
        return layouts[0]
    for layout in sorted(layouts, key=planner.bound):
        planner.consider(layout)
    if cuts is None:
        planner.refine(layouts)
    return planner.best()


class _Score(NamedTuple):
    """A layout's score in the search: lower is better. Ties go to fewer stages, and to whole backward passes."""

    over_allowance: bool
    makespan: float
    stages: int
    split: bool


@dataclass
class _Planner:
    """The state of one search for a layout: its settings, the scores so far and the effort spent."""

    units: Sequence[StageCost]
    microbatches: int
    activation_memory: float
    overhead: float
    update_time: Callable[[Layout], float]
    full: float
    """The bytes that ``activation_memory=1`` stands for."""
    allowance: float
    scores: dict[Layout, _Score] = field(default_factory=dict)
    effort: int = 0

    def best(self) -> Layout:
        return min(self.scores, key=self.scores.__getitem__)

    def needed_activation_memory(self, layout: Layout) -> float:
        """The smallest ``activation_memory``, a multiple of 1F1B's peak, at which this layout fits a microbatch."""
        costs = stage_costs(self.units, layout.cuts)
        least = least_memory(layout.placement, costs)
        return least and max(least / self.full, least_activation_memory(layout.placement, costs))

    def bound(self, layout: Layout) -> float:
        costs, split = stage_costs(self.units, layout.cuts), layout.schedule not in WHOLE_BACKWARD
        return lower_bound(layout.placement, costs, self.microbatches, split, self.overhead) + self.update_time(layout)

    def consider(self, layout: Layout) -> None:
        """Build and simulate a layout's schedule and record its score, unless its lower bound shows it cannot win."""
        self.effort += _EFFORT_PER_LAYOUT
        if layout in self.scores:
            return
        if self.scores:
            best = min(self.scores.values())
            if not best.over_allowance and (self.effort > _CEILING or self.bound(layout) > best.makespan * ROUNDING):
                return
        if self.activation_memory < 1 and self.needed_activation_memory(layout) > self.activation_memory * ROUNDING:
            return
        costs, stages = stage_costs(self.units, layout.cuts), len(layout.placement)
        split = layout.schedule not in WHOLE_BACKWARD
        built = build_schedule(layout.schedule, layout.placement, self.microbatches, costs, self.activation_memory)
        searched = split or self.activation_memory < 1
        self.effort += search_effort(stages, self.microbatches) if searched else stages * self.microbatches
        time = price(built.actions, layout.placement, costs, self.overhead) + self.update_time(layout)
        makespan = float(f"{time:.10g}")  # rounded, so that the order of float additions does not decide a tie
        over_allowance = max(peak_memory(built.actions, costs)) > self.allowance
        self.scores[layout] = _Score(over_allowance, makespan, stages, split)

    def refine(self, layouts: list[Layout]) -> None:
        """Improve the cuts of the scored layouts by local search, the best layout first, within a budget of effort."""
        for layout in sorted((layout for layout in layouts if layout in self.scores), key=self.scores.__getitem__):
            self._climb(layout)

    def _climb(self, layout: Layout) -> None:
        """Hill-climb on one layout's cuts: move a unit between stages for as long as that improves its score."""
        times = [unit.time for unit in self.units]
        while self.effort < _BUDGET:
            options = [
                replace(layout, cuts=cuts)
                for cuts in islice(nearby_cuts(times, layout.cuts, layout.placement), _NEARBY)
            ]
            for option in sorted(options, key=self.bound):
                if self.effort < _BUDGET:
                    self.consider(option)
                if option in self.scores and self.scores[option] < self.scores[layout]:
                    layout = option
                    break
            else:
                return
