import os
import random
from collections import defaultdict
from collections.abc import Iterator
from unittest import mock

import pytest

from tests.ranks import Ranks

SAMPLE = 2


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test's slow cases, all but a sample are spare. `sample(n)` sets its size, and PARITY_SEED draws it."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("spare"):
            marker = item.get_closest_marker("sample")
            cases[item.nodeid.partition("[")[0], marker.args[0] if marker else SAMPLE].append(item)
    for (name, count), found in cases.items():
        random.Random(f"{os.environ.get('PARITY_SEED', 0)} {name}").shuffle(found)
        for item in found[count:]:
            item.add_marker("spare")


@pytest.fixture(scope="session")
def ranks() -> Iterator[Ranks]:
    pools = Ranks()
    yield pools
    pools.close()


@pytest.fixture(autouse=True)
def _own_environment():
    """`seed_everything` leaves variables behind, which would reseed the Trainers of later tests."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _fresh_ranks(request):
    pools = request.getfixturevalue("ranks") if "ranks" in request.fixturenames else None
    yield
    if isinstance(pools, Ranks):  # a parameter may have that name
        pools.rest()
