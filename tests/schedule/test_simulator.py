import pytest

from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.schedule import Action, Kind, Schedule, StageCost, build_schedule, simulate

KINDS = {kind.name[0]: kind for kind in Kind}


def written(microbatches, *rows):
    """A schedule with one stage per rank, from rows such as "F0 B0"."""
    actions = tuple(
        tuple(Action(KINDS[word[0]], rank, int(word[1:])) for word in row.split()) for rank, row in enumerate(rows)
    )
    return Schedule("written", tuple(range(len(rows))), microbatches, actions)


def test_times_follow_costs_and_transfers():
    timeline = simulate(written(1, "F0 B0", "F0 I0 W0"), [StageCost(1, 2, 3, 10, 0.5), StageCost(4, 5, 6, 20, 99)])
    assert [[(start, end) for _, start, end in row] for row in timeline.actions] == [
        [(0, 1), (11, 16)],
        [(1.5, 5.5), (5.5, 10.5), (10.5, 16.5)],
    ]
    assert (timeline.makespan, timeline.peak_memory) == (16.5, (10, 20))
    assert timeline.bubble == pytest.approx(1 - 21 / 33)


def test_stages_of_one_rank_pay_no_transfer():
    assert simulate(build_schedule("1f1b", (0, 0), 1), [StageCost(transfer=5)] * 2).makespan == 6


def test_overhead_and_surcharge():
    assert simulate(written(1, "F0 B0"), action_overhead=0.25, split_surcharge=0.5).makespan == 3.5
    assert simulate(written(1, "F0 I0 W0"), action_overhead=0.25, split_surcharge=0.5).makespan == 4.75


def test_an_activation_lives_until_its_weight_gradient():
    assert simulate(written(2, "F0 I0 F1 W0 B1")).peak_memory == (2,)
    assert simulate(written(2, "F0 I0 W0 F1 B1")).peak_memory == (1,)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (written(2, "F0 B0 F1 B1", "F0 F1 B0 B1"), "deadlocks: rank 0 waits to run BACKWARD of microbatch 0"),
        (written(2, "F1 F0 B0 B1"), "FORWARD of microbatch 1 on stage 0, but that stage's next forward"),
        (written(2, "F0 F1 I0 B1 W0"), "next weight gradient is of microbatch 0"),
        (written(1, "F0 F0 B0"), "next forward is of microbatch 1"),
        (written(1, "B0 F0"), "before its forward"),
        (written(1, "F0 W0 I0"), "before its backward"),
        (written(1, "F0 I0"), "lacks the weight gradient of microbatch 0"),
        (written(1, "F0 B0 F1"), "there are 1 microbatches"),
        (Schedule("written", (1,), 1, written(1, "F0 B0").actions), "does not own that stage"),
    ],
)
def test_a_faulty_schedule_names_the_action(schedule, message):
    with pytest.raises(PipeError, match=message):
        simulate(schedule)


def test_costs_add_up_and_keep_the_last_transfer():
    first, second = StageCost(1, 2, 3, 4, 5), StageCost(10, 20, 30, 40, 50)
    assert first + second == StageCost(11, 22, 33, 44, 50)
    assert (first + second + first).units == (first, second, first)


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf")])
def test_a_cost_must_be_finite_and_not_negative(value):
    with pytest.raises(PipeConfigError, match="weight_grad="):
        StageCost(weight_grad=value)
