"""Cuts a list of units into contiguous stages of balanced cost."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.schedule.costs import rank_totals

_TOLERANCE = 1e-9
_STAGE_WEIGHT = 0.02  # how much even stages count beside even ranks


def balanced_cuts(costs: Sequence[float], stages: int) -> tuple[int, ...]:
    """Cut the units into stages so that the slowest is as fast as can be, and return each stage's first index.

    Ties go to the most even costs, and then to the most even numbers of units.
    """
    if stages < 1:
        raise PipeConfigError(f"Cannot cut a model into {stages} stages. Ask for at least one.")
    if stages > len(costs):
        raise PipeConfigError(
            f"Cannot make {stages} stages from {len(costs)} units. Use fewer pipeline ranks or a smaller "
            "chunks_per_rank, or give the model more submodules."
        )
    if not all(0 <= cost < math.inf for cost in costs):
        raise PipeConfigError(f"Costs must be finite and not negative, but got {list(costs)}.")
    sums = [0.0, *accumulate(_shares(costs))]
    return _most_even(sums, stages, _least_bottleneck(sums, stages) + _TOLERANCE)


def level_ranks(costs: Sequence[float], cuts: tuple[int, ...], placement: Sequence[int]) -> tuple[int, ...]:
    """Move units between stages until the ranks' total costs are as even as single moves can make them.

    With several stages on each rank, balanced stages are not enough: the larger ones may fall on the same rank.
    """
    shares = _shares(costs)
    moved = True
    while moved:
        moved = False
        for source in range(len(cuts)):
            change, target = min(_moves(shares, cuts, placement, source), default=(0.0, source))
            if change < 0:
                cuts, moved = shifted(cuts, source, target), True
    return cuts


def nearby_cuts(costs: Sequence[float], cuts: tuple[int, ...], placement: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The variants of `cuts` in which one stage has a unit less and another a unit more, for a local search.

    Those that balance the ranks' total costs best come first.
    """
    shares = _shares(costs)
    moves = sorted(
        (change, source, target)
        for source in range(len(cuts))
        for change, target in _moves(shares, cuts, placement, source)
    )
    return (shifted(cuts, source, target) for _, source, target in moves)


def _shares(costs: Sequence[float]) -> list[float]:
    total = sum(costs) or 1.0
    return [cost / total for cost in costs]


def shifted(cuts: tuple[int, ...], source: int, target: int) -> tuple[int, ...]:
    """Shift the cuts between two stages by one unit, so that stage ``source`` has one less and ``target`` one more."""
    return tuple(cut - (source < stage <= target) + (target < stage <= source) for stage, cut in enumerate(cuts))


def _moves(
    shares: list[float], cuts: tuple[int, ...], placement: Sequence[int], source: int
) -> Iterator[tuple[float, int]]:
    """Yield (change in imbalance, stage) for each stage that could gain a unit if stage `source` lost one.

    `shares` are the units' fractions of the total cost. The imbalance is mainly the sum of the ranks' squared costs.
    """
    ends = [*cuts[1:], len(shares)]
    if ends[source] - cuts[source] < 2:
        return
    for path in (range(source, len(cuts)), range(source, -1, -1)):
        stages = [sum(shares[first:end]) for first, end in zip(cuts, ends)]
        loads = rank_totals(placement, stages)
        change = 0.0
        for giver, taker in pairwise(path):
            unit = shares[ends[giver] - 1 if taker > giver else cuts[giver]]
            for stage, amount in ((giver, -unit), (taker, unit)):
                rank = placement[stage]
                change += amount * (2 * loads[rank] + amount + _STAGE_WEIGHT * (2 * stages[stage] + amount))
                loads[rank] += amount
                stages[stage] += amount
            yield round(change, 12), taker


def _reach(sums: list[float], stages: int, limit: float) -> list[int]:
    """How many units fit in the first 0, 1, 2, ... stages, at a cost of ``limit`` each. ``sums`` are prefix sums."""
    ends = [0]
    for _ in range(stages):
        ends.append(bisect_right(sums, sums[ends[-1]] + limit) - 1)
    return ends


def _least_bottleneck(sums: list[float], stages: int) -> float:
    low, high = 0.0, sums[-1]
    while high - low > _TOLERANCE / 2:
        middle = (low + high) / 2
        if _reach(sums, stages, middle)[-1] == len(sums) - 1:
            high = middle
        else:
            low = middle
    return high


def _most_even(sums: list[float], stages: int, limit: float) -> tuple[int, ...]:
    """The cuts with the least sum of squared stage costs and no stage above ``limit``, by dynamic programming.

    ``sums`` are the prefix sums of the units' costs.
    """
    count = len(sums) - 1
    latest = _reach(sums, stages, limit)
    earliest = _reach([sums[-1] - value for value in reversed(sums)], stages, limit)
    per_unit = _TOLERANCE / count**2  # so small that the number of units only breaks ties
    # For each stage, and each place where it may end: the least score so far, and where the stage then begins.
    layers: list[dict[int, tuple[float, int]]] = [{0: (0.0, 0)}]
    for stage in range(1, stages + 1):
        before, layer = layers[-1], {}
        last = min(latest[stage], count - stages + stage)
        for end in range(max(stage, count - earliest[stages - stage]), last + 1):
            options = [
                (round(before[first][0] + (sums[end] - sums[first]) ** 2 + per_unit * (end - first) ** 2, 14), first)
                for first in range(bisect_left(sums, sums[end] - limit), end)
                if first in before
            ]
            if options:
                layer[end] = min(options)
        layers.append(layer)
    cuts = [count]
    for layer in reversed(layers[1:]):
        cuts.append(layer[cuts[-1]][1])
    return tuple(reversed(cuts[1:]))
