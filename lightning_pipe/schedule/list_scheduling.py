"""Builds schedules by list scheduling where no textbook order applies: in evaluation, or for unusual stage ranks."""

from collections.abc import Sequence
from heapq import heappop, heappush

from lightning_pipe.schedule.actions import Action, Kind, Orders


def list_scheduled_orders(
    placement: Sequence[int],
    groups: Sequence[range],
    in_flight: int,
    times: Sequence[float],
    delays: Sequence[float],
    back: Kind,
) -> Orders:
    """Order each rank's actions by simulating the batch: a free rank runs its most urgent action that is ready.

    Earlier groups are more urgent, and within a group, the microbatch that is furthest behind.

    Args:
        placement: The rank of each stage.
        groups: The microbatches, in consecutive groups.
        in_flight: The most microbatches in flight. One more starts whenever one is back at the first stage.
        times: The duration of each of a microbatch's actions: all stages forward, then all stages in reverse.
        delays: The time between each of those actions and the next.
        back: The kind of the actions in reverse: whole backward passes, or in evaluation the return of results.
    """
    stages = len(placement)
    route = [*placement, *reversed(placement)]
    group_of = [number for number, group in enumerate(groups) for _ in group]
    orders: list[list[Action]] = [[] for _ in range(max(placement) + 1)]
    ready: list[list[tuple[int, int, int]]] = [[] for _ in orders]
    free = [True] * len(orders)
    # An event is (time, is a turn, microbatch or rank, step): arrivals sort before the turns that they may fill.
    events = [(0.0, False, microbatch, 0) for microbatch in range(min(in_flight, len(group_of)))]
    while events:
        now, is_turn, who, step = heappop(events)
        if not is_turn:
            rank = route[step]
            heappush(ready[rank], (group_of[who], step, who))
            if free[rank]:
                free[rank] = False
                heappush(events, (now, True, rank, 0))
        elif not ready[who]:
            free[who] = True
        else:
            _, step, microbatch = heappop(ready[who])
            kind, stage = (Kind.FORWARD, step) if step < stages else (back, 2 * stages - 1 - step)
            orders[who].append(Action(kind, stage, microbatch))
            end = now + times[step]
            heappush(events, (end, True, who, 0))
            if step + 1 < len(route):
                heappush(events, (end + delays[step], False, microbatch, step + 1))
            elif microbatch + in_flight < len(group_of):
                heappush(events, (end, False, microbatch + in_flight, 0))
    return tuple(map(tuple, orders))
