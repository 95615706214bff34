"""The ranks of a pipeline run the script's hooks each for itself. They must agree, or say that they do not."""

import random

import numpy as np
import pytest
import torch

from tests.parity.case import Case
from tests.parity.plain import CLASSES, table
from tests.parity.whole import Classifier
from tests.steps.helpers import assert_matches, assert_stops

slow = pytest.mark.slow


class ShufflesInTransfer(Classifier):
    """The order of the rows matters only if the ranks differ in it."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.global_step != 4:
            return batch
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
    def on_train_batch_start(self, batch, batch_idx):
        if self.trainer.is_global_zero and self.global_step in (2, 5):
            batch[1].add_(1).remainder_(CLASSES)


@pytest.mark.parametrize(
    "module", [ShufflesInTransfer, *(pytest.param(each, marks=slow) for each in (ShufflesInStep, RelabelsOnFirstRank))]
)
def test_all_ranks_work_on_the_same_batch(ranks, module):
    assert_matches(ranks, 2, Case(module, table))


class DecaysOnFirstRank(Classifier):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.trainer.optimizers[0].param_groups[0]["lr"] /= 2


class WarmsUpOnFirstRank(Classifier):
    def on_before_optimizer_step(self, optimizer):
        if self.trainer.is_global_zero:
            optimizer.param_groups[0].update(lr=0.01 * (self.global_step + 1), momentum=0.1 * (self.global_step + 1))


class DecaysInFirstRanksStep(Classifier):
    def training_step(self, batch, batch_idx):
        if self.trainer.is_global_zero:
            self.trainer.optimizers[0].param_groups[0]["lr"] /= 2
        return self.loss(batch)


@pytest.mark.parametrize("module", [WarmsUpOnFirstRank, pytest.param(DecaysOnFirstRank, marks=slow)])
def test_a_hooks_change_of_the_rate_reaches_all_stages(ranks, module):
    assert "learning rates" not in assert_matches(ranks, 2, Case(module, table)).warnings


@slow
def test_a_rate_that_differs_between_stages_stops_the_run(ranks):
    assert_stops(ranks, Case(DecaysInFirstRanksStep, table), "different learning rates")


@slow
def test_a_change_of_the_rate_between_batches_reaches_all_replicas(ranks):
    said = assert_matches(ranks, 2, Case(DecaysOnFirstRank, table), pipeline_parallel_size=1)
    assert "learning rates" not in said.warnings
