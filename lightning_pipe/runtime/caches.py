"""Caches of compiled programs and of schedules, so that later batches reuse them."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from lightning_pipe.graph.job import Job
from lightning_pipe.options import Options
from lightning_pipe.plan.fitting import Fit
from lightning_pipe.plan.pieces import FREE
from lightning_pipe.plan.stages import Plan
from lightning_pipe.runtime.program import Phase, Program
from lightning_pipe.schedule import Schedule, StageCost, build_schedule

_MOST_PROGRAMS = 256  # one for each length of sequence, as a rule


@dataclass
class CachedProgram:
    """A cache entry: a job's hash, by which the ranks compare their jobs, and its program once that is compiled."""

    digest: int
    program: Program | None = None


class ProgramCache:
    """The programs of the most recent jobs, so that a step with the same graph as an earlier one compiles nothing."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, CachedProgram] = OrderedDict()

    def entry(self, job: Job, microbatches: int, rows: int) -> CachedProgram:
        key = job.key, microbatches, rows
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = CachedProgram(job.digest())
            if len(self._entries) > _MOST_PROGRAMS:
                self._entries.popitem(last=False)
        else:
            self._entries.move_to_end(key)
        return entry

    def clear(self) -> None:
        self._entries.clear()


class ScheduleCache:
    """Builds and caches a plan's training schedules, one for each placement of stages and count of microbatches.

    `fit`, if given, is the plan as adapted to the memory limit, and takes precedence.
    """

    def __init__(self, options: Options, plan: Plan | None, fit: Fit | None) -> None:
        self._options, self._plan, self._fit = options, plan, fit
        self._schedules: dict[Hashable, Schedule] = {}

    def schedule(self, phase: Phase, microbatches: int) -> Schedule:
        placement, plan, fit = phase.placement, self._plan, self._fit
        if (key := (placement, microbatches)) not in self._schedules:
            name, room, share = self._options.schedule, None, self._options.activation_memory
            if fit is not None and fit.layout.placement == placement:
                name, costs, room = fit.layout.schedule, fit.costs, fit.room
            elif plan is not None and plan.layout.placement == placement:
                name, costs = plan.layout.schedule, plan.costs
            else:
                costs = unplanned_costs(phase)
            self._schedules[key] = build_schedule(name, placement, microbatches, costs, share, room)
        return self._schedules[key]

    def name_of(self, phase: Phase) -> str:
        return self.schedule(phase, phase.count).name


def unplanned_costs(phase: Phase) -> tuple[StageCost, ...]:
    """Rough stage costs, by counting calls, for a step whose stages are not the plan's, as when a module runs twice."""
    calls = [sum(placed.node.call is not None for placed in stage.nodes) for stage in phase.stages]
    return tuple(StageCost(each, each, each, each) if each else FREE for each in calls)
