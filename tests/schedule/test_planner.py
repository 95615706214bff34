import random
import re

import pytest

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.schedule import SCHEDULES, Layout, StageCost, plan_layout
from tests.schedule.cases import EQUAL_BLOCKS, FROZEN_BASE, HEAVY_HEAD, SIZES, random_cost, run_layout

UNIT = StageCost()


@pytest.mark.parametrize(
    ("memory", "makespans"),
    [
        pytest.param(lambda p: p, [12.5, 13.5, 25.5, 19.5, 51.5, 99.5, 103.5], id="lower bound"),
        pytest.param(lambda p: (p + 2) // 2, [12.5, 17, 26.5, 20.5, 56.5, 104.5, 116.5], id="V-Half"),
        pytest.param(lambda p: (p + 4) // 3, [13.5, 17.5, 29.5, 23.5, 61.5, 109.5, 125.5], id="V-Min"),
    ],
)
def test_two_chunks_match_the_published_schedules(memory, makespans):
    for (ranks, microbatches), makespan in zip(SIZES, makespans):
        units, share = [UNIT] * 2 * ranks, memory(ranks) / ranks
        layout = plan_layout(units, ranks, microbatches, chunks_per_rank=2, activation_memory=share)
        timeline = run_layout(layout, units, microbatches, share)
        assert timeline.makespan / 2 <= makespan
        assert max(timeline.peak_memory) / 2 <= memory(ranks)


@pytest.mark.parametrize(
    ("units", "ranks", "overhead", "ratio"),
    [(EQUAL_BLOCKS, 4, 0.15, 0.8), (HEAVY_HEAD, 2, 0.02, 0.925), (FROZEN_BASE, 4, 0.02, 0.83)],
    ids=["equal blocks", "heavy head", "frozen base"],
)
def test_auto_beats_1f1b_within_its_memory(units, ranks, overhead, ratio):
    auto, plain = (
        run_layout(
            plan_layout(units, ranks, 8, name, action_overhead=overhead),
            units,
            8,
            action_overhead=overhead,
            split_surcharge=0.03,
        )
        for name in ("auto", "1f1b")
    )
    assert auto.makespan <= ratio * plain.makespan
    assert max(auto.peak_memory) <= max(plain.peak_memory) + 1e-9


def test_auto_is_never_slower_or_fuller_than_1f1b():
    rng = random.Random(0)
    for _ in range(20):
        ranks, microbatches = rng.randint(1, 8), rng.randint(1, 20)
        units = [random_cost(rng) for _ in range(rng.randint(ranks, 3 * ranks))]
        auto, plain = (
            run_layout(plan_layout(units, ranks, microbatches, name), units, microbatches) for name in ("auto", "1f1b")
        )
        assert auto.makespan <= plain.makespan + 1e-6
        assert max(auto.peak_memory) <= max(plain.peak_memory) + 1e-6


def test_overhead_makes_a_tiny_model_take_1f1b():
    units = [StageCost(0.05, 0.05, 0.05, 1, 0.13)] * 8
    assert plan_layout(units, 2, 16, action_overhead=0.15) == Layout("1f1b", (0, 4), (0, 1))


def test_one_rank_takes_one_stage():
    assert plan_layout([UNIT] * 8, 1, 4) == Layout("1f1b", (0,), (0,))


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_named_schedule_is_kept(name):
    layout = plan_layout([UNIT] * 4, 2, 4, name.upper())
    assert layout.schedule == name
    assert layout.placement == {"gpipe": (0, 1), "1f1b": (0, 1), "zbv": (0, 1, 1, 0)}.get(name, (0, 1, 0, 1))


def test_interleaved_takes_one_chunk_if_units_are_few():
    assert plan_layout([UNIT] * 3, 2, 4, "interleaved").placement == (0, 1)


def test_given_cuts_are_kept():
    assert plan_layout([UNIT] * 8, 2, 4, cuts=[0, 1, 2, 7]).cuts == (0, 1, 2, 7)
    assert plan_layout([UNIT] * 8, 2, 4, cuts=[0, 7]).cuts == (0, 7)


def test_a_plan_is_repeatable():
    assert plan_layout(HEAVY_HEAD, 2, 8) == plan_layout(list(HEAVY_HEAD), 2, 8)


@pytest.mark.parametrize("name", ["auto", "1f1b", "zbv"])
def test_the_smallest_allowance_that_an_error_names_works(name):
    with pytest.raises(PipeConfigError, match=r"activation_memory=0\.01 ") as error:
        plan_layout(HEAVY_HEAD, 3, 6, name, activation_memory=0.01)
    share = float(re.search(r"works is (\d\.\d+)", str(error.value))[1])
    timeline = run_layout(plan_layout(HEAVY_HEAD, 3, 6, name, activation_memory=share), HEAVY_HEAD, 6, share)
    plain = run_layout(plan_layout(HEAVY_HEAD, 3, 6, "1f1b"), HEAVY_HEAD, 6)
    assert max(timeline.peak_memory) <= share * max(plain.peak_memory)
    with pytest.raises(PipeConfigError):
        plan_layout(HEAVY_HEAD, 3, 6, name, activation_memory=share - 0.002)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ranks": 0}, "0 ranks"),
        ({"ranks": 9}, "9 stages from 8 units"),
        ({"microbatches": 0}, "num_microbatches=0"),
        ({"schedule": "zvb"}, "Did you mean 'zbv'"),
        ({"chunks_per_rank": 0}, "chunks_per_rank=0"),
        ({"chunks_per_rank": 5}, "10 stages from 8 units"),
        ({"schedule": "gpipe", "chunks_per_rank": 2}, "needs chunks_per_rank=1"),
        ({"schedule": "1f1b", "cuts": (0, 2, 4, 6)}, "needs chunks_per_rank=1"),
        ({"schedule": "zbv", "chunks_per_rank": 3}, "needs chunks_per_rank=2"),
        ({"schedule": "zbv", "ranks": 5}, "10 stages from 8 units"),
        ({"cuts": (0, 2, 4)}, "a multiple of 2"),
        ({"cuts": (0, 4), "chunks_per_rank": 2}, "need 4 with chunks_per_rank=2"),
        ({"cuts": (0, 4, 4, 6)}, "in the order"),
        ({"cuts": (0, 8)}, "stay below 8"),
        ({"activation_memory": -1}, "activation_memory=-1"),
        ({"schedule": "gpipe", "activation_memory": 0.5}, "holds all 4 microbatches"),
        ({"action_overhead": -1}, "action_overhead=-1"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(PipeConfigError, match=message):
        plan_layout([UNIT] * 8, **{"ranks": 2, "microbatches": 4, **settings})
