"""A loss over the elements that a mask selects keeps the schedule, and the others have no part in it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.parity.case import KEPT, SCHEDULED, Base, Case
from tests.parity.plain import CLASSES, WIDTH, residuals
from tests.steps.helpers import assert_order

LENGTH = 6


def with_accuracy(net, z, y, mask):
    scores, labels = z[mask], y[mask]
    net.log("accuracy", (scores.argmax(-1) == labels).float().mean(), batch_size=len(z))
    return F.cross_entropy(scores / (1.0 + net.global_step), labels)


def normalized(net, z, y, mask):
    """For the elements that are not selected, zeros would give NaN."""
    positive = z.exp()[mask]
    return F.binary_cross_entropy(positive / positive.sum(-1, keepdim=True), F.one_hot(y[mask], CLASSES).float())


def against_a_target(net, z, y, mask):
    with torch.no_grad():
        target = z[mask]
    return F.mse_loss((2 * z)[mask], target)


LOSSES = {
    "target": against_a_target,
    "accuracy": with_accuracy,
    "normalized": normalized,
    "flat": lambda net, z, y, mask: F.cross_entropy(z.view(-1, CLASSES)[mask.view(-1)], y[mask], reduction="sum") / 9,
    "tokens": lambda net, z, y, mask: F.cross_entropy(z.transpose(1, 2), y, reduction="none")[mask].mean(),
    "each": lambda net, z, y, mask: F.cross_entropy(z[mask], y[mask], reduction="none").sqrt().mean(),
    "picked": lambda net, z, y, mask: -z[mask].log_softmax(-1).gather(1, y[mask][:, None]).mean(),
    "two": lambda net, z, y, mask: F.smooth_l1_loss(z[mask], z.tanh()[mask] * y[mask][:, None], beta=0.3),
    "poisoned": lambda net, z, y, mask: (z + mask[..., None].float().log())[mask].square().mean(0).sum(),
    "elements": lambda net, z, y, mask: z[..., 0].masked_select(mask).square().sum() / 20,
    "rows": lambda net, z, y, mask: z[torch.arange(len(z)) % 3 < 2].square().mean(),
}
QUICK = ("accuracy", "normalized")
BARRIERS = {
    "meeting": lambda net, z, y, mask: z[mask].softmax(0).square().sum(),
    "weighted": lambda net, z, y, mask: (z[mask] * net.net[-1].bias).square().mean(),
}


class Masked(Base):
    def __init__(self, name):
        super().__init__()
        self.name, self.net = name, nn.Sequential(*residuals(4), nn.Linear(WIDTH, CLASSES))

    def loss(self, batch):
        return (LOSSES | BARRIERS)[self.name](self, self.net(batch[0]), batch[1], batch[1] >= 0)


def sequences(rows, index):
    """The first row has no label."""
    labels = torch.randint(CLASSES, (rows, LENGTH)).masked_fill(torch.rand(rows, LENGTH) < 0.3, -100)
    labels[0], labels[-1, :2] = -100, 1
    return torch.randn(rows, LENGTH, WIDTH), labels


@pytest.mark.parametrize(
    "name", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in LOSSES]
)
def test_a_selection_keeps_the_schedule(ranks, name):
    assert_order(ranks, Case(partial(Masked, name), sequences), SCHEDULED)


@pytest.mark.slow
@pytest.mark.parametrize("name", BARRIERS)
def test_other_uses_of_a_selection_get_all_rows(ranks, name):
    assert max(assert_order(ranks, Case(partial(Masked, name), sequences), KEPT).orders) == KEPT
