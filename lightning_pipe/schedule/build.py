"""From a schedule's name to its action lists."""

import difflib
from collections.abc import Sequence

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.schedule.actions import Kind, Orders, Schedule
from lightning_pipe.schedule.costs import StageCost, costs_for, hop_times
from lightning_pipe.schedule.simulator import simulate
from lightning_pipe.schedule.textbook import breadth_first, depth_first, loop_count, rounds
from lightning_pipe.schedule.windowed import windowed_orders

SCHEDULES = ("gpipe", "1f1b", "interleaved")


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
) -> Schedule:
    """The training schedule called ``name``, for any placement of stages on ranks."""
    name, placement = schedule_name(name), _checked(placement, microbatches)
    costs = costs_for(placement, costs)
    if name == "auto":
        options = [build_schedule(other, placement, microbatches, costs) for other in ("1f1b", "interleaved")]
        return min(options, key=lambda option: simulate(option, costs).makespan)
    return Schedule(name, placement, microbatches, _whole_backward_orders(name, placement, microbatches, costs))


def forward_only(placement: Sequence[int], microbatches: int) -> Schedule:
    """The evaluation schedule: forwards, and returns that follow them within a bounded window."""
    placement = _checked(placement, microbatches)
    stages, ranks = len(placement), len(set(placement))
    groups = rounds(microbatches, ranks)
    # A rank passes a return on only between two forwards. Allowing a forward's time for each hop keeps it from ever
    # waiting for one.
    times = [1.0] * stages + [0.0] * stages
    delays = [0.0] * stages + hop_times(placement[::-1], [StageCost(transfer=1.0)] * stages)
    orders = windowed_orders(placement, groups, 2 * len(groups[0]) + ranks, times, delays, Kind.RETURN)
    return Schedule("forward_only", placement, microbatches, orders)


def _checked(placement: Sequence[int], microbatches: int) -> tuple[int, ...]:
    if not placement or min(placement) < 0:
        raise PipeConfigError(f"Got the placement {tuple(placement)}. Give one or more stages a rank of 0 or more.")
    if microbatches < 1:
        raise PipeConfigError(f"Got num_microbatches={microbatches}. Use at least 1.")
    return tuple(placement)


def _whole_backward_orders(
    name: str, placement: tuple[int, ...], microbatches: int, costs: Sequence[StageCost]
) -> Orders:
    ranks, chunks = len(set(placement)), loop_count(placement)
    if chunks and name == "gpipe":
        return breadth_first(ranks, chunks, microbatches)
    if chunks == 1 or (chunks and name == "interleaved"):
        return depth_first(ranks, chunks, microbatches)
    groups = rounds(microbatches, {"gpipe": microbatches, "1f1b": 1, "interleaved": ranks}[name])
    window = {"gpipe": microbatches, "1f1b": ranks, "interleaved": len(groups[0]) + ranks - 1}[name]
    times = [cost.forward for cost in costs] + [cost.input_grad + cost.weight_grad for cost in reversed(costs)]
    hops = hop_times(placement, costs)
    return windowed_orders(placement, groups, window, times, [*hops, *hops[-2::-1]], Kind.BACKWARD)
