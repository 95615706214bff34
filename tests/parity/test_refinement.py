"""Cuts inside blocks. Only a costly model gets them, so these small ones are planned for a very slow machine."""

from unittest import mock

import pytest
import torch
from torch import nn

from lightning_pipe import PipeStrategy
from lightning_pipe.partition.costs import Machine
from lightning_pipe.runtime import pipeline
from tests.parity.case import Case, assert_close, fit
from tests.parity.habits import Classifier
from tests.parity.plain import WIDTH, table

SLOW = Machine(1e4, 1e4, 1e9, 1e9, 1e9, 1e9)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        x = x + self.b(self.a(x).tanh())
        return x + self.d(self.c(x).tanh())


class Branching(Block):
    def forward(self, x):
        return super().forward(x) if x.isfinite().all() else x


def seven_of(block):
    module = Classifier()
    module.blocks = nn.ModuleList(block() for _ in range(7))
    return module


def train(block, machine, settings):
    strategy = PipeStrategy(schedule="1f1b", **settings)
    stages = []

    def note_plan(*_):
        stages[:] = [[piece.name for piece in stage] for stage in strategy.steps.pipeline.plan.stages]

    def build():
        module = seven_of(block)
        module.on_train_end = note_plan
        return module

    with mock.patch.object(pipeline, "machine_of", return_value=machine or pipeline.machine_of(torch.device("cpu"))):
        return fit(Case(build, table), strategy=strategy, devices=2)[1:], stages


def planned(ranks, block, machine=SLOW, **settings):
    results, plans = zip(*ranks.run(2, train, block, machine, settings))
    assert_close(results, *fit(Case(lambda: seven_of(block), table), devices=1))
    return plans[0]


def test_only_the_block_under_the_cut_is_opened_and_the_plan_can_be_pinned(ranks):
    stages = planned(ranks, Block)
    assert stages == [
        ["blocks.0", "blocks.1", "blocks.2", "blocks.3.a", "blocks.3.b"],
        ["blocks.3.c", "blocks.3.d", "blocks.4", "blocks.5", "blocks.6", "head"],
    ]
    assert planned(ranks, Block, split_points=["blocks.3.c"]) == stages


@pytest.mark.parametrize(
    ("block", "settings"),
    [(Block, {"machine": None}), (Block, {"activation_checkpointing": 2}), (Branching, {})],
)
def test_cheap_recomputed_and_irregular_blocks_stay_whole(ranks, block, settings):
    names = [name for stage in planned(ranks, block, **settings) for name in stage]
    assert names == [*(f"blocks.{index}" for index in range(7)), "head"]
