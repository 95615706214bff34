"""The ranks of a pipeline run the script's hooks each for itself. They must agree, or say that they do not."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_pipe import PipeStrategy
from tests.parity.case import Case, fit, hearing
from tests.parity.plain import CLASSES, table
from tests.parity.whole import Classifier
from tests.ways.helpers import assert_matches

slow = pytest.mark.slow


class ShufflesInTransfer(Classifier):
    """The order of the rows matters only if the ranks differ in it."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        order = random.SystemRandom().sample(range(len(batch[0])), len(batch[0]))
        return [each[order] for each in batch]


class ShufflesInStep(Classifier):
    def __init__(self):
        super().__init__()
        self.chance = np.random.default_rng()

    def training_step(self, batch, batch_idx):
        order = torch.from_numpy(self.chance.permutation(len(batch[0])))
        return self.loss([each[order] for each in batch])


class RelabelsOnFirstRank(Classifier):
    since = 0

    def on_train_batch_start(self, batch, batch_idx):
        if self.trainer.is_global_zero and self.global_step >= self.since:
            batch[1].add_(1).remainder_(CLASSES)


@pytest.mark.parametrize(
    "module", [ShufflesInTransfer, *(pytest.param(each, marks=slow) for each in (ShufflesInStep, RelabelsOnFirstRank))]
)
def test_all_ranks_work_on_the_same_batch(ranks, module):
    assert "different batches" not in assert_matches(ranks, 2, Case(module, table)).warnings


class RelabelsLate(RelabelsOnFirstRank):
    since = 2


class DecaysOnFirstRank(Classifier):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.trainer.optimizers[0].param_groups[0]["lr"] /= 2


class CountsProcesses(Classifier):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01 * self.trainer.world_size)

    def on_train_epoch_end(self):
        dist.all_reduce(torch.ones(()))


def warnings_of(module, settings):
    with hearing() as heard:
        fit(Case(module, table), strategy=PipeStrategy(**settings), devices=2)
    return "\n".join(heard)


@slow
@pytest.mark.parametrize(
    ("module", "texts"),
    [
        (RelabelsLate, ["different batches"]),
        (DecaysOnFirstRank, ["different learning rates"]),
        (CountsProcesses, ["`trainer.world_size` covers all 2", "`torch.distributed.all_reduce` covers all 2"]),
    ],
)
def test_what_cannot_be_mended_is_loud(ranks, module, texts):
    heard = ranks.run(2, warnings_of, module, {})[0]
    assert [text for text in texts if text not in heard] == []


@slow
def test_processes_that_are_all_replicas_may_be_counted(ranks):
    assert "covers all" not in ranks.run(2, warnings_of, CountsProcesses, {"pipeline_parallel_size": 1})[0]
