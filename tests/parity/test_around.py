"""Outside a step the module is one model."""

import os
import random

import pytest

from tests.parity import around
from tests.parity.case import assert_parity

TENSOR_PLAN = {"net.*.up": "colwise", "net.*.down": "rowwise"}
ON_FOUR_RANKS = {
    "four": {},
    "tensor": {"tensor_parallel_size": 2, "tensor_parallel_plan": TENSOR_PLAN},
    "replicas": {"pipeline_parallel_size": 2},
    "sharded": {"pipeline_parallel_size": 2, "sharding": "parameters"},
}
# Which rank's random numbers count, and whether a copy shares a weight's memory, is not defined for weights in pieces.
# The other cases do not fit the tensor plan, or use divided weights outside their layers in the step, and raise.
LEFT_OUT = {
    "sharded": "Noisy Rewinds",
    "tensor": "Noisy MergesForEval Prunes DisablesAdapters Averages Teaches Consolidates TakenOutByOne TakenOutByAll",
}


def drawn_layout(name):
    case = around.CASES[name]
    layouts = list(ON_FOUR_RANKS)[: 1 if case.one_replica or case.rows_interact else None]
    layouts = [layout for layout in layouts if name not in LEFT_OUT.get(layout, "").split()]
    return random.Random(f"{os.environ.get('PARITY_SEED', 0)} {name}").choice(layouts)


@pytest.mark.parametrize("name", around.CASES)
@pytest.mark.slow
@pytest.mark.sample(5)
def test_matches_one_device(ranks, name):
    assert_parity(ranks, 2, f"around.{name}")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), [(name, drawn_layout(name)) for name in around.CASES])
@pytest.mark.sample(3)
def test_matches_on_four_ranks(ranks, name, layout):
    assert_parity(ranks, 4, f"around.{name}", **ON_FOUR_RANKS[layout])
