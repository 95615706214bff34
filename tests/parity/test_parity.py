"""The central test: ordinary modules end with the weights and logged values that one device gives them."""

import pytest
import torch

from tests.parity import habits, hub, hub_more, plain, stateful
from tests.parity.case import check, names

PLAIN = names(plain, habits, stateful)
QUICK = {*names(plain), "hub.gpt2", "hub.llama"}


def marks(name):
    """CI has no time for the many plain cases on a third version of torch, between the oldest and the newest."""
    if name in QUICK:
        return [pytest.mark.portable]
    if name in PLAIN:
        return [pytest.mark.slow, pytest.mark.portable, pytest.mark.spare]
    return [pytest.mark.slow, pytest.mark.sample(4)]


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in PLAIN + names(hub, hub_more)])
def test_matches_one_device(ranks, name):
    if name == "habits.Scripted" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    check(ranks, name)
