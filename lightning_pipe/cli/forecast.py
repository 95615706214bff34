"""What a plan is expected to cost: its simulated timeline, and each rank's idle time and memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from tqdm import tqdm

from lightning_pipe import limits
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import Options
from lightning_pipe.schedule import Schedule, StageCost, Timeline, build_schedule, plan_layout, simulate, stage_costs


@dataclass(frozen=True)
class Forecast:
    """`weights` has each rank's bytes of weights and gradients, and is None for bare sizes."""

    stages: str
    timeline: Timeline
    basis: str
    weights: Sequence[int] | None = None
    way: Sequence[str] = ()  # how the step runs

    def summary(self) -> str:
        timeline = self.timeline
        rows = [["rank", "idle", "peak activations"] + ["weights and gradients"] * (self.weights is not None)]
        for rank, (actions, peak) in enumerate(zip(timeline.actions, timeline.peak_memory)):
            busy = sum(end - start for _, start, end in actions)
            rows.append([str(rank), f"{max(0, 1 - busy / (timeline.makespan or 1)):.1%}", self._memory(peak)])
            if self.weights is not None:
                rows[-1].append(self._memory(self.weights[rank]))
        peak_text = self._memory(max(timeline.peak_memory))
        return f"{_table(rows)}\nBubble {timeline.bubble:.1%}, peak activations {peak_text}\n{self.basis}"

    def _memory(self, amount: float) -> str:
        if self.weights is None:
            return f"{amount:.4g}"
        return f"{amount:.0f}B" if amount < 1000 else tqdm.format_sizeof(amount, "B")


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)


def simulate_relative(schedule: Schedule, costs: Sequence[StageCost], memory_unit: float = 1.0) -> Timeline:
    """Costs are good only as ratios, so a time of 1 is the mean rank's forward pass of one microbatch."""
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


def forecast_sizes(options: Options, ranks: int, unit_count: int | None) -> Forecast:
    """For a model of equal units, whose forward and two backward halves take equally long."""
    unit_count = unit_count or ranks * (options.chunks_per_rank or 2)
    limits.BARE_UNITS.check("--ranks x --chunks-per-rank", unit_count)
    units = [StageCost()] * unit_count
    stages = ranks * (options.chunks_per_rank or (2 if options.schedule == "zbv" else 1))
    if len(units) < stages:
        raise PipeConfigError(f"--units {len(units)} cannot fill {stages} stages. Give more units, or fewer ranks.")
    count, allowance = options.microbatch_count(ranks), options.activation_memory
    layout = plan_layout(units, ranks, count, options.schedule, options.chunks_per_rank, None, allowance)
    costs = stage_costs(units, layout.cuts)
    schedule = build_schedule(layout.schedule, layout.placement, count, costs, allowance)
    rows = [("stage", "rank", "units")]
    for stage, (first, end) in enumerate(pairwise([*layout.cuts, len(units)])):
        rows.append((str(stage), str(layout.placement[stage]), f"{first}-{end - 1}" if end - first > 1 else str(first)))
    return Forecast(
        f"Pipeline of {ranks} ranks, {count} microbatches, {len(units)} equal units\n{_table(rows)}",
        simulate_relative(schedule, costs, len(units) / ranks),
        "Simulated with free transfers. A time or memory of 1 is one rank's share of one microbatch's forward pass.",
    )
