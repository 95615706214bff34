"""In this folder `ranks` are on CUDA devices, so the helpers of the other tests build their Trainers for those."""

from pathlib import Path

import pytest

from tests.gpu.devices import GpuRanks, card_count, is_simulated, why_unavailable


@pytest.fixture(scope="session")
def _pools():
    """By the number of cards."""
    if reason := why_unavailable():
        pytest.skip(reason)
    pools = {cards: GpuRanks(cards) for cards in (card_count(), 1)}
    yield pools
    for each in pools.values():
        each.close()


def _recorded(pools, request):
    pools.usage.clear()
    yield pools
    pools.rest()
    request.node.user_properties.append(("gpu_usage", pools.usage[:]))


@pytest.fixture
def ranks(_pools, request):
    yield from _recorded(_pools[card_count()], request)


@pytest.fixture
def one_card(_pools, request):
    """Ranks that share a card, however many there are."""
    yield from _recorded(_pools[1], request)


@pytest.fixture
def simulated(ranks):
    """For a test that calls `devices.simulator()` on its ranks, and needs its NCCL."""
    if not is_simulated():
        pytest.skip("it inspects the simulated device")
    if ranks.cards < 4:
        pytest.skip("it needs four simulated cards")
    return ranks


@pytest.hookimpl(tryfirst=True)  # before samples are drawn
def pytest_collection_modifyitems(items):
    """Compiling the simulated device takes a minute, which `make test` does not have."""
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker("slow")
