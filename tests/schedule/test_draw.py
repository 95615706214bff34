from xml.etree import ElementTree

import pytest

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.schedule import StageCost, build_schedule, draw_svg, draw_text, forward_only, simulate


def test_text_shows_each_action_to_scale():
    assert draw_text(simulate(build_schedule("1f1b", (0, 1), 2)), width=25).splitlines() == [
        "rank 0 F0F1....B0--..B1--",
        "rank 1 ..F0B0--F1B1--....",
        "F forward, B whole backward, . idle",
        "1f1b: stages 2, microbatches 2, makespan 9, bubble 33.3%",
    ]


@pytest.mark.parametrize("width", [9, 40, 333])
def test_text_rows_have_the_given_width(width):
    rows = draw_text(simulate(build_schedule("interleaved", tuple(range(11)) * 2, 12)), width).splitlines()[:11]
    assert {len(row) for row in rows} == {width}


def test_too_small_a_width_is_refused():
    with pytest.raises(PipeConfigError, match="at least 8"):
        draw_text(simulate(build_schedule("1f1b", (0, 1), 2)), width=7)


def test_svg_has_a_titled_box_for_each_action():
    schedule = build_schedule("zbv", (0, 1, 1, 0), 4)
    titles = ElementTree.fromstring(draw_svg(simulate(schedule))).findall(".//{*}title")
    assert [title.text for title in titles] == [str(action) for order in schedule.actions for action in order]


@pytest.mark.parametrize("cost", [StageCost(), StageCost(0, 0, 0)])
def test_free_actions_and_idle_ranks_can_be_drawn(cost):
    timeline = simulate(forward_only((0, 2), 3), [cost] * 2)
    assert draw_text(timeline, 12).splitlines()[1] == "rank 1 ....."
    ElementTree.fromstring(draw_svg(timeline))
