"""Moves cuts into blocks, where whole blocks leave some rank with clearly more work than the others."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from lightning_pipe.options import Options
from lightning_pipe.partition.plan import ACTION_OVERHEAD, Plan
from lightning_pipe.runtime.job import Job
from lightning_pipe.runtime.probe import Findings, Probe
from lightning_pipe.schedule import build_schedule, simulate
from lightning_pipe.schedule.costs import SPLIT_SURCHARGE, rank_totals

LEAST_GAIN = 0.02  # of the step time
LEAST_SECONDS = 4 * ACTION_OVERHEAD  # for each microbatch, to pay for replaying the body of a block

Planner = Callable[[Findings, Options, Sequence[str]], Plan | None]  # the last argument is the split points


def refine(
    findings: Findings, plan: Plan, options: Options, probe: Probe, job: Job, planner: Planner
) -> tuple[Findings, Plan]:
    """Collective, as the probe is. Returns what it was given, unless there is a clear gain."""
    if options.split_points or job.recomputed or not _is_uneven(plan):
        return findings, plan
    blocks = probe.divisible(findings, _called_once(plan))
    opened = probe.try_opening(job, findings, blocks) if blocks else None
    fine = opened and planner(opened, options, ())
    if fine is None or _step_time(fine, options) > (1 - LEAST_GAIN) * _step_time(plan, options):
        return findings, plan
    if _copies(fine) > _copies(plan):
        return findings, plan
    # Only the blocks that a cut runs through stay open.
    points, divided = [], []
    for before, pieces in zip(fine.stages, fine.stages[1:]):
        block = _block_of(pieces[0].name, blocks)
        is_inside = block is not None and block == _block_of(before[-1].name, blocks)
        points.append(pieces[0].name if is_inside or block is None else block)
        divided += [block] if block is not None and is_inside else []
    if (final := probe.try_opening(job, findings, divided)) is None:
        return findings, plan
    pinned = planner(final, replace(options, schedule=fine.layout.schedule), points)
    return (findings, plan) if pinned is None else (final, pinned)


def _is_uneven(plan: Plan) -> bool:
    loads = rank_totals(plan.layout.placement, [cost.time for cost in plan.costs])
    return max(loads) - fmean(loads) > max(LEAST_GAIN * max(loads), LEAST_SECONDS)


def _called_once(plan: Plan) -> list[str]:
    nodes = [node for stage in plan.stages for piece in stage for node in piece.nodes]
    repeated = {name for name, occurrence in nodes if occurrence}
    return [name for name, _ in nodes if name not in repeated]


def _block_of(piece: str, blocks: Sequence[str]) -> str | None:
    return next((block for block in blocks if piece.startswith(f"{block}.")), None)


def _copies(plan: Plan) -> int:
    return sum(map(len, plan.holders.values()))


def _step_time(plan: Plan, options: Options) -> float:
    layout, count = plan.layout, options.microbatch_count(max(plan.layout.placement) + 1)
    schedule = build_schedule(layout.schedule, layout.placement, count, plan.costs, options.activation_memory)
    return simulate(schedule, plan.costs, action_overhead=ACTION_OVERHEAD, split_surcharge=SPLIT_SURCHARGE).makespan
