"""A step may read its values, on all ranks or on some. A read after the loss costs neither the schedule nor a pass."""

import random
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_pipe import PipeStrategy
from lightning_pipe.comm import PointToPoint
from tests.parity.case import KEPT, SCHEDULED, fit
from tests.parity.plain import WIDTH, Residual
from tests.steps.helpers import assert_matches, assert_order, case_of, usual

slow = pytest.mark.slow


def scored(net, x, y):
    logits = net(x)
    return logits, F.cross_entropy(logits, y)


def loss_and_accuracy(net, x, y, index):
    logits, loss = scored(net, x, y)
    net.note(loss=loss.item(), text=float(f"{loss:.2f}"))
    net.note(right=(logits.argmax(1) == y).float().mean().item(), odds=logits.softmax(1).detach().numpy()[0, 0])
    return loss


def first_rank_now_and_then(net, x, y, index):
    logits, loss = scored(net, x, y)
    if net.trainer.is_global_zero and net.global_step % 3 == 1:
        net.note(loss=loss.item(), right=(logits.argmax(1) == y).sum().item())
    return loss


def scaled_afterwards(net, x, y, index):
    logits, loss = scored(net, x, y)
    net.note(loss=loss.item())
    return (loss + 0.1 * logits.square().mean()) / 4


def divided_by_its_value(net, x, y, index):
    loss = usual(net, x, y, index)
    return loss / loss.item()


def dropped_or_halved(net, x, y, index):
    loss = usual(net, x, y, index)
    return (loss, loss * 0.5, None)[net.global_step % 3] if loss.item() > 0 else None


def checked_after_each_block(net, x, y, index):
    for block in net.body:
        x = block(x)
        assert not x.isnan().any()
    return F.cross_entropy(net.head(x), y)


def kept_by_first_rank(net, x, y, index):
    logits, loss = scored(net, x, y)
    if net.trainer.is_global_zero:
        net.seen["noted odds"] = logits.detach().softmax(1)[0, 0]
    return loss


def weight_on_first_rank(net, x, y, index):
    loss = usual(net, x, y, index)
    if net.trainer.is_global_zero and index == 1:
        net.note(norm=net.head.weight.norm().item())
    return loss


def before_a_barrier(net, x, y, index):
    loss = usual(net, x, y, index)
    if net.trainer.is_global_zero:
        net.note(loss=loss.item())
    net.trainer.strategy.barrier()
    return loss


def picked_by_logits(net, x, y, index):
    logits = net(x)
    return logits[logits > 0].mean()


def picked_by_labels(net, x, y, index):
    return F.cross_entropy(net(x)[y != y[0] + 1], y[y != y[0] + 1])


def picked_by_position(net, x, y, index):
    rows = torch.arange(len(y))
    return -net(x).log_softmax(1)[rows, y].mean() + net.body(x).unflatten(1, (8, -1))[rows, y - 3].square().mean()


def with_own_constant(net, x, y, index):
    """The first rank's nodes differ from the shared ones only by a constant's contents."""
    logits, loss = scored(net, x, y)
    if net.trainer.is_global_zero:
        net.note(triple=(logits * torch.full((1,), 3.0)).mean().item())
    return loss + (logits * torch.full((1,), 0.2)).mean()


def by_each_ranks_dice(net, x, y, index):
    """The first rank's dice are those of one device."""
    dice = random.Random(net.global_step * 10 + net.global_rank)

    def maybe(name, read):
        if dice.random() < 0.4 and (value := read()) is not None and net.trainer.is_global_zero:
            net.note(**{name: value})

    hidden = net.body[:3](x)
    maybe("spread", lambda: hidden.std().item())
    logits = net.head(net.body[3:](hidden))
    maybe("guesses", lambda: logits.argmax(1).tolist())
    loss = F.cross_entropy(logits, y)
    maybe("loss", loss.item)
    loss = loss + 0.1 * logits.logsumexp(1).mean() if index % 2 else loss
    maybe("total", loss.item)
    return loss


FAST = loss_and_accuracy, first_rank_now_and_then, scaled_afterwards, divided_by_its_value, dropped_or_halved
FAST += kept_by_first_rank, weight_on_first_rank, before_a_barrier, with_own_constant, checked_after_each_block
FAST += (picked_by_position,)


@pytest.mark.parametrize("step", [*FAST[:2], *(pytest.param(each, marks=slow) for each in FAST[2:])])
def test_a_read_keeps_the_schedule(ranks, step):
    assert_order(ranks, case_of(step), SCHEDULED)


@slow
@pytest.mark.parametrize("step", [picked_by_logits, picked_by_labels])
def test_shapes_may_depend_on_values(ranks, step):
    assert_order(ranks, case_of(step), KEPT)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=slow)])
def test_each_rank_may_read_what_it_likes(ranks, size):
    assert_matches(ranks, size, case_of(by_each_ranks_dice), schedule="1f1b")


def _work_of_last_epoch(step):
    """The rows that this rank's blocks compute, and the elements that it sends."""
    work, strategy, plain, send = Counter(), PipeStrategy(schedule="1f1b"), F.linear, PointToPoint.send_forward

    def is_counted():
        return strategy.lightning_module.current_epoch

    def linear(x, *weights):
        work["rows"] += len(x) if type(x) is torch.Tensor and is_counted() else 0
        return plain(x, *weights)

    def sending(link, message, *place):
        work["sent"] += sum(each.numel() for each in message.tensors) if is_counted() else 0
        return send(link, message, *place)

    with mock.patch.object(F, "linear", linear), mock.patch.object(PointToPoint, "send_forward", sending):
        fit(case_of(step), strategy=strategy, devices=dist.get_world_size())
    return work


@pytest.mark.parametrize("step", [loss_and_accuracy, first_rank_now_and_then])
def test_a_read_costs_no_second_pass(ranks, step):
    quiet = ranks.run(2, _work_of_last_epoch, usual)
    assert quiet[0]["rows"] and quiet[0]["sent"] == (8 + 6 + 2) * WIDTH
    assert ranks.run(2, _work_of_last_epoch, step) == quiet


class Dropping(Residual):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.3)


def learns_from_what_it_read(net, x, y, index):
    """Its gradient is one only if the loss that was read is the one that is trained on."""
    loss = usual(net, x, y, index)
    return loss.detach() / loss.item() * net.head.bias[0] + 0 * loss


def writes_a_slice_afterwards(net, x, y, index):
    logits = net(x)
    assert not logits.isnan().any()
    logits[:, :2] = logits[:, :2].sigmoid()
    return F.cross_entropy(logits, y)


@slow
def test_a_slice_may_be_written_after_a_read(ranks):
    assert_matches(ranks, 2, case_of(writes_a_slice_afterwards))


@slow
def test_a_read_loss_has_the_draws_of_the_backward_pass(ranks):
    assert_matches(ranks, 2, case_of(learns_from_what_it_read, Dropping))
