"""Seeded properties of the cuts, and where the plan puts the weights of real models."""

import random
from itertools import combinations, pairwise

import pytest
import torch
import torch.distributed as dist

from lightning_pipe import PipeStrategy
from lightning_pipe.options import Options
from lightning_pipe.plan.costs import Machine
from lightning_pipe.plan.pieces import Piece
from lightning_pipe.plan.stages import make_plan
from lightning_pipe.plan.update_time import UpdateTime
from lightning_pipe.schedule import Layout, StageCost, balanced_cuts
from tests.parity.case import Case, find, fit
from tests.parity.habits import Classifier
from tests.parity.plain import Residual, table
from tests.parity.spies import RUNS, Clears, spy


@pytest.mark.parametrize("seed", range(30))
def test_stages_are_contiguous_and_every_weight_has_its_stage(seed):
    draw = random.Random(seed)
    ranks, chunks = draw.randint(2, 4), draw.randint(1, 2)
    times = [draw.uniform(0.1, 3) for _ in range(draw.randint(ranks * chunks, 11))]
    pieces = [Piece(f"u{index}", {f"w{index}": None}, StageCost(time, time, time)) for index, time in enumerate(times)]
    options = Options(schedule="interleaved", chunks_per_rank=chunks)
    plan = make_plan(pieces, ["unused"], options, (), ranks, 8)
    assert [piece for stage in plan.stages for piece in stage] == pieces
    assert len(plan.stages) == ranks * chunks
    for rank, stage in zip(plan.layout.placement, plan.stages):
        assert stage
        assert all(plan.holders[name] == {rank} for piece in stage for name in piece.weights)
    assert plan.holders["unused"] == {ranks - 1}

    def dearest(cuts):
        return max(sum(times[start:stop]) for start, stop in pairwise([*cuts, len(times)]))

    best = min(dearest((0, *cuts)) for cuts in combinations(range(1, len(times)), ranks - 1))
    assert dearest(balanced_cuts(times, ranks)) == pytest.approx(best)


MACHINE = Machine(1, 1, memory_bytes=400, operations=1, link_bytes=8, messages=1)


def heavy_at_both_ends(head, trains=True):
    """Eight pieces of equal cost. The first and the last read 40 bytes each, and the others none."""
    reads = [{"embed": None}, *[{}] * 6, {head: None}]
    pieces = [Piece(f"u{index}", names, StageCost()) for index, names in enumerate(reads)]
    weights = {name: torch.empty(10, requires_grad=trains) for name in ("embed", head)}
    return pieces, weights, UpdateTime(pieces, weights, MACHINE)


@pytest.mark.parametrize(
    ("head", "trains", "together", "apart"), [("head", True, 2, 1), ("embed", True, 1, 6), ("head", False, 0, 0)]
)
def test_the_update_takes_as_long_as_on_the_slowest_rank(head, trains, together, apart):
    *_, update_time = heavy_at_both_ends(head, trains)
    assert update_time(Layout("zbv", (0, 2, 4, 6), (0, 1, 1, 0))) == together
    assert update_time(Layout("zero_bubble", (0, 2, 4, 6), (0, 1, 0, 1))) == apart


@pytest.mark.parametrize(("head", "holders"), [("head", [{0}, {1}]), ("embed", [{0}])])
def test_the_plan_parts_an_embedding_from_its_head_unless_they_are_tied(head, holders):
    pieces, weights, update_time = heavy_at_both_ends(head)
    plan = make_plan(pieces, list(weights), Options(chunks_per_rank=2), (), 2, 8, update_time)
    assert list(plan.holders.values()) == holders


def layout(name, settings):
    strategy = PipeStrategy(**settings)
    fit(find(name), strategy=strategy, devices=dist.get_world_size())
    plan = strategy.steps.pipeline.plan
    return [[piece.name for piece in stage] for stage in plan.stages], plan.holders


def test_stages_follow_execution_and_not_declaration(ranks):
    stages, _ = ranks.run(2, layout, "plain.out_of_order", {"schedule": "1f1b"})[0]
    assert [name.split(".")[0] for stage in stages for name in stage] == ["early"] * 4 + ["late"] * 4 + ["head"]


def test_only_the_tied_weight_is_on_two_ranks(ranks):
    _, holders = ranks.run(2, layout, "plain.tied_gpt", {"schedule": "1f1b"})[0]
    assert [name for name, held in holders.items() if len(held) > 1] == ["embed.weight"]


@pytest.mark.parametrize("name", ["plain.siamese", "habits.WeightPenalty"])
def test_a_second_pass_goes_back_to_the_weights_and_copies_none(ranks, name):
    _, holders = ranks.run(2, layout, name, {"schedule": "1f1b"})[0]
    assert all(len(held) == 1 for held in holders.values())


@pytest.mark.slow
def test_an_unread_cache_does_not_open_the_blocks(ranks):
    stages, _ = ranks.run(2, layout, "hub.llama", {"schedule": "1f1b"})[0]
    assert {f"model.model.layers.{index}" for index in range(8)} <= {name for stage in stages for name in stage}


class Counted(Residual):
    def forward(self, x):
        return spy(super().forward(x), self.index)


class SevenBlocks(Classifier):
    block = Counted

    def __init__(self):
        super().__init__()
        del self.blocks[7]
        for index, block in enumerate(self.blocks):
            block.index = index


def runs_in_last_batch(settings):
    strategy = PipeStrategy(num_microbatches=1, **settings)
    case = Case(SevenBlocks, table, {"callbacks": [Clears()]})
    fit(case, strategy=strategy, devices=dist.get_world_size(), limit_val_batches=0)
    return RUNS


@pytest.mark.parametrize(("size", "chunks"), [(3, 1), (2, 2)])
def test_each_of_seven_blocks_runs_once(ranks, size, chunks):
    runs = ranks.run(size, runs_in_last_batch, {"schedule": "interleaved", "chunks_per_rank": chunks})
    assert sorted(index for rank in runs for index in rank) == list(range(7))
