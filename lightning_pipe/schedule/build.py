"""Builds each rank's list of actions for a schedule that is given by name, such as "1f1b"."""

import difflib
from collections.abc import Sequence

from lightning_pipe import limits
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import count
from lightning_pipe.schedule.actions import Action, Kind, Orders, Schedule
from lightning_pipe.schedule.bound import lower_bound
from lightning_pipe.schedule.costs import StageCost, costs_for, hop_times
from lightning_pipe.schedule.list_scheduling import list_scheduled_orders
from lightning_pipe.schedule.memory import ROUNDING, check_activation_memory, memory_limit, relative_to_room
from lightning_pipe.schedule.search import search_orders
from lightning_pipe.schedule.simulator import peak_memory, price
from lightning_pipe.schedule.textbook import breadth_first, depth_first, loop_count, rounds

WHOLE_BACKWARD = ("gpipe", "1f1b", "interleaved")
SCHEDULES = (*WHOLE_BACKWARD, "zero_bubble", "zbv")


def schedule_name(text: str) -> str:
    """The canonical spelling of a schedule's name, or "auto"."""
    known = ("auto", *SCHEDULES)
    name = str(text).strip().lower().replace("-", "_")
    if name in known:
        return name
    hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, n=1, cutoff=0.5))
    raise PipeConfigError(f"Unknown schedule {text!r}.{hint} Choose from: {', '.join(known)}.")


def build_schedule(
    name: str,
    placement: Sequence[int],
    microbatches: int,
    costs: Sequence[StageCost] | None = None,
    activation_memory: float = 1.0,
    room: Sequence[float] | None = None,
) -> Schedule:
    """The training schedule called ``name``, for any placement of stages on ranks.

    Args:
        name: One of ``SCHEDULES``, or "auto" for the fastest that fits the memory allowance.
        placement: The rank of each stage.
        microbatches: How many microbatches the batch is cut into.
        costs: One per stage; by default each pass takes 1.
        activation_memory: The allowance, as a multiple of what 1F1B's fullest rank holds. gpipe, 1f1b and interleaved
            keep their usual order unless it is below 1.
        room: The bytes of activations that each rank may hold, in place of that allowance. One microbatch always fits.
    """
    name, placement = schedule_name(name), _checked(placement, microbatches)
    costs = costs_for(placement, costs)
    check_activation_memory(activation_memory)
    if room is not None:
        costs, limit = relative_to_room(placement, costs, room), ROUNDING
    elif name in WHOLE_BACKWARD and activation_memory >= 1:
        return Schedule(name, placement, microbatches, _usual_orders(name, placement, microbatches, costs), costs)
    else:
        limit = memory_limit(placement, costs, microbatches, activation_memory)
    if name == "auto":
        return _fastest(placement, microbatches, costs, limit)
    if name in WHOLE_BACKWARD:
        orders = _usual_within(name, placement, microbatches, costs, limit)
        return Schedule(name, placement, microbatches, orders, costs)
    return Schedule(name, placement, microbatches, _split_orders(placement, microbatches, costs, limit), costs)


def forward_only(placement: Sequence[int], microbatches: int) -> Schedule:
    """The schedule for evaluation: forward passes, whose results travel back to the earlier stages.

    The microbatches in flight are capped, so memory does not grow with the batch.
    """
    placement = _checked(placement, microbatches)
    stages, ranks = len(placement), len(set(placement))
    groups = rounds(microbatches, ranks)
    # A rank passes a return on only between two forwards. Allowing a forward's time for each hop keeps it from ever
    # waiting for one.
    times = [1.0] * stages + [0.0] * stages
    delays = [0.0] * stages + hop_times(placement[::-1], [StageCost(transfer=1.0)] * stages)
    orders = list_scheduled_orders(placement, groups, 2 * len(groups[0]) + ranks, times, delays, Kind.RETURN)
    return Schedule("forward_only", placement, microbatches, orders)


def check_microbatches(microbatches: int) -> None:
    """Raise unless the number of microbatches is a whole number from 1 to its limit."""
    count("num_microbatches", microbatches, limits.MICROBATCHES)


def check_passes(stages: int, microbatches: int) -> None:
    """Raise if stages x microbatches is over its limit, since a schedule lists every action in memory."""
    limits.PASSES.check(f"{stages} stages x {microbatches} microbatches", stages * microbatches)


def _checked(placement: Sequence[int], microbatches: int) -> tuple[int, ...]:
    if not placement or min(placement) < 0:
        raise PipeConfigError(f"Got the placement {tuple(placement)}. Give one or more stages a rank of 0 or more.")
    limits.PIPELINE_RANKS.check("ranks", max(placement) + 1)
    check_microbatches(microbatches)
    check_passes(len(placement), microbatches)
    return tuple(placement)


def _usual_orders(name: str, placement: tuple[int, ...], microbatches: int, costs: Sequence[StageCost]) -> Orders:
    ranks, chunks = len(set(placement)), loop_count(placement)
    if chunks and name == "gpipe":
        return breadth_first(ranks, chunks, microbatches)
    if chunks == 1 or (chunks and name == "interleaved"):
        return depth_first(ranks, chunks, microbatches)
    groups = rounds(microbatches, {"gpipe": microbatches, "1f1b": 1, "interleaved": ranks}[name])
    in_flight = {"gpipe": microbatches, "1f1b": ranks, "interleaved": len(groups[0]) + ranks - 1}[name]
    times = [cost.forward for cost in costs] + [cost.input_grad + cost.weight_grad for cost in reversed(costs)]
    hops = hop_times(placement, costs)
    return list_scheduled_orders(placement, groups, in_flight, times, [*hops, *hops[-2::-1]], Kind.BACKWARD)


def _usual_within(
    name: str, placement: tuple[int, ...], microbatches: int, costs: Sequence[StageCost], limit: float
) -> Orders:
    """Each rank's actions under the textbook schedule `name`, if no rank then holds over `limit` activation bytes.

    Otherwise it searches for an order with fewer microbatches in flight, or raises for gpipe.
    """
    orders = _usual_orders(name, placement, microbatches, costs)
    if max(peak_memory(orders, costs)) <= limit:
        return orders
    if name == "gpipe":
        raise PipeConfigError(
            f"schedule='gpipe' holds all {microbatches} microbatches at once, so it cannot meet an activation_memory "
            "below 1. Use schedule='auto', or leave activation_memory unset."
        )
    return search_orders(placement, costs, microbatches, limit, split=False)


def _split_orders(placement: tuple[int, ...], microbatches: int, costs: Sequence[StageCost], limit: float) -> Orders:
    """Each rank's actions in a zero-bubble schedule that holds at most `limit` activation bytes on a rank.

    If an order with unsplit backward passes is no slower, that one is returned.
    """
    orders = search_orders(placement, costs, microbatches, limit, split=True)
    makespan = price(orders, placement, costs)
    whole_bound, split_bound = (lower_bound(placement, costs, microbatches, split) for split in (False, True))
    surcharge = makespan - price(orders, placement, costs, surcharge=0.0)
    if whole_bound - split_bound < surcharge:
        whole = search_orders(placement, costs, microbatches, limit, split=False)
        if price(whole, placement, costs) <= makespan:
            return whole
    return orders


def _fastest(placement: tuple[int, ...], microbatches: int, costs: Sequence[StageCost], limit: float) -> Schedule:
    usual = {name: _usual_orders(name, placement, microbatches, costs) for name in ("1f1b", "interleaved")}
    options = {name: orders for name, orders in usual.items() if max(peak_memory(orders, costs)) <= limit}
    options["zero_bubble"] = _split_orders(placement, microbatches, costs, limit)
    name = min(options, key=lambda option: price(options[option], placement, costs))
    return Schedule(name, placement, microbatches, options[name], tuple(costs))


def one_at_a_time(placement: Sequence[int], microbatches: int, backward: bool) -> Schedule:
    """A schedule without overlap: on each rank, a microbatch finishes before the next one begins."""
    placement = _checked(placement, microbatches)
    way_back = Kind.BACKWARD if backward else Kind.RETURN
    trip = [(Kind.FORWARD, stage) for stage in range(len(placement))]
    trip += [(way_back, stage) for stage in reversed(range(len(placement)))]
    shares = [[(kind, stage) for kind, stage in trip if placement[stage] == rank] for rank in range(max(placement) + 1)]
    actions = tuple(
        tuple(Action(*step, index) for index in range(microbatches) for step in share) if share else ()
        for share in shares
    )
    return Schedule("one_at_a_time", placement, microbatches, actions)
