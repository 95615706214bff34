"""The plan follows costs that only a clock shows, once, and the result stays one device's."""

import time

import lightning as L
import pytest
import torch
from torch import nn

from tests.trainer.helpers import Block, Net, assert_same, on_one_device, on_pipeline, outcome, shares, table

DEPTH, BATCHES = 8, 8
PIPE = {"schedule": "1f1b", "num_microbatches": 4}


class Slow(Block):
    def forward(self, x):
        time.sleep(0.01)
        return super().forward(x)


class Uneven(Net):
    """A count of operations puts both slow blocks on the last rank."""

    def __init__(self):
        super().__init__(DEPTH - 2)
        self.blocks = nn.Sequential(*self.blocks, Slow(), Slow())


class Holdings(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, *_):
        held = [index for index, block in enumerate(module.blocks) if not block.linear.weight.is_meta]
        self.seen += [held] * (held not in self.seen[-1:])
        trainer.should_stop = trainer.global_step % BATCHES == 0


def train(new_trainer, path=None, resumed=None):
    """The Trainer expects a long run, which repays a change."""
    module, trainer = Uneven(), new_trainer(callbacks=[holdings := Holdings()], max_epochs=10_000)
    trainer.fit(module, shares(trainer, table(*[8] * BATCHES)), ckpt_path=resumed)
    if path is not None:
        trainer.save_checkpoint(path)
    return outcome(trainer, module), holdings.seen


def test_the_plan_changes_once_and_a_resumed_run_keeps_it(ranks, tmp_path):
    found = on_pipeline(ranks, 2, PIPE, train, tmp_path / "saved")
    assert_same([each[0] for each in found], on_one_device(ranks, train)[0])
    before, after = found[1][1]
    assert {DEPTH - 2, DEPTH - 1} <= set(before)
    assert after == [DEPTH - 1]
    assert on_pipeline(ranks, 2, PIPE, train, resumed=tmp_path / "saved")[1][1] == [after]


@pytest.mark.slow
def test_a_pinned_plan_stays(ranks):
    found = on_pipeline(ranks, 2, PIPE | {"split_points": ["blocks.4"]}, train)
    assert [each[1] for each in found] == [[[0, 1, 2, 3]], [[4, 5, 6, 7]]]


class Kernel(torch.autograd.Function):
    """Its work cannot be counted, so the first plan takes it to outweigh the pipeline's overhead."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Opaque(Block):
    def forward(self, x):
        return Kernel.apply(super().forward(x))


class RowsMeet(Net):
    def loss(self, batch):
        return self(batch[0]).softmax(0).square().sum()


def first_plan(new_trainer, kind, block):
    module, trainer = kind(DEPTH, block), new_trainer()
    trainer.fit(module, shares(trainer, table(8, 8)))
    return outcome(trainer, module), trainer.num_devices > 1 and trainer.strategy.steps.pipeline.plan.layout.schedule


@pytest.mark.parametrize(
    ("kind", "block", "schedules"),
    [(Net, Block, {"1f1b"}), (Net, Opaque, {"zbv", "zero_bubble"}), (RowsMeet, Opaque, {"interleaved"})],
)
def test_the_first_plan_suits_the_work_and_the_way(ranks, kind, block, schedules):
    found = on_pipeline(ranks, 2, {}, first_plan, kind, block)
    assert_same([each[0] for each in found], on_one_device(ranks, first_plan, kind, block)[0])
    assert found[0][1] in schedules
