"""A number past its limit is refused before any work, by its name and value."""

import math

import pytest

from lightning_pipe import PipeConfigError, limits
from lightning_pipe.limits import Limit
from lightning_pipe.schedule import (
    StageCost,
    build_schedule,
    draw_text,
    forward_only,
    one_at_a_time,
    plan_layout,
    simulate,
    stage_costs,
)

UNITS = [StageCost()] * 8
SMALL = build_schedule("1f1b", (0, 1), 2)


@pytest.mark.parametrize(
    "build",
    [lambda *sizes: build_schedule("1f1b", *sizes), forward_only, lambda *sizes: one_at_a_time(*sizes, True)],
    ids=["build_schedule", "forward_only", "one_at_a_time"],
)
@pytest.mark.parametrize(
    ("placement", "microbatches", "message"),
    [
        ((0,), 10**6 + 1, "num_microbatches=1000001, but the limit is 1,000,000. Use fewer"),
        ((0, 1), 600_000, "2 stages x 600000 microbatches=1200000, but the limit is 1,048,576.*accumulate"),
        ((0, 1024), 1, "ranks=1025, but the limit is 1,024"),
        ((0, 1), 2.5, "num_microbatches=2.5.*whole number"),
        ((0, 1), 0, "num_microbatches=0"),
    ],
)
def test_sizes_of_a_schedule(build, placement, microbatches, message):
    with pytest.raises(PipeConfigError, match=message):
        build(placement, microbatches)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plan_layout(UNITS, 1025, 4), "ranks=1025"),
        (lambda: plan_layout(UNITS, 2, 10**6 + 1, "1f1b"), "num_microbatches=1000001"),
        (lambda: plan_layout(UNITS, 2, 600_000, "1f1b"), "2 stages x 600000 microbatches"),
        (lambda: plan_layout(UNITS, 2, 4, chunks_per_rank=129), "chunks_per_rank=129, but the limit is 128"),
        (lambda: plan_layout(UNITS, 2, 4, chunks_per_rank=128), "256 stages from 8 units.*smaller chunks_per_rank"),
        (lambda: plan_layout(UNITS, 2, 4, activation_memory=8e10), "activation_memory=8.*not in bytes"),
        (lambda: build_schedule("zbv", (0, 1, 1, 0), 4, None, 8e10), "activation_memory=8.*not in bytes"),
        (lambda: stage_costs(UNITS, (0, 8)), r"cuts=\(0, 8\).*below 8"),
        (lambda: simulate(SMALL, action_overhead=math.inf), "action_overhead=inf"),
        (lambda: simulate(SMALL, split_surcharge=-1), "split_surcharge=-1"),
        (lambda: draw_text(simulate(SMALL), 10_001), "width=10001, but the limit is 10,000"),
    ],
)
def test_other_numbers(call, message):
    with pytest.raises(PipeConfigError, match=message):
        call()


def test_the_planner_chooses_among_the_layouts_that_are_within_the_limit(monkeypatch):
    assert len(plan_layout(UNITS, 2, 4).cuts) > 2
    monkeypatch.setattr(limits, "PASSES", Limit(8, ""))
    assert len(plan_layout(UNITS, 2, 4).cuts) == 2


@pytest.mark.parametrize("allowance", [limits.ACTIVATION_MEMORY.most, math.inf])
def test_the_largest_allowance_reaches_the_lower_bound(allowance):
    assert simulate(build_schedule("zbv", (0, 1, 1, 0), 4, None, allowance)).makespan == 25
