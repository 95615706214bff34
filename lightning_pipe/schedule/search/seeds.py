"""Periodic orders of actions that fit the memory limit, from which the schedule search starts."""

from collections import Counter
from collections.abc import Callable

from lightning_pipe.schedule.actions import Kind
from lightning_pipe.schedule.search.graph import TaskGraph, Tasks
from lightning_pipe.schedule.textbook import even_ranges

Seed = Callable[[TaskGraph], Tasks | None]

_FINE = 16  # a period need not be a whole number of steps


def steady(graph: TaskGraph) -> Tasks:
    """An initial order for the search: microbatches move at an even pace, as close together as memory allows.

    With 1F1B's memory, this gives 1F1B for one stage per rank, and the ZB-V order for stages placed in a V.
    """
    offsets = [2 * _step(graph, task) + (graph.kind[task] is Kind.WEIGHT_GRAD) for task in range(len(graph))]
    return _repeat(graph, offsets, 1.5 * _chunks(graph))


def slotted(graph: TaskGraph) -> Tasks:
    """An initial order for the schedule search, in which every microbatch repeats one pattern of unit time slots.

    Each pass takes its rank's next slot that no other microbatch's pass will need. If all passes cost the same, the
    pipeline then runs at full rate with few microbatches in flight.
    """
    stages, period = len(graph.placement), 3 * _chunks(graph)
    taken: set[tuple[int, int]] = set()

    def take(rank: int, slot: int) -> int:
        while (rank, slot % period) in taken:
            slot += 1
        taken.add((rank, slot % period))
        return slot

    slots: list[int] = []
    for rank in (*graph.placement, *reversed(graph.placement)):
        slots.append(take(rank, slots[-1] + 1 if slots else 0))
    offsets = [slots[_step(graph, task)] for task in range(len(graph))]
    for stage in range(stages):
        task = graph.release[stage]
        if not graph.children[task]:
            offsets[task] = take(graph.rank[task], offsets[task])
    return _repeat(graph, offsets, period)


def in_rounds(graph: TaskGraph) -> Tasks | None:
    """An initial order for the schedule search: interleaved 1F1B with the shortest warm-up. None if it cannot fit.

    Microbatches go through a rank's chunks in groups, which are as large as memory allows, up to about one per rank.
    """
    microbatches = graph.microbatches
    held = [0.0] * graph.ranks
    for stage, rank in enumerate(graph.placement):
        held[rank] += graph.memory[stage]
    tried = 0
    for count in range(max(1, microbatches // graph.ranks), microbatches + 1):
        groups = even_ranges(microbatches, count)
        if len(groups[0]) != tried and len(groups[0]) * max(held) <= graph.limit:
            tried = len(groups[0])
            if graph.fits(tasks := _interleave(graph, groups)):
                return tasks
    return None


def _interleave(graph: TaskGraph, groups: list[range]) -> Tasks:
    ranks, chunks, count = graph.ranks, _chunks(graph), len(graph)
    turn = 2 * ranks  # the time from one forward of a rank to its next
    hop = min(ranks, len(groups[0]))  # a lap of the ranks must be over before the smallest round is
    keys = []
    for task, (kind, stage) in enumerate(zip(graph.kind, graph.stage)):
        chunk, rank = divmod(stage, ranks)
        offset = rank * hop
        if kind is not Kind.FORWARD:
            chunk, offset = chunks - 1 - chunk, (chunks - 1) * len(groups[0]) * turn + (2 * ranks - 2 - rank) * hop
        keys += [
            (offset + (group.start * chunks + chunk * len(group) + index) * turn) * count + task
            for group in groups
            for index in range(len(group))
        ]
    return [key % count for key in sorted(keys)]


def _chunks(graph: TaskGraph) -> int:
    return max(Counter(graph.placement).values())


def _step(graph: TaskGraph, task: int) -> int:
    """The task's index along a microbatch's path: forward through all stages, and then backward."""
    stage = graph.stage[task]
    return stage if graph.kind[task] is Kind.FORWARD else 2 * len(graph.placement) - 1 - stage


def _repeat(graph: TaskGraph, offsets: list[int], shortest: float) -> Tasks:
    """Order all passes of a batch by starting a microbatch once per period, each with the same pattern of start times.

    ``offsets`` is that pattern. The period is the smallest, from ``shortest`` up, whose activations fit in memory.
    """
    count = len(graph)
    # The remainder names the task, and puts later tasks, which free memory, first among equal times.
    keys = [offset * _FINE * count + count - 1 - task for task, offset in enumerate(offsets)]
    low = round(shortest * _FINE)
    high = low if _period_fits(graph, keys, low * count) else max(offsets) * _FINE + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if _period_fits(graph, keys, middle * count) else (middle, high)
    period = high * count
    merged = sorted(key for first in keys for key in range(first, first + period * graph.microbatches, period))
    return [count - 1 - key % count for key in merged]


def _period_fits(graph: TaskGraph, keys: list[int], period: int) -> bool:
    """Whether every rank's activations stay within the memory limit if a new microbatch starts every `period`.

    `keys` are the start times of one microbatch's passes, in the same unit.
    """
    spans: list[list[tuple[int, int, float]]] = [[] for _ in range(graph.ranks)]
    for stage, rank in enumerate(graph.placement):
        spans[rank].append((keys[stage], keys[graph.release[stage]], graph.memory[stage]))
    most = graph.microbatches
    return all(
        sum(size * min(most, (now - begin) // period - (now - end) // period) for begin, end, size in row)
        <= graph.limit
        for row in spans
        for now, _, _ in row
    )
