"""Gradients that hooks, optimizers and later batches find on the weights are those of one device."""

import pytest
import torch
from torch import nn
from torchmetrics import SumMetric

from tests.trainer.helpers import Net, TiedNet, assert_parity, assert_refused, outcome, shares, table, text

pytestmark = pytest.mark.slow


class ReadsWithinAWindow(TiedNet):
    def on_train_batch_end(self, *_):
        self.seen.append(sum(each.grad.square().sum().item() for each in self.parameters() if each.grad is not None))


class ClipsWithinAWindow(TiedNet):
    def on_train_batch_end(self, *_):
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)


class BeginsToAccumulate(TiedNet):
    """The first window of two begins with the gradients of the last update."""

    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.accumulate_grad_batches = 1 if batch_idx < 3 else 2


class StepsItsHeadLessOften(Net):
    def configure_optimizers(self):
        self.own = torch.optim.SGD(self.head.parameters(), lr=0.1)
        return torch.optim.SGD(self.blocks.parameters(), lr=0.05)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 2:
            self.own.step()
            self.own.zero_grad()


class StepsItsTiedHeadLessOften(StepsItsHeadLessOften, TiedNet):
    pass


class SkipsAWindowsFirstBatch(StepsItsTiedHeadLessOften):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 3 else super().training_step(batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 6:
            self.own.step()


class ClippingEach(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.5})

    def step(self, closure):
        loss = closure()
        for weight in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            nn.utils.clip_grad_norm_(weight, 0.05)
            weight.data.add_(weight.grad, alpha=-self.param_groups[0]["lr"])
        return loss


class ClipsEachWeight(Net):
    def configure_optimizers(self):
        return ClippingEach(self.parameters())


class MakesAMetricForEachEpoch(Net):
    def on_train_epoch_start(self):
        self.labels = SumMetric()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.labels.update(batch[1].sum())

    def on_train_epoch_end(self):
        self.seen.append(self.labels.compute().item())


def fit(new_trainer, model, accumulated):
    module, trainer = model(), new_trainer(accumulate_grad_batches=accumulated)
    trainer.fit(module, shares(trainer, text(*[4] * 7) if issubclass(model, TiedNet) else table(*[8] * 7)))
    return outcome(trainer, module) | {"seen": module.seen}


CASES = [
    (ReadsWithinAWindow, 3), (ClipsWithinAWindow, 3), (BeginsToAccumulate, 1), (StepsItsHeadLessOften, 1),
    (StepsItsTiedHeadLessOften, 3), (SkipsAWindowsFirstBatch, 3), (ClipsEachWeight, 1),
    (MakesAMetricForEachEpoch, 1),
]  # fmt: skip


@pytest.mark.sample(len(CASES))
@pytest.mark.parametrize(("model", "accumulated"), CASES)
def test_matches_one_device(ranks, model, accumulated):
    assert_parity(ranks, 2, {}, fit, model, accumulated)


class WatchesTheBackward(TiedNet):
    def on_before_backward(self, loss):
        pass


def test_a_hook_before_the_first_backward_of_a_window_loses_no_tied_gradient(ranks):
    assert_parity(ranks, 4, {"data_parallel_size": 2, "sharding": "parameters"}, fit, WatchesTheBackward, 3)


class Detaches(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch).detach()


def test_a_loss_without_a_gradient_raises_as_on_one_device(ranks):
    assert_refused(ranks, 2, {}, fit, Detaches, 1, saying=["does not require grad"])
