"""Fused losses, autograd functions, hooks and 16 bits: code whose rows the rules alone cannot follow."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from tests.parity.case import KEPT, SCHEDULED, SERIAL, Case, fit
from tests.parity.plain import Residual
from tests.parity.whole import MaskedTokens, Tagger, answers
from tests.steps.helpers import assert_order, case_of, fit_pipeline, usual

slow = pytest.mark.slow


class Kernel(torch.autograd.Function):
    """A head with its loss, outside the dispatcher. Like a fused kernel, it has its gradients at once."""

    @staticmethod
    def forward(ctx, hidden, weight, labels):
        with torch.enable_grad():
            copies = [torch.tensor(each.detach().numpy(), requires_grad=True) for each in (hidden, weight)]
            loss = F.cross_entropy(F.linear(*copies), labels)
        ctx.gradients = torch.autograd.grad(loss, copies)
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return *(gradient * each for each in ctx.gradients), None


class Fuses(Tagger):
    def __init__(self, function):
        super().__init__()
        self.function, self.head.bias = function, None

    def loss(self, batch):
        return self.function(self.body(self.embed(batch[0])).flatten(0, 1), self.head.weight, batch[1].flatten())


def by_kernel(*arguments):
    return Kernel.apply(*arguments)


def by_torch(*arguments):
    return F.linear_cross_entropy(*arguments)


@pytest.mark.parametrize("function", [by_kernel, by_torch])
def test_a_fused_loss_is_the_mean_over_all_labels(ranks, function):
    if function is by_torch and not hasattr(F, "linear_cross_entropy"):
        pytest.skip("this torch has no such loss")
    assert_order(ranks, Case(partial(Fuses, function), answers), SCHEDULED)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -0.5 * gradient)


class UnitGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / gradient.norm())


class SideLoss(torch.autograd.Function):
    """The side loss gets a gradient of one, whatever the main loss is."""

    forward = staticmethod(lambda ctx, x, side: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: (gradient, gradient.new_ones(())))


def after_body(function, net, x, y, index):
    return F.cross_entropy(net.head(function(net.body(x))), y)


def reversed_gradient(x):
    return Reversal.apply(x)


def normalized_gradient(x):
    return UnitGradient.apply(x)


def hooked(x):
    x.register_hook(lambda gradient: gradient / gradient.norm())
    return x


def with_side_loss(x):
    return SideLoss.apply(x, 0.003 * x.square().mean())


@slow
@pytest.mark.parametrize(
    ("function", "order"),
    [(reversed_gradient, SCHEDULED), (normalized_gradient, KEPT), (hooked, KEPT), (with_side_loss, KEPT)],
)
def test_a_backward_pass_of_the_steps_own(ranks, function, order):
    assert_order(ranks, case_of(partial(after_body, function)), order)


class Ending(Residual):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, super().forward(x))


def attaches(block, x):
    return with_side_loss(x)


def counts_its_calls(block, x):
    block.calls = getattr(block, "calls", 0) + 1
    return x * (1 + block.calls / 100)


def reads_its_rows(block, x):
    return x * (1 + 1 / len(x))


def repairs_if_needed(block, x):
    return x if x.isfinite().all() else x.nan_to_num()


def seldom_mixes(block, x):
    return x / x.max() if x.max() > 3.5 else x


def rounds_in_numpy(block, x):
    return x + 0.01 * torch.from_numpy(x.detach().numpy().round())


@slow
@pytest.mark.parametrize(
    ("function", "order"),
    [
        (attaches, SERIAL),
        (counts_its_calls, SCHEDULED),
        (reads_its_rows, SERIAL),
        (repairs_if_needed, SERIAL),
        (seldom_mixes, SERIAL),
        (rounds_in_numpy, SCHEDULED),
    ],
)
def test_a_block_may_do_more_than_compute(ranks, function, order):
    assert_order(ranks, case_of(block=partial(Ending, function)), order)


def leaks(block, x):
    return x - 2**-12 * x.mean(0)


@pytest.mark.parametrize(("block", "is_split"), [(Residual, True), (partial(Ending, leaks), False)])
def test_rows_that_meet_by_less_than_a_rounding_error_are_seen(ranks, block, is_split):
    said = ranks.run(2, fit_pipeline, case_of(block=block, trainer={"precision": "bf16-true"}), {})[0][2]
    assert ("all rows at once" not in said.news) == is_split


def recomputed(is_reentrant, net, x, y, index):
    return F.cross_entropy(net.head(checkpoint(net.body[1:], net.body[0](x), use_reentrant=is_reentrant)), y)


@slow
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_step_may_checkpoint_several_stages(ranks, is_reentrant):
    assert_order(ranks, case_of(partial(recomputed, is_reentrant)), SCHEDULED)


def profiled(net, x, y, index):
    with profile(record_shapes=True), torch.profiler.record_function("model"):
        loss = usual(net, x, y, index)
        net.note(loss=loss.item())
    return loss


@slow
def test_the_profiler_may_record_shapes(ranks):
    assert_order(ranks, case_of(profiled), SCHEDULED)


class Profiled(MaskedTokens):
    def setup(self, stage):
        self.profiler = profile(record_shapes=True).__enter__()

    def on_train_end(self):
        self.profiler.__exit__(None, None, None)
        assert any(each.input_shapes for each in self.profiler.events() if each.name == "aten::addmm")
        del self.profiler


@slow
def test_the_profiler_may_record_whole_steps(ranks):
    assert_order(ranks, Case(Profiled, answers), SCHEDULED)


def without_labels(rows, index):
    ids, labels = answers(rows, index)
    return ids, labels.fill_(-100) if index == 2 else labels


@slow
def test_a_fused_mean_over_no_labels_is_zero(ranks):
    case = Case(partial(Fuses, by_kernel), without_labels)
    assert math.isnan(fit(case, devices=1)[2]["val_loss"])
    assert all(math.isfinite(logs["val_loss"]) for _, logs, _ in ranks.run(2, fit_pipeline, case, {}))
