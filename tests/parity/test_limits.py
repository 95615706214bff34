"""What replay cannot do stops every rank with the cause, and is never wrong in silence."""

import time

import pytest
import torch

from lightning_pipe import PipeStrategy
from tests.parity.case import Case, fit
from tests.parity.habits import Classifier
from tests.parity.plain import Residual, table


class GradientPenalty(Classifier):
    def training_step(self, batch, batch_idx):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(self.features(x).sum(), x, create_graph=True)
        return slope.square().mean()


class AveragingInStep(Classifier):
    def training_step(self, batch, batch_idx):
        self.blocks[0].up.weight.data.mul_(0.99)
        return self.loss(batch)


class RankDependentLoss(Classifier):
    def loss(self, batch):
        return super().loss(batch) * (2 if self.global_rank == 0 else 1)


class ClockDependent(Classifier):
    def features(self, x):
        return super().features(self.blocks[0](x) * (1 + time.perf_counter() % 1))


class RankZeroReadsLogitsLater(Classifier):
    def loss(self, batch):
        logits = self.head(self.features(batch[0]))
        if self.global_rank == 0 and self.global_step > 0:
            self.sample = logits.tolist()
        return logits.square().mean()


class SeparatedViews(Classifier):
    def features(self, x):
        early = self.blocks[0](x)
        column = early[:, 0]
        x = super().features(early.clone())
        early += x
        return x + column[:, None]


class LateLeak(Residual):
    def forward(self, x, notes):
        notes.terms += [x.mean()] * notes.wanted
        return super().forward(x)


class Notes:
    def __init__(self, wanted):
        self.wanted, self.terms = wanted, []


class LateSideLoss(Classifier):
    block = LateLeak

    def loss(self, batch):
        x, notes = batch[0], Notes(self.global_step > 0)
        for block in self.blocks:
            x = block(x, notes)
        return self.head(x).square().mean() + sum(notes.terms)


class Broken(Classifier):
    def features(self, x):
        return super().features(x) @ torch.ones(3, 3)


def train(module):
    fit(Case(module, table), strategy=PipeStrategy(schedule="1f1b"), devices=2)


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (GradientPenalty, "inside the forward of one submodule"),
        (AveragingInStep, "changes `blocks.0.up.weight` in place"),
        (RankDependentLoss, "ran the step differently"),
        (ClockDependent, "ran the step differently"),
        (RankZeroReadsLogitsLater, "only this rank calls `tolist`"),
        (SeparatedViews, "through another view"),
        (LateSideLoss, "left behind"),
        (Broken, "shapes cannot be multiplied"),
    ],
)
def test_stops_all_ranks_with_the_cause(ranks, module, words):
    for error in ranks.errors(2, train, module):
        assert words in error
