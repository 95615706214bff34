"""The central test: ordinary modules end with the weights and logged values that one device gives them."""

import pytest

from tests.parity import habits, hub, hub_more, plain, stateful
from tests.parity.case import assert_parity, find


def names(family):
    return [f"{family.__name__.rpartition('.')[2]}.{name}" for name in family.CASES]


LAYOUTS = {
    "default": (2, {}),
    "interleaved": (4, {"schedule": "interleaved", "chunks_per_rank": 2, "num_microbatches": 3}),
    "gpipe": (3, {"schedule": "gpipe"}),
    "zbv": (2, {"schedule": "zbv", "num_microbatches": 4}),
    "zero_bubble": (4, {"schedule": "zero_bubble", "num_microbatches": 5}),
    "replicas": (4, {"schedule": "1f1b", "pipeline_parallel_size": 2}),
}
PLAIN = names(plain) + names(habits) + names(stateful)
HUB = names(hub) + names(hub_more)
# They add up, per replica, what one device sees whole.
ONE_REPLICA = {"habits.Tallies", "habits.RankZeroLogger"}


def check(ranks, name, layout):
    size, settings = LAYOUTS[layout]
    if find(name).rows_interact or name in ONE_REPLICA:
        settings = {key: value for key, value in settings.items() if key == "schedule" or key == "chunks_per_rank"}
    assert_parity(ranks, size, name, **settings)


def pairs():
    """The cases take turns through the layouts."""
    layouts = list(LAYOUTS)
    for index, name in enumerate(PLAIN + HUB):
        is_quick = name in PLAIN or name in ("hub.gpt2", "hub.llama")
        yield pytest.param(name, layouts[index % 6], marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "layout"), list(pairs()))
def test_matches_one_device(ranks, name, layout):
    check(ranks, name, layout)
