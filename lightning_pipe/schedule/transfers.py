"""One order for all the transfers of a schedule, in which no device-wide sync can deadlock.

A sync waits for every transfer that its rank has launched, and a transfer ends only once both ranks have launched it.
If all ranks launch in one order, the first transfer that has not ended is the next launch of both its ranks, and their
syncs wait only for earlier ones. Sends stay where the actions put them, so some receives must be launched early.
"""

from collections import deque
from heapq import heappop, heappush
from typing import NamedTuple

from lightning_pipe.schedule.actions import Kind, Schedule
from lightning_pipe.schedule.costs import SPLIT_SURCHARGE
from lightning_pipe.schedule.simulator import simulate


class Transfer(NamedTuple):
    """A message between two ranks. Its key is its direction, the stage that receives it, and the microbatch."""

    sender: int
    receiver: int
    key: tuple[str, int, int]


def early_receives(schedule: Schedule) -> list[dict[Transfer, list[Transfer]]]:
    """For each rank, the receives that it must post early so that no device-wide sync can deadlock.

    They are keyed by the transfer that they must precede. They are found by running the schedule as if a sync followed
    every launch, and letting through the send that is due first whenever that gets stuck.
    """
    queues, due = _transfers(schedule)
    early: list[dict[Transfer, list[Transfer]]] = [{} for _ in queues]
    ended: set[Transfer] = set()
    sends: list[tuple[float, Transfer]] = []
    moved = list(range(len(queues)))

    def end(transfer: Transfer) -> None:
        if (current := queues[transfer.receiver][0]) != transfer:
            early[transfer.receiver].setdefault(current, []).append(transfer)
        ended.add(transfer)
        for rank in (transfer.sender, transfer.receiver):
            while queues[rank] and queues[rank][0] in ended:
                queues[rank].popleft()
            moved.append(rank)

    while moved or sends:
        if not moved:
            if (transfer := heappop(sends)[1]) not in ended:
                end(transfer)
        elif queue := queues[moved.pop()]:
            sender = queue[0].sender
            if (offered := queues[sender][0]).sender != sender:
                continue
            if queues[offered.receiver][0].sender == sender:  # a channel is read in order, whichever message is wanted
                end(offered)
            else:
                heappush(sends, (due[offered], offered))
    return early


def _transfers(schedule: Schedule) -> tuple[list[deque[Transfer]], dict[Transfer, float]]:
    """Each rank's sends and receives in the order of its actions, and the time at which each is sent."""
    placement, due = dict(enumerate(schedule.placement)), {}
    queues: list[deque[Transfer]] = [deque() for _ in schedule.actions]
    for rank, row in enumerate(simulate(schedule, schedule.costs, split_surcharge=SPLIT_SURCHARGE).actions):
        for (kind, stage, microbatch), _, end in row:
            if kind is Kind.WEIGHT_GRAD:
                continue
            direction, step = ("forward", 1) if kind is Kind.FORWARD else ("backward", -1)
            if (source := placement.get(stage - step, rank)) != rank:
                queues[rank].append(Transfer(source, rank, (direction, stage, microbatch)))
            if (target := placement.get(stage + step, rank)) != rank:
                queues[rank].append(sent := Transfer(rank, target, (direction, stage + step, microbatch)))
                due[sent] = end
    return queues, due
