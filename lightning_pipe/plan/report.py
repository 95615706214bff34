"""The table of stages that rank 0 prints."""

from collections.abc import Mapping

from torch import Tensor, nn

from lightning_pipe.plan.stages import Plan


def _short(count: float) -> str:
    for limit, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= limit:
            return f"{count / limit:.1f} {suffix}"
    return str(count)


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
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
    points = [pieces[0].name for pieces in plan.stages[1:]]
    sizes = f"{replicas} replica{'s' * (replicas > 1)}" + f" x {shards} tensor shards" * (shards > 1)
    return "\n".join([
        f"Pipeline of {ranks} ranks x {sizes}, {microbatches} microbatches",
        *table,
        f"To pin this plan: schedule={layout.schedule!r}, split_points={points!r}",
    ])  # fmt: skip
