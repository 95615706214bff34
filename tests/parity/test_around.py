"""Outside a step the module is one model."""

import pytest

from tests.parity import around
from tests.parity.case import assert_parity

TENSOR_PLAN = {"net.*.up": "colwise", "net.*.down": "rowwise"}
LAYOUTS = {
    "two": (2, {}),
    "four": (4, {}),
    "replicas": (4, {"pipeline_parallel_size": 2}),
    "tensor": (4, {"tensor_parallel_size": 2, "tensor_parallel_plan": TENSOR_PLAN}),
    "sharded": (4, {"pipeline_parallel_size": 2, "sharding": "parameters"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", around.CASES)
def test_matches_one_device(ranks, name, layout):
    size, settings = LAYOUTS[layout]
    assert_parity(ranks, size, f"around.{name}", **settings)
