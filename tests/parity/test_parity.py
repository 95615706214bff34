"""The central test: ordinary modules end with the weights and logged values that one device gives them."""

import pytest

from tests.parity import habits, hub, hub_more, plain, stateful
from tests.parity.case import check, names

PLAIN = names(plain, habits, stateful)
QUICK = {*PLAIN, "hub.gpt2", "hub.llama"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in PLAIN + names(hub, hub_more)],
)
def test_matches_one_device(ranks, name):
    check(ranks, name)
