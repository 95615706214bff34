"""What `lightning-pipe plan` prints for one layout: its simulated timeline, and each rank's idle time and memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from lightning_pipe import limits
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import Options
from lightning_pipe.plan.memory import RankMemory
from lightning_pipe.plan.report import table
from lightning_pipe.plan.usage import in_bytes
from lightning_pipe.schedule import Schedule, StageCost, Timeline, build_schedule, plan_layout, simulate, stage_costs


@dataclass(frozen=True)
class PlanSummary:
    """What `lightning-pipe plan` prints: the table of stages, the timeline and, given a model, each rank's memory."""

    stages: str
    timeline: Timeline
    basis: str
    peaks: Sequence[RankMemory] | None = None
    remarks: Sequence[str] = ()  # such as the order in which the step runs

    def describe_ranks(self) -> str:
        timeline = self.timeline
        if self.peaks is None:
            memory = [["peak activations"], *([f"{peak:.4g}"] for peak in timeline.peak_memory)]
            most = f"{max(timeline.peak_memory):.4g}"
        else:
            memory = [[*RankMemory._fields, "peak"], *(list(map(in_bytes, (*each, each.total))) for each in self.peaks)]
            most = in_bytes(max(each.activations for each in self.peaks))
        rows = [["rank", "idle", *memory[0]]]
        for rank, (actions, sizes) in enumerate(zip(timeline.actions, memory[1:])):
            busy = sum(end - start for _, start, end in actions)
            rows.append([str(rank), f"{max(0, 1 - busy / (timeline.makespan or 1)):.1%}", *sizes])
        return f"{table(rows)}\nBubble {timeline.bubble:.1%}, peak activations {most}\n{self.basis}"


def simulate_relative(schedule: Schedule, costs: Sequence[StageCost], memory_unit: float = 1.0) -> Timeline:
    """Simulate a schedule in relative time, where 1 is the average rank's forward pass of one microbatch.

    Activation sizes are divided by `memory_unit`.
    """
    unit = sum(cost.forward for cost in costs) / len(schedule.actions) or 1.0
    scaled = [
        replace(
            cost,
            forward=cost.forward / unit,
            input_grad=cost.input_grad / unit,
            weight_grad=cost.weight_grad / unit,
            transfer=cost.transfer / unit,
            activation=cost.activation / memory_unit,
        )
        for cost in costs
    ]
    return simulate(schedule, scaled)


def plan_without_model(options: Options, ranks: int, unit_count: int | None) -> PlanSummary:
    """Plan and simulate a pipeline of identical layers, for `lightning-pipe plan` without a config."""
    unit_count = unit_count or ranks * (options.chunks_per_rank or 2)
    limits.BARE_UNITS.check("--ranks x --chunks-per-rank", unit_count)
    units = [StageCost()] * unit_count
    stages = options.fewest_stages(ranks)
    if len(units) < stages:
        raise PipeConfigError(f"--units {len(units)} cannot fill {stages} stages. Give more units, or fewer ranks.")
    count, allowance = options.microbatch_count(ranks), options.activation_memory
    layout = plan_layout(units, ranks, count, options.schedule, options.chunks_per_rank, None, allowance)
    costs = stage_costs(units, layout.cuts)
    schedule = build_schedule(layout.schedule, layout.placement, count, costs, allowance)
    rows = [("stage", "rank", "units")]
    for stage, (first, end) in enumerate(pairwise([*layout.cuts, len(units)])):
        rows.append((str(stage), str(layout.placement[stage]), f"{first}-{end - 1}" if end - first > 1 else str(first)))
    return PlanSummary(
        f"Pipeline of {ranks} ranks, {count} microbatches, {len(units)} equal units\n{table(rows)}",
        simulate_relative(schedule, costs, len(units) / ranks),
        "Simulated with free transfers. A time or memory of 1 is one rank's share of one microbatch's forward pass.",
    )
