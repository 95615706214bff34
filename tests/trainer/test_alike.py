"""The ranks of a pipeline run the script's hooks each for itself. They must agree, or say that they do not."""

import random

import numpy as np
import pytest
import torch

from lightning_pipe import PipeStrategy
from tests.parity.case import Case, fit, hearing
from tests.parity.plain import CLASSES, table
from tests.parity.whole import Classifier
from tests.steps.helpers import assert_matches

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


def warnings_of(module, settings):
    with hearing() as heard:
        fit(Case(module, table), strategy=PipeStrategy(**settings), devices=2)
    return "\n".join(heard)


@slow
def test_learning_rates_that_differ_are_loud(ranks):
    assert "different learning rates" in ranks.run(2, warnings_of, DecaysOnFirstRank, {})[0]
