"""Shortens a schedule by justification: all actions are shifted as late as possible, and then as early as possible."""

from lightning_pipe.schedule.search.graph import TaskGraph, Tasks


def justify(graph: TaskGraph, tasks: Tasks) -> tuple[float, Tasks]:
    """Shift all tasks as late and then as early as possible, and return the total time in ticks and the new order.

    The first shift moves weight gradients into the idle time at the end, and the second forwards into that at the
    start. Neither can lengthen the schedule or break the memory limit.
    """
    _, mirrored = pack(graph, tasks[::-1], mirrored=True)
    return pack(graph, mirrored[::-1], mirrored=False)


def pack(graph: TaskGraph, tasks: Tasks, mirrored: bool) -> tuple[float, Tasks]:
    """Schedule the tasks one by one, each in its rank's earliest idle gap that has the time and the memory for it.

    With ``mirrored``, time runs backwards from the end of the batch, so that tasks go as late as possible.

    Returns:
        The makespan in ticks, and the tasks by the time at which they end.
    """
    if mirrored:
        needs = [[(child, graph.delay[child]) for child in children] for children in graph.children]
    else:
        needs = [[(parent, delay)] if parent >= 0 else [] for parent, delay in zip(graph.parent, graph.delay)]
    sign, limit = -1 if mirrored else 1, graph.limit
    # A row holds (start, end, bytes live afterwards) for each action of a rank, behind a sentinel.
    rows = [[(-1.0, 0.0, 0.0)] for _ in range(graph.ranks)]
    ends: list[list[float]] = [[0.0] for _ in needs]
    facts = [
        (rows[rank], time, sign * size, own, [(ends[other], delay) for other, delay in others])
        for rank, time, size, own, others in zip(graph.rank, graph.time, graph.memory, ends, needs)
    ]
    finishes = []
    for task in tasks:
        row, time, size, own, inputs = facts[task]
        ready = own[-1]
        for theirs, delay in inputs:
            if (arrival := theirs[len(own)] + delay) > ready:
                ready = arrival
        index = at = len(row) - 1
        later = row[index]
        start = later[1] if later[1] > ready else ready
        while later[0] >= ready:
            index -= 1
            earlier = row[index]
            if size > 0 and (later[2] + size > limit or earlier[2] + size > limit):
                break
            if earlier[1] + time <= later[0] >= ready + time:
                at, start = index, max(ready, earlier[1])
            later = earlier
        if size and at + 1 < len(row):
            row[at + 1 :] = [(begin, end, live + size) for begin, end, live in row[at + 1 :]]
        row.insert(at + 1, (start, start + time, row[at][2] + size))
        own.append(start + time)
        finishes.append(start + time)
    return max(finishes), [tasks[index] for index in sorted(range(len(tasks)), key=finishes.__getitem__)]
