import random
from itertools import combinations, pairwise

import pytest

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.schedule import balanced_cuts
from lightning_pipe.schedule.costs import rank_totals
from lightning_pipe.schedule.cuts import level_ranks, nearby_cuts


def sums(costs, cuts):
    return [sum(costs[first:end]) for first, end in pairwise([*cuts, len(costs)])]


def quality(costs, cuts):
    return max(sums(costs, cuts)), sum(total**2 for total in sums(costs, cuts))


def test_cuts_match_an_exhaustive_search():
    rng = random.Random(0)
    for _ in range(300):
        costs = [rng.choice([0, 1, 1, 2, 3, 10]) for _ in range(rng.randint(1, 10))]
        stages = rng.randint(1, len(costs))
        options = [(0, *rest) for rest in combinations(range(1, len(costs)), stages - 1)]
        cuts = balanced_cuts(costs, stages)
        assert cuts in options
        assert quality(costs, cuts) == min(quality(costs, option) for option in options)


def test_free_units_are_spread_evenly():
    assert balanced_cuts([0] * 9, 3) == (0, 3, 6)


def test_levelling_moves_spare_units_to_different_ranks():
    costs, placement = [1] * 6, (0, 1, 0, 1)
    assert rank_totals(placement, sums(costs, level_ranks(costs, (0, 2, 3, 5), placement))) == [3, 3]


def test_nearby_cuts_leave_no_stage_empty():
    assert set(nearby_cuts([1] * 4, (0, 1, 3), (0, 1, 2))) == {(0, 2, 3), (0, 1, 2)}


@pytest.mark.parametrize(
    ("costs", "stages", "message"),
    [([1, 1], 3, "3 stages from 2 units"), ([1], 0, "at least one"), ([1, -1], 1, "not negative")],
)
def test_bad_input_is_refused(costs, stages, message):
    with pytest.raises(PipeConfigError, match=message):
        balanced_cuts(costs, stages)
