import os
from collections.abc import Iterator
from unittest import mock

import pytest

from tests.ranks import Ranks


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
        pools.retire_worn_pools()
