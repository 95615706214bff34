"""Sizes, models and random inputs that the schedule tests share."""

import random
from collections.abc import Iterator

from lightning_pipe.schedule import Layout, StageCost, Timeline, build_schedule, simulate, stage_costs
from lightning_pipe.schedule.textbook import looped_placement, v_placement

SIZES = [(2, 4), (4, 4), (4, 8), (4, 6), (8, 16), (8, 32), (16, 32)]
"""The (ranks, microbatches) at which published schedules are compared."""

EQUAL_BLOCKS = [StageCost(4, 0, 4, 1, 0.3)] + [StageCost(4, 4, 4, 1, 0.3)] * 15
HEAVY_HEAD = [
    StageCost(0.02, 0, 0.05, 0.1, 0.03),
    *[StageCost(1, 1.1, 0.9, 1, 0.03)] * 8,
    StageCost(0.02, 0.03, 0.01, 0.1, 0.03),
    StageCost(2.5, 2.5, 2.5, 4, 0),
]
FROZEN_BASE = [StageCost(1, 0, 0, 0, 0.05)] * 10 + [StageCost(1, 1, 1, 1, 0.05)] * 6


def random_cost(rng: random.Random) -> StageCost:
    return StageCost(*(rng.choice([0, 1, 1, rng.random(), rng.uniform(0, 9), 1e-12]) for _ in range(5)))


def random_pipelines(seed: str) -> Iterator[tuple[tuple[int, ...], int, list[StageCost]]]:
    """A placement, a microbatch count and costs, for 1 to 8 ranks and 1 to 20 microbatches."""
    rng = random.Random(seed)
    for ranks in range(1, 9):
        for microbatches in range(1, 21):
            scattered = tuple(rng.randrange(ranks) for _ in range(rng.randint(1, 12)))
            placement = rng.choice([looped_placement(ranks, rng.randint(1, 3)), v_placement(ranks), scattered])
            equal = [random_cost(rng)] * len(placement)
            yield placement, microbatches, rng.choice([equal, [random_cost(rng) for _ in placement]])


def run_layout(
    layout: Layout, units: list[StageCost], microbatches: int, share: float = 1.0, **pricing: float
) -> Timeline:
    costs = stage_costs(units, layout.cuts)
    return simulate(build_schedule(layout.schedule, layout.placement, microbatches, costs, share), costs, **pricing)
