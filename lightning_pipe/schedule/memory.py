"""How much activation memory a schedule may use."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lightning_pipe import limits
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.schedule.costs import StageCost, rank_totals, stage_costs
from lightning_pipe.schedule.cuts import balanced_cuts

ROUNDING = 1 + 1e-9
"""Sums of activation sizes are floats; this factor keeps an exact fit from being refused."""


def check_activation_memory(activation_memory: float) -> None:
    """Refuse an ``activation_memory`` that is no positive number, or past the limit. Infinity allows anything."""
    if not activation_memory > 0:
        raise PipeConfigError(
            f"Got activation_memory={activation_memory!r}. Give a positive number: 1.0 allows as much as 1F1B uses."
        )
    if activation_memory != math.inf:
        limits.ACTIVATION_MEMORY.check("activation_memory", activation_memory)


def one_f_one_b_peak(units: Sequence[StageCost], ranks: int, microbatches: int) -> float:
    """The activation bytes on 1F1B's fullest rank, with the units cut into balanced stages."""
    stages = stage_costs(units, balanced_cuts([unit.time for unit in units], ranks))
    return max(min(ranks - rank, microbatches) * stage.activation for rank, stage in enumerate(stages))


def least_memory(placement: Sequence[int], costs: Sequence[StageCost]) -> float:
    """The activation bytes of one microbatch on the fullest rank, which is the least that any schedule needs."""
    return max(rank_totals(placement, [cost.activation for cost in costs]))


def full_allowance(placement: Sequence[int], costs: Sequence[StageCost], microbatches: int) -> float:
    """The bytes per rank that ``activation_memory=1`` allows: 1F1B's peak, and at least one microbatch's."""
    ranks = len(set(placement))
    units = costs if len(costs) == ranks else [unit for cost in costs for unit in cost.units]
    return max(one_f_one_b_peak(units, ranks, microbatches), least_memory(placement, costs))


def least_activation_memory(placement: Sequence[int], costs: Sequence[StageCost]) -> float:
    """The smallest ``activation_memory`` that leaves room for one microbatch on these stages."""
    least = least_memory(placement, costs)
    return least and least / full_allowance(placement, costs, len(placement))


def memory_limit(
    placement: Sequence[int], costs: Sequence[StageCost], microbatches: int, activation_memory: float
) -> float:
    """Convert ``activation_memory``, a multiple of 1F1B's peak, to the activation bytes that each rank may hold.

    One microbatch always fits, so that an epoch's short last batch, whose 1F1B peak is lower, does not fail.
    """
    if activation_memory < 1 and (needed := least_activation_memory(placement, costs)) > activation_memory * ROUNDING:
        raise too_little_memory(activation_memory, needed)
    allowance = full_allowance(placement, costs, microbatches)
    return max(allowance and allowance * activation_memory, least_memory(placement, costs)) * ROUNDING


def relative_to_room(
    placement: Sequence[int], costs: Sequence[StageCost], room: Sequence[float]
) -> tuple[StageCost, ...]:
    """The stage costs, with each activation size as a fraction of `room[rank]`, its rank's bytes for activations.

    One limit of 1 then serves ranks with unequal memory.
    """
    least = rank_totals(placement, [cost.activation for cost in costs])
    if len(room) != len(least):
        raise PipeConfigError(f"Got room for {len(room)} ranks, but the stages are on {len(least)}. Give one each.")
    return tuple(
        replace(cost, activation=cost.activation and cost.activation / max(least[rank], room[rank]))
        for rank, cost in zip(placement, costs)
    )


def too_little_memory(activation_memory: float, needed: float) -> PipeConfigError:
    """The error for an ``activation_memory`` too small for one microbatch. ``needed`` is the least that works."""
    return PipeConfigError(
        f"activation_memory={activation_memory} leaves no room for the activations of one microbatch. The smallest "
        f"value that works is {math.ceil(needed * 1000 - 1e-7) / 1000}. To use less, make the microbatches smaller or "
        "checkpoint activations."
    )
