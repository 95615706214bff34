"""What rank 0 prints of a plan."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from lightning_pipe.plan.fitting import HEADROOM, Fit
from lightning_pipe.plan.stages import Plan
from lightning_pipe.plan.usage import in_bytes


def _short(count: float) -> str:
    for limit, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= limit:
            return f"{count / limit:.1f} {suffix}"
    return str(count)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)


def _fullest(fit: Fit) -> str:
    rank = max(range(len(fit.peaks)), key=lambda rank: fit.peaks[rank].total)
    kinds = ", ".join(f"{kind} {in_bytes(size)}" for kind, size in fit.peaks[rank]._asdict().items() if size)
    text = f"{in_bytes(fit.peaks[rank].total)} on pipeline rank {rank} ({kinds})"
    is_start = max(fit.starting) > fit.peaks[rank].total
    return f"{in_bytes(max(fit.starting))} before the first step, then {text}" if is_start else text


def describe_fit(fit: Fit, limit: float, is_tight: bool) -> str:
    lines = [f"Predicted peak memory {_fullest(fit)}" + (f", within {in_bytes(limit)}" if limit < math.inf else "")]
    for verb, units in zip(("Recomputed", "Offloaded"), fit.savings):
        names = sorted(units, key=lambda name: (len(name), name))
        lines += [f"{verb}: {', '.join(names if len(names) <= 6 else [*names[:3], '...', *names[-2:]])}"] * bool(names)
    return "\n".join(lines + [f"The limit has shaped this plan, so pin memory_limit={limit:.0f} with it"] * is_tight)


def describe_shortage(smallest: Fit, limit: float, is_default: bool, remedies: Sequence[str]) -> str:
    needed = in_bytes(smallest.needed, math.ceil)
    given = f"the {in_bytes(limit)} that are free" if is_default else f"memory_limit={in_bytes(limit)}"
    ways = [f"set memory_limit='{needed}' if the devices have that much", *remedies]
    return (
        f"No plan fits {given}. The smallest needs {needed}: {_fullest(smallest)}, and {1 - HEADROOM:.0%} to spare. "
        f"To make it fit, {', or '.join(ways)}."
    )


def describe_plan(plan: Plan, tensors: Mapping[str, Tensor], replicas: int, shards: int, microbatches: int) -> str:
    layout = plan.layout
    ranks = max(layout.placement) + 1
    total = sum(cost.time for cost in plan.costs) or 1
    rows = [("stage", "rank", "modules", "parameters", "cost")]
    for stage, (rank, pieces, cost) in enumerate(zip(layout.placement, plan.stages, plan.costs)):
        names = [piece.name for piece in pieces]
        modules = ", ".join(names) if len(names) <= 2 else f"{names[0]} ... {names[-1]}"
        weights = [tensors[name] for name in {name for piece in pieces for name in piece.weights}]
        size = sum(weight.numel() for weight in weights if isinstance(weight, nn.Parameter))
        rows.append((str(stage), str(rank), modules, _short(size), f"{cost.time / total:.0%}"))
    points = [pieces[0].name for pieces in plan.stages[1:]]
    sizes = f"{replicas} replica{'s' * (replicas > 1)}" + f" x {shards} tensor shards" * (shards > 1)
    return "\n".join([
        f"Pipeline of {ranks} ranks x {sizes}, {microbatches} microbatches",
        table(rows),
        f"To pin this plan: schedule={layout.schedule!r}, split_points={points!r}",
    ])  # fmt: skip
