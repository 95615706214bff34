"""Improves an order of actions by greedy list scheduling: no rank idles while it has something ready to run."""

import math
from heapq import heappop, heappush

from lightning_pipe.schedule.actions import Kind
from lightning_pipe.schedule.search.graph import TaskGraph, Tasks


def run_greedily(graph: TaskGraph, seed: Tasks) -> Tasks:
    """Reorder the tasks by list scheduling: a free rank runs the ready task that comes first in the order ``seed``.

    Weight gradients only fill idle time or free memory. A forward overtakes others only if they will still fit in
    memory, so the ranks cannot deadlock.
    """
    return _Greedy(graph, seed).run()


class _Greedy:
    """One run of greedy list scheduling, in which each free rank takes the ready pass that is first in a given order.

    It tracks what has run, when inputs arrive, and each rank's activation memory.
    """

    def __init__(self, graph: TaskGraph, seed: Tasks) -> None:
        self.graph = graph
        self.stages = len(graph.placement)
        self.done = [0] * len(graph)
        self.live = [0.0] * graph.ranks
        self.arrivals: list[list[float]] = [[] for _ in range(len(graph))]
        self.arrivals[0] = [0.0] * graph.microbatches
        # By rank, the tasks whose input is here or on its way; those that nobody waits for are kept apart.
        self.urgent: list[set[int]] = [set() for _ in range(graph.ranks)]
        self.spare: list[set[int]] = [set() for _ in range(graph.ranks)]
        self.pool = [(self.urgent if graph.children[task] else self.spare)[r] for task, r in enumerate(graph.rank)]
        self.pool[0].add(0)
        # By task and microbatch: its place in the seed, and how many forwards its rank has before it there.
        self.place: list[list[int]] = [[] for _ in range(len(graph))]
        self.forwards_before: list[list[int]] = [[] for _ in range(len(graph))]
        # By rank, the memory left after each forward if the seed were followed from now on; infinite once it has run.
        self.room: list[list[float]] = [[] for _ in range(graph.ranks)]
        self.first_open = [0] * graph.ranks
        left = [graph.limit] * graph.ranks
        for place, task in enumerate(seed):
            rank = graph.rank[task]
            self.place[task].append(place)
            self.forwards_before[task].append(len(self.room[rank]))
            left[rank] -= graph.memory[task]
            if task < self.stages:
                self.room[rank].append(left[rank])

    def run(self) -> Tasks:
        graph, done, arrivals, pool = self.graph, self.done, self.arrivals, self.pool
        clocks = [0.0] * graph.ranks
        turns = [(0.0, graph.rank[0])]
        tasks = []
        while turns:
            now, rank = heappop(turns)
            if now < clocks[rank] or (task := self._choose(rank, now)) < 0:
                continue
            tasks.append(task)
            self._book(rank, task)
            done[task] += 1
            if done[task] == len(arrivals[task]):
                pool[task].remove(task)
            end = clocks[rank] = now + graph.time[task]
            heappush(turns, (end, rank))
            for child in graph.children[task]:
                arrival = end + graph.delay[child]
                arrivals[child].append(arrival)
                pool[child].add(child)
                if arrival > clocks[graph.rank[child]]:
                    heappush(turns, (arrival, graph.rank[child]))
        return tasks

    def _choose(self, rank: int, now: float) -> int:
        """The pass that a free rank should start at time ``now``, as an index into the task graph, or -1 if none can.

        Of those that are ready and fit in memory, it is the first in the initial order; weight gradients come last.
        """
        done, arrivals, place, memory = self.done, self.arrivals, self.place, self.graph.memory
        spare, spare_place = -1, math.inf
        for task in self.spare[rank]:
            if place[task][done[task]] < spare_place and arrivals[task][done[task]] <= now:
                spare, spare_place = task, place[task][done[task]]
        best, best_place = spare, math.inf
        for task in self.urgent[rank]:
            microbatch = done[task]
            if place[task][microbatch] > best_place or arrivals[task][microbatch] > now:
                continue
            choice = task
            if task < self.stages:
                overtaken = self.room[rank][self.first_open[rank] : self.forwards_before[task][microbatch]]
                if overtaken and min(overtaken) < memory[task]:
                    continue
                if self.live[rank] + memory[task] > self.graph.limit:
                    choice = spare
            if choice >= 0:
                best, best_place = choice, place[task][microbatch]
        return best

    def _book(self, rank: int, task: int) -> None:
        """Account for the activation memory that `task`, a pass that `rank` starts now, takes or frees.

        It also updates the memory left for the forward passes that it overtakes, which came first in the initial order.
        """
        graph, room, first = self.graph, self.room[rank], self.first_open[rank]
        self.live[rank] += graph.memory[task]
        kind = graph.kind[task]
        if kind is Kind.WEIGHT_GRAD:
            return
        # After an input gradient, the memory can be had at any time by running the weight gradient.
        owner = graph.release[graph.stage[task]] if kind is Kind.INPUT_GRAD else task
        index, size = self.forwards_before[owner][self.done[task]], graph.memory[owner]
        if index > first:
            room[first:index] = [left - size for left in room[first:index]]
        if kind is Kind.FORWARD:
            room[index] = math.inf
            while first < len(room) and room[first] == math.inf:
                first += 1
            self.first_open[rank] = first
