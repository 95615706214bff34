"""The schedule search's main loop: improves several initial orders of the actions, and keeps the fastest."""

from collections.abc import Iterator, Sequence
from itertools import islice

from lightning_pipe.schedule.actions import Orders
from lightning_pipe.schedule.bound import lower_bound
from lightning_pipe.schedule.costs import StageCost
from lightning_pipe.schedule.memory import least_memory
from lightning_pipe.schedule.search.fuse import fused_orders
from lightning_pipe.schedule.search.graph import TaskGraph, Tasks
from lightning_pipe.schedule.search.greedy import run_greedily
from lightning_pipe.schedule.search.justify import justify, pack
from lightning_pipe.schedule.search.seeds import Seed, in_rounds, slotted, steady
from lightning_pipe.schedule.textbook import loop_count

# Effort is counted in actions and never timed, so that every rank finds the same order.
_BUDGET = 6_000
_ONE_START_ABOVE = 20_000
_MOST_STARTS = 5


def search_orders(
    placement: Sequence[int], costs: Sequence[StageCost], microbatches: int, limit: float, split: bool
) -> Orders:
    """Search for a fast order of each rank's actions, in which no rank holds over ``limit`` bytes of activations.

    ``limit`` must be enough for one microbatch. With ``split``, backward passes may be split in two.
    """
    graph = TaskGraph(placement, costs, microbatches, limit, split)
    bound = lower_bound(placement, costs, microbatches, split) / graph.tick
    # Only the slotted pattern keeps its rate below about half of 1F1B's memory.
    tight = limit < least_memory(placement, costs) * (graph.ranks + 1) / 2
    results = []
    for tasks in islice(_starts(graph, tight), _start_count(3 * len(placement) * microbatches)):
        results.append(justify(graph, tasks))
        if results[-1][0] <= bound * (1 + 1e-6):
            break
    makespan, tasks = min(results, key=lambda result: result[0])
    return fused_orders(graph, tasks, makespan)


def search_effort(stages: int, microbatches: int) -> int:
    """A measure of one schedule search's work: its number of actions, times the initial orders that it may try.

    The planner limits its own work by this count instead of a clock, so that every rank makes the same plan.
    """
    actions = 3 * stages * microbatches
    return actions * _start_count(actions)


def _start_count(actions: int) -> int:
    return 1 if actions > _ONE_START_ABOVE else min(_MOST_STARTS, max(2, _BUDGET // actions))


def _starts(graph: TaskGraph, tight: bool) -> Iterator[Tasks]:
    """Yield initial orders of all actions for the schedule search to improve, the most promising first.

    `tight` says that the memory limit is below about half of 1F1B's peak, which favours another first order.
    """
    recipes: list[tuple[Seed, bool]] = [(steady, True), (slotted, False), (slotted, True), (steady, False)]
    if loop_count(graph.placement) > 1:
        recipes = [(in_rounds, True), recipes[0], (in_rounds, False), *recipes[1:]]
    elif tight:
        recipes[:2] = recipes[1::-1]
    seeds: dict[Seed, Tasks | None] = {}
    for seed, greedy in recipes:
        if seed not in seeds:
            seeds[seed] = seed(graph)
        if tasks := seeds[seed]:
            yield run_greedily(graph, tasks) if greedy else pack(graph, tasks, mirrored=False)[1]
