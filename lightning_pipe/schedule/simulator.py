"""Checks a schedule and computes its timeline from the stages' costs, without running anything.

Sends never block, and a receiver parks the messages that it needs later. An action can therefore start as soon as its
rank is free and its one input has arrived, and the order within a channel cannot cause a deadlock.
Device-wide syncs do make sends block; `transfers` finds an order of launches that survives them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning_pipe.errors import PipeError
from lightning_pipe.schedule.actions import Action, Kind, Orders, Schedule
from lightning_pipe.schedule.costs import SPLIT_SURCHARGE, StageCost, check_amount, costs_for, hop_times


class TimedAction(NamedTuple):
    """An action with the times at which it runs."""

    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """A simulated schedule: when each action runs, the total time, the idle share and each rank's peak memory.

    Attributes:
        schedule: The schedule that was simulated.
        actions: For each rank, its timed actions.
        makespan: The time from the first action's start to the last one's end.
        bubble: The share of that time for which the ranks are idle, from 0 to 1.
        peak_memory: For each rank, the most activation bytes that are live at once.
    """

    schedule: Schedule
    actions: tuple[tuple[TimedAction, ...], ...]
    makespan: float
    bubble: float
    peak_memory: tuple[float, ...]


def simulate(
    schedule: Schedule,
    costs: Sequence[StageCost] | None = None,
    *,
    action_overhead: float = 0.0,
    split_surcharge: float = 0.0,
) -> Timeline:
    """Time every action of ``schedule``.

    Args:
        schedule: The schedule to check and price.
        costs: One per stage; by default each pass takes 1.
        action_overhead: A fixed time that is added to every action.
        split_surcharge: What a split backward costs beyond a whole one, as a share of it.

    Raises:
        PipeError: If an action is missing, misplaced or out of order, or if the ranks wait for each other.
    """
    costs = costs_for(schedule.placement, costs)
    check_amount("action_overhead", action_overhead)
    check_amount("split_surcharge", split_surcharge)
    _check(schedule)
    durations = action_times(costs, action_overhead, split_surcharge)
    starts = start_times(schedule.actions, hop_times(schedule.placement, costs), durations)
    timed = tuple(
        tuple(TimedAction(action, at, at + durations[action.kind][action.stage]) for action, at in zip(order, times))
        for order, times in zip(schedule.actions, starts)
    )
    makespan = max(row[-1].end for row in timed if row)
    busy = sum(end - start for row in timed for _, start, end in row)
    bubble = max(0.0, 1 - busy / (makespan * len(timed))) if makespan else 0.0
    return Timeline(schedule, timed, makespan, bubble, peak_memory(schedule.actions, costs))


def price(
    orders: Orders,
    placement: Sequence[int],
    costs: Sequence[StageCost],
    overhead: float = 0.0,
    surcharge: float = SPLIT_SURCHARGE,
) -> float:
    """Simulate `orders`, each rank's list of actions, and return the total time. It skips ``simulate``'s checks.

    ``overhead`` is added to each action, and a split backward takes longer by the fraction ``surcharge``.
    """
    durations = action_times(costs, overhead, surcharge)
    starts = start_times(orders, hop_times(placement, costs), durations)
    return max(times[-1] + durations[order[-1].kind][order[-1].stage] for order, times in zip(orders, starts) if order)


def action_times(costs: Sequence[StageCost], overhead: float = 0.0, surcharge: float = 0.0) -> list[list[float]]:
    """How long each action takes, indexed by kind and then by stage.

    `overhead` is added to each pass, and the halves of a split backward take longer by the fraction `surcharge`.
    """
    times = {
        Kind.FORWARD: [cost.forward + overhead for cost in costs],
        Kind.BACKWARD: [cost.input_grad + cost.weight_grad + overhead for cost in costs],
        Kind.INPUT_GRAD: [cost.input_grad * (1 + surcharge) + cost.splitting + overhead for cost in costs],
        Kind.WEIGHT_GRAD: [cost.weight_grad * (1 + surcharge) + overhead for cost in costs],
        Kind.RETURN: [0.0] * len(costs),
    }
    return [times[kind] for kind in Kind]


def start_times(orders: Orders, hops: list[float], durations: list[list[float]]) -> list[list[float]]:
    """For each rank and action in `orders`, the earliest time at which it can start. Raises on a deadlock.

    `hops` has the transfer time after each stage, and `durations` the actions' times by kind and then by stage.
    """
    stages = len(hops)
    # A microbatch takes 2 * stages steps, out and back. This holds when each one reaches each step.
    arrivals: list[list[float]] = [[] for _ in range(2 * stages + 1)]
    arrivals[0] = [0.0] * max(map(len, orders))
    delays = [*hops, *hops[-2::-1], 0.0]
    forward, weight_grad = Kind.FORWARD, Kind.WEIGHT_GRAD
    starts: list[list[float]] = [[] for _ in orders]
    clocks = [0.0] * len(orders)
    blocked: dict[int, int] = {}
    runnable = list(range(len(orders)))
    while runnable:
        rank = runnable.pop()
        order, times, now = orders[rank], starts[rank], clocks[rank]
        for position in range(len(times), len(order)):
            kind, stage, microbatch = order[position]
            if kind is not weight_grad:
                step = stage if kind is forward else 2 * stages - 1 - stage
                if microbatch >= len(arrivals[step]):
                    blocked[step] = rank
                    break
                if arrivals[step][microbatch] > now:
                    now = arrivals[step][microbatch]
                arrivals[step + 1].append(now + durations[kind][stage] + delays[step])
                if step + 1 in blocked:
                    runnable.append(blocked.pop(step + 1))
            times.append(now)
            now += durations[kind][stage]
        clocks[rank] = now
    if blocked:
        stuck = (f"rank {rank} waits to run {orders[rank][len(starts[rank])]}" for rank in sorted(blocked.values()))
        raise PipeError(f"The schedule deadlocks: {'; '.join(stuck)}.")
    return starts


def peak_memory(orders: Orders, costs: Sequence[StageCost]) -> tuple[float, ...]:
    """For each rank, the most activation bytes that are live at once. It depends on the order alone."""
    sizes = [cost.activation for cost in costs]
    forward, input_grad = Kind.FORWARD, Kind.INPUT_GRAD
    peaks = []
    for order in orders:
        live = peak = 0.0
        for kind, stage, _ in order:
            if kind is forward:
                live += sizes[stage]
                if live > peak:
                    peak = live
            elif kind is not input_grad:
                live -= sizes[stage]
        peaks.append(peak)
    return tuple(peaks)


_PHASES = ("forward", "backward", "weight gradient")
_PHASES_OF = {
    Kind.FORWARD: (0,),
    Kind.INPUT_GRAD: (1,),
    Kind.WEIGHT_GRAD: (2,),
    Kind.BACKWARD: (1, 2),
    Kind.RETURN: (1, 2),
}


def _check(schedule: Schedule) -> None:
    """Raise unless each stage runs every microbatch forward and backward once, in order, on its own rank."""
    done = [[0] * len(_PHASES) for _ in schedule.placement]
    for rank, order in enumerate(schedule.actions):
        for action in order:
            kind, stage, microbatch = action
            if not (0 <= stage < len(done) and schedule.placement[stage] == rank):
                raise PipeError(f"Invalid schedule: rank {rank} runs {action}, but does not own that stage.")
            if not 0 <= microbatch < schedule.microbatches:
                raise PipeError(f"Invalid schedule: {action}, but there are {schedule.microbatches} microbatches.")
            for phase in _PHASES_OF[kind]:
                if microbatch != done[stage][phase]:
                    raise PipeError(
                        f"Invalid schedule: rank {rank} runs {action}, but that stage's next {_PHASES[phase]} is of "
                        f"microbatch {done[stage][phase]}."
                    )
                if phase and microbatch >= done[stage][phase - 1]:
                    raise PipeError(f"Invalid schedule: rank {rank} runs {action} before its {_PHASES[phase - 1]}.")
                done[stage][phase] += 1
    for stage, counts in enumerate(done):
        for name, count in zip(_PHASES, counts):
            if count < schedule.microbatches:
                raise PipeError(f"Invalid schedule: stage {stage} lacks the {name} of microbatch {count}.")
