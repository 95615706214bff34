from collections import Counter

import pytest

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.schedule import SCHEDULES, Kind, StageCost, build_schedule, forward_only, schedule_name, simulate
from lightning_pipe.schedule.bound import lower_bound
from lightning_pipe.schedule.build import WHOLE_BACKWARD
from lightning_pipe.schedule.memory import full_allowance, least_activation_memory, least_memory
from lightning_pipe.schedule.textbook import looped_placement, v_placement
from tests.schedule.cases import SIZES, random_pipelines

TWO_CHUNK_BOUND = [12.5, 13.5, 25.5, 19.5, 51.5, 99.5, 103.5]


def kinds(schedule):
    return Counter(action.kind for order in schedule.actions for action in order)


@pytest.mark.parametrize(
    ("name", "chunks", "makespans", "peaks"),
    [
        ("gpipe", 1, [15, 21, 33, 27, 69, 117, 141], [4, 4, 8, 6, 16, 32, 32]),
        ("gpipe", 2, [13.5, 16.5, 28.5, 22.5, 58.5, 106.5, 118.5], [4, 4, 8, 6, 16, 32, 32]),
        ("1f1b", 1, [15, 21, 33, 27, 69, 117, 141], [2, 4, 4, 4, 8, 8, 16]),
        ("interleaved", 2, [13.5, 16.5, 28.5, 22.5, 58.5, 106.5, 118.5], [2.5, 4, 5.5, 6, 11.5, 11.5, 23.5]),
        ("zero_bubble", 1, [13, 15, 27, 21, 55, 103, 111], [2, 4, 4, 4, 8, 8, 16]),
        ("zero_bubble", 2, TWO_CHUNK_BOUND, [2, 4, 4, 4, 8, 8, 16]),
        ("zbv", 2, TWO_CHUNK_BOUND, [2, 4, 4, 4, 8, 8, 16]),
    ],
)
def test_makespan_and_memory_at_unit_costs(name, chunks, makespans, peaks):
    timelines = [
        simulate(build_schedule(name, v_placement(ranks) if name == "zbv" else looped_placement(ranks, chunks), count))
        for ranks, count in SIZES
    ]
    assert [timeline.makespan / chunks for timeline in timelines] == makespans
    assert [max(timeline.peak_memory) / chunks for timeline in timelines] == peaks


def test_1f1b_is_the_textbook_order():
    orders = build_schedule("1f1b", (0, 1, 2), 4).actions
    assert [" ".join(f"{action.kind.name[0]}{action.microbatch}" for action in order) for order in orders] == [
        "F0 F1 F2 B0 F3 B1 B2 B3",
        "F0 F1 B0 F2 B1 F3 B2 B3",
        "F0 B0 F1 B1 F2 B2 F3 B3",
    ]


@pytest.mark.parametrize("chunks", [2, 3])
def test_interleaved_keeps_its_bubble_at_any_microbatch_count(chunks):
    for ranks in range(1, 9):
        for microbatches in range(1, 21):
            makespan = simulate(build_schedule("interleaved", looped_placement(ranks, chunks), microbatches)).makespan
            assert makespan == 3 * (chunks * max(ranks, microbatches) + min(ranks, microbatches) - 1)


@pytest.mark.parametrize("name", [*SCHEDULES, "auto"])
def test_any_placement_gives_a_valid_schedule(name):
    for placement, microbatches, costs in random_pipelines(name):
        schedule = build_schedule(name, placement, microbatches, costs)
        timeline = simulate(schedule, costs)
        split = schedule.name not in WHOLE_BACKWARD
        assert len(schedule.actions) == max(placement) + 1
        assert timeline.makespan >= lower_bound(placement, costs, microbatches, split) - 1e-6
        if name in WHOLE_BACKWARD:
            assert set(kinds(schedule)) == {Kind.FORWARD, Kind.BACKWARD}
        else:
            assert max(timeline.peak_memory) <= full_allowance(placement, costs, microbatches) + 1e-6


@pytest.mark.parametrize("name", ["interleaved", "zero_bubble"])
def test_a_smaller_allowance_is_kept(name):
    for placement, microbatches, costs in random_pipelines(f"small {name}"):
        share = max(0.5, least_activation_memory(placement, costs))
        if share < 1:
            timeline = simulate(build_schedule(name, placement, microbatches, costs, share), costs)
            allowed = max(share * full_allowance(placement, costs, microbatches), least_memory(placement, costs))
            assert max(timeline.peak_memory) <= allowed + 1e-6


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_generation_loop_keeps_the_ranks_busy(name):
    assert simulate(build_schedule(name, (0, 1, 2, 3) * 60 + (0,), 8)).bubble < 0.05


@pytest.mark.parametrize("name", SCHEDULES[1:])
@pytest.mark.parametrize("placement", [(0, 1, 2, 3), (0, 1, 0, 1), (0, 1, 1, 0), (0, 1, 0, 1, 2)])
def test_memory_does_not_grow_with_the_batch(name, placement):
    short, long = (max(simulate(build_schedule(name, placement, count)).peak_memory) for count in (24, 96))
    assert long == short


def test_a_short_batch_runs_under_a_small_allowance():
    assert simulate(build_schedule("zbv", v_placement(4), 1, activation_memory=0.5)).peak_memory == (2, 2, 2, 2)


def test_backwards_stay_whole_where_splitting_gains_nothing():
    assert Kind.INPUT_GRAD not in kinds(build_schedule("zero_bubble", (0, 0), 4))
    assert Kind.INPUT_GRAD not in kinds(build_schedule("zero_bubble", (0, 1, 2), 4, [StageCost(weight_grad=0)] * 3))
    mixed = kinds(build_schedule("zbv", v_placement(4), 8))
    assert mixed[Kind.BACKWARD] > 8
    assert mixed[Kind.INPUT_GRAD] == mixed[Kind.WEIGHT_GRAD] > 0


def test_the_first_trained_stage_is_never_split():
    costs = [StageCost(1, 0, 0, 0), StageCost(), StageCost(), StageCost()]
    orders = build_schedule("zero_bubble", (0, 1, 2, 3), 8, costs).actions
    assert {action.kind for order in orders[:2] for action in order} == {Kind.FORWARD, Kind.BACKWARD}


def test_forward_only_takes_any_placement():
    for placement, microbatches, costs in random_pipelines("evaluation"):
        schedule = forward_only(placement, microbatches)
        simulate(schedule, costs)
        assert set(kinds(schedule)) == {Kind.FORWARD, Kind.RETURN}


@pytest.mark.parametrize("chunks", [1, 2, 3])
def test_returns_add_no_bubble(chunks):
    for ranks in range(1, 9):
        for microbatches in [*range(ranks, 21), 50]:
            makespan = simulate(forward_only(looped_placement(ranks, chunks), microbatches)).makespan
            assert makespan == chunks * microbatches + ranks - 1


@pytest.mark.parametrize("placement", [(0, 1, 2, 3), (0, 1, 0, 1), (0, 1, 1, 0), (0, 1, 1, 1)])
def test_returns_keep_memory_flat(placement):
    short, long = (simulate(forward_only(placement, count)).peak_memory for count in (40, 200))
    assert long == short


def test_names_are_normalised():
    assert [schedule_name(text) for text in ("1F1B", " Zero-Bubble", "AUTO")] == ["1f1b", "zero_bubble", "auto"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("interleave", (0, 1), 4), "Did you mean 'interleaved'"),
        (("???", (0, 1), 4), "Choose from: auto, gpipe"),
        (("1f1b", (), 4), "placement"),
        (("1f1b", (0, -1), 4), "placement"),
        (("1f1b", (0, 1), 0), "num_microbatches=0"),
        (("1f1b", (0, 1), 4, [StageCost()]), "1 costs for 2 stages"),
        (("zbv", (0, 1, 1, 0), 4, None, 0), "activation_memory=0"),
        (("zbv", (0, 1, 1, 0), 4, None, float("nan")), "activation_memory=nan"),
        (("zero_bubble", (0, 1, 2), 8, None, 0.2), "smallest value that works is 0.334"),
        (("gpipe", (0, 1), 4, None, 0.5), "holds all 4 microbatches"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(PipeConfigError, match=message):
        build_schedule(*arguments)
