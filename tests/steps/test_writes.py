"""A step may write in place: to activations and their views, to ordinary tensors, and to weights."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.parity.case import KEPT, SCHEDULED, Case
from tests.parity.plain import CLASSES, WIDTH, Residual, table
from tests.parity.whole import Classifier
from tests.steps.helpers import assert_order, case_of, usual

slow = pytest.mark.slow


def through_views(net, x, y, index):
    hidden = net.body(x)
    half = hidden[:, :8]
    hidden[:, 2] = 0
    hidden.view(len(x), 2, -1).transpose(1, 2)[:, 1].mul_(3)
    with torch.no_grad():
        hidden.clamp_(-1, 1)
    return F.cross_entropy(net.head(hidden) + half[:, :CLASSES], y)


def to_a_base_whose_view_waits(net, x, y, index):
    early = net.body[0](x)
    column = early[:, 0]
    early += net.body[1:](early.clone())
    return F.cross_entropy(net.head(early + column[:, None]), y)


def into_a_fresh_tensor(net, x, y, index):
    both = torch.zeros(len(x), 2, CLASSES)
    both[:, 0], both[:, 1] = net(x), net(-x)
    return F.cross_entropy(both.sum(1), y)


def into_a_running_sum(net, x, y, index):
    loss = usual(net, x, y, index)
    net.seen.setdefault("total", torch.zeros(())).mul_(0.9).add_(loss.detach())
    if index == 1:
        net.note(total=net.seen["total"].tolist())
    return loss


def to_the_batch_between_calls(net, x, y, index):
    with torch.no_grad():
        first = net(x)
    x.neg_()
    return F.cross_entropy(first + 2 * net(x), y)


def to_a_weight_first(net, x, y, index):
    net.body[0].up.weight.data.mul_(0.99)
    return usual(net, x, y, index)


def with_a_penalty_on_all_weights(net, x, y, index):
    return usual(net, x, y, index) + 1e-2 * sum(each.square().sum() for each in net.parameters())


def by_detaching(net, x, y, index):
    target, both = net(-x), torch.zeros(len(x), CLASSES)
    both += net(2 * x)
    target.detach_()
    both.detach_()
    return usual(net, x, y, index) + F.mse_loss(net(x), target + both)


def into_a_tensor_that_it_reads(net, x, y, index):
    losses = torch.zeros(2)
    losses[0], losses[1] = usual(net, x, y, index), usual(net, -x, y, index)
    net.note(losses=losses.tolist())
    return losses.sum()


STEPS = through_views, into_a_running_sum, to_a_base_whose_view_waits, into_a_fresh_tensor, to_the_batch_between_calls
STEPS += to_a_weight_first, with_a_penalty_on_all_weights, by_detaching, into_a_tensor_that_it_reads


@pytest.mark.parametrize("step", [*STEPS[:2], *(pytest.param(each, marks=slow) for each in STEPS[2:])])
def test_matches_one_device(ranks, step):
    assert_order(ranks, case_of(step), SCHEDULED)


class Shifted(Residual):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(WIDTH))

    def forward(self, x):
        return super().forward(x) + self.shift


def to_a_buffer_afterwards(net, x, y, index):
    loss = usual(net, x, y, index)
    net.body[1].shift.add_(0.3)
    return loss


@slow
def test_a_call_does_not_see_a_later_write_to_its_buffer(ranks):
    assert_order(ranks, case_of(to_a_buffer_afterwards, Shifted), SCHEDULED)


class GivesAView(Residual):
    def forward(self, x):
        return (hidden := super().forward(x)), hidden[:, :1]


def to_one_of_two_results(net, x, y, index):
    for block in net.body:
        hidden, column = block(x)
        x = hidden.relu_() + column
    return F.cross_entropy(net.head(x / 8), y)


def test_a_write_to_a_result_reaches_its_view(ranks):
    assert_order(ranks, case_of(to_one_of_two_results, GivesAView), SCHEDULED)


class FollowsATarget(Classifier):
    def __init__(self):
        super().__init__()
        self.target = copy.deepcopy(self.body).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) + F.mse_loss(self.body(batch[0]), self.target(-batch[0]))
        if batch_idx == 1:
            self.target.load_state_dict(self.body.state_dict())
        return loss


class AveragesATarget(FollowsATarget):
    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            for kept, weight in zip(self.target.parameters(), self.body.parameters()):
                kept.lerp_(weight, 0.3)
        return super().training_step(batch, 0)


@pytest.mark.parametrize("module", [FollowsATarget, pytest.param(AveragesATarget, marks=slow)])
def test_a_step_may_copy_weights_into_a_target_network(ranks, module):
    assert_order(ranks, Case(module, table), KEPT)
