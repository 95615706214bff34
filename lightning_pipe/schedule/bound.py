"""A lower bound on any schedule's total time. It ends searches early, and rules out layouts before they are built."""

from collections.abc import Sequence
from itertools import accumulate

from lightning_pipe.schedule.costs import StageCost, hop_times, rank_totals


def lower_bound(
    placement: Sequence[int], costs: Sequence[StageCost], microbatches: int, split: bool, overhead: float = 0.0
) -> float:
    """A lower bound on a schedule's total time, from the busiest rank's work and from the slowest stage's.

    Args:
        placement: The rank of each stage.
        costs: The cost of each stage.
        microbatches: How many microbatches there are.
        split: Whether weight gradients may be put off.
        overhead: A fixed time for each action.
    """
    hops = hop_times(placement, costs)
    forward = [cost.forward + overhead for cost in costs]
    backward = [cost.input_grad + cost.weight_grad + overhead for cost in costs]
    urgent = [backward[0], *(cost.input_grad + overhead for cost in costs[1:])] if split else backward
    # The time for a microbatch to reach each stage, and to get from there back to the end of its way.
    before = [0.0, *accumulate(time + hop for time, hop in zip(forward, hops))]
    after = [0.0, *accumulate(time + hop for time, hop in zip(urgent, hops))]
    loads = rank_totals(placement, [out + back for out, back in zip(forward, backward)])
    first_stage = {rank: stage for stage, rank in reversed(list(enumerate(placement)))}
    by_load = max(
        before[stage] + microbatches * loads[rank] + (0.0 if split else after[stage])
        for rank, stage in first_stage.items()
    )
    return max(by_load, before[-1] + after[-1] + (microbatches - 1) * max(*forward, *urgent))
