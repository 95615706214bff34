"""The schedule search's last step: rejoins the two halves of a split backward wherever splitting gains no time."""

import math

from lightning_pipe.schedule.actions import Action, Kind, Orders
from lightning_pipe.schedule.search.graph import TaskGraph, Tasks

_Row = list[tuple[int, float]]
"""The tasks that a rank has yet to run, last first, each with the time by which another rank needs it done."""


def fused_orders(graph: TaskGraph, tasks: Tasks, makespan: float) -> Orders:
    """Convert ``tasks``, the search's one ordered list of all passes, to each rank's list of actions.

    The two halves of a split backward are rejoined wherever the batch still ends by ``makespan``.
    """
    rows = _deadlines(graph, tasks, makespan)
    orders: list[list[Action]] = [[] for _ in range(graph.ranks)]
    clocks = [0.0] * graph.ranks
    ends: list[list[float]] = [[] for _ in range(len(graph))]
    seen = [0] * len(graph)
    for task in tasks:
        microbatch = seen[task]
        seen[task] += 1
        if microbatch < len(ends[task]):
            continue  # a weight gradient that was moved up
        kind, stage, rank, parent = graph.kind[task], graph.stage[task], graph.rank[task], graph.parent[task]
        end = max(clocks[rank], ends[parent][microbatch] + graph.delay[task] if task else 0.0) + graph.time[task]
        _, deadline = rows[rank].pop()
        weights = graph.release[stage]
        # Weight gradients must add up in the same order whatever the schedule, so none may overtake an earlier one.
        if kind is Kind.INPUT_GRAD and len(ends[weights]) == microbatch:
            whole_end = end + graph.time[weights]
            if whole_end <= deadline and _pull_up(graph, rows[rank], weights, whole_end):
                kind, end = Kind.BACKWARD, whole_end
                ends[weights].append(end)
        ends[task].append(end)
        clocks[rank] = end
        orders[rank].append(Action(kind, stage, microbatch))
    return tuple(map(tuple, orders))


def _deadlines(graph: TaskGraph, tasks: Tasks, makespan: float) -> list[_Row]:
    rows: list[_Row] = [[] for _ in range(graph.ranks)]
    clocks = [makespan] * graph.ranks
    starts: list[list[float]] = [[] for _ in range(len(graph))]  # the latest possible, last microbatch first
    remote = [
        [child for child in children if graph.rank[child] != rank] for rank, children in zip(graph.rank, graph.children)
    ]
    for task in reversed(tasks):
        rank, deadline = graph.rank[task], math.inf
        for child in remote[task]:
            deadline = starts[child][len(starts[task])] - graph.delay[child]
        rows[rank].append((task, deadline))
        clocks[rank] = min(clocks[rank], deadline) - graph.time[task]
        starts[task].append(clocks[rank])
    return rows


def _pull_up(graph: TaskGraph, row: _Row, weights: int, now: float) -> bool:
    """Try to move the weight-gradient pass ``weights`` ahead of a rank's other pending passes, to end at ``now``.

    ``row`` lists those with their deadlines. If none would then be late, this removes ``weights`` from it and returns
    True. The caller can then join the two halves of that backward pass.
    """
    index = len(row) - 1
    while row[index][0] != weights:
        task, deadline = row[index]
        now += graph.time[task]
        if now > deadline:
            return False
        index -= 1
    del row[index]
    return True
