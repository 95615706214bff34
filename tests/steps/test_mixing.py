"""Rows may meet where the first batch's results do not show it: in a backward pass, behind a zero, or later."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.parity.case import SCHEDULED, Case
from tests.parity.plain import CLASSES, WIDTH, Residual, table
from tests.parity.whole import Classifier
from tests.steps.helpers import assert_matches, assert_order

slow = pytest.mark.slow


class WithBlock(Classifier):
    block = Residual

    def __init__(self):
        super().__init__()
        self.body[-2] = self.block()


def passing(change):
    class Passes(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: change(gradient))

    return Passes.apply


class Normalizes(WithBlock):
    class block(Residual):
        def forward(self, x):
            return passing(lambda gradient: 0.1 * gradient / gradient.norm())(super().forward(x))


class ClipsWeight(WithBlock):
    class block(Residual):
        def forward(self, x):
            clipped = passing(lambda gradient: gradient.clamp(-0.01, 0.01))(self.up.weight)
            return x + F.linear(x, clipped)[:, :WIDTH]


class CentersInHook(WithBlock):
    class block(Residual):
        def forward(self, x):
            if (x := super().forward(x)).requires_grad:
                x.register_hook(lambda gradient: gradient - gradient.mean(0))
            return x


class Gated(WithBlock):
    class block(Residual):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return super().forward(x) + self.gate * x.mean(0)


class ScalesStepSize(WithBlock):
    """As quantization with a learned step size does."""

    class block(Gated.block):
        def forward(self, x):
            scaled = self.gate * x.numel() ** -0.5
            return Residual.forward(self, x) * (1 + (self.gate - scaled).detach() + scaled)


class CountsTokens(Classifier):
    def __init__(self):
        super().__init__()
        self.hints = nn.Embedding(CLASSES, WIDTH, scale_grad_by_freq=True)

    def loss(self, batch):
        return super().loss((batch[0] + self.hints(batch[1] % 2), batch[1]))


class CountsTokensUntraced(CountsTokens):
    def __init__(self):
        super().__init__()
        self.hints = torch.jit.script(self.hints)


@pytest.mark.parametrize(
    "module",
    [
        Gated,
        pytest.param(CountsTokensUntraced, marks=slow),
        *(pytest.param(m, marks=slow) for m in (Normalizes, ClipsWeight, CentersInHook, ScalesStepSize, CountsTokens)),
    ],
)
@pytest.mark.sample(3)
def test_rows_may_meet_in_the_backward_pass(ranks, module):
    assert_matches(ranks, 2, Case(module, table))


class Reverses(WithBlock):
    class block(Residual):
        def forward(self, x):
            return passing(lambda gradient: -gradient.clamp(-0.01, 0.01))(super().forward(x))


@slow
def test_a_backward_pass_that_keeps_rows_apart_is_split_though_it_is_not_linear(ranks):
    assert_order(ranks, Case(Reverses, table), SCHEDULED)


class StartsAtZero(Classifier):
    mix = staticmethod(lambda scores: scores / len(scores))

    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def loss(self, batch):
        scores = self.head(self.body(batch[0]))
        return F.cross_entropy(scores + self.mix(scores), batch[1])


class NormalizesZeros(StartsAtZero):
    mix = staticmethod(lambda scores: F.normalize(scores, dim=0, eps=0.2))


class TracksInstances(WithBlock):
    class block(nn.InstanceNorm1d):
        def __init__(self):
            super().__init__(2, affine=True, track_running_stats=True)

        def forward(self, x):
            return super().forward(x.unflatten(1, (2, -1))).flatten(1)


@slow
@pytest.mark.parametrize("module", [StartsAtZero, NormalizesZeros, TracksInstances])
def test_what_the_first_values_disguise_is_exact(ranks, module):
    assert_matches(ranks, 2, Case(module, table))


class Ramps(WithBlock):
    class block(Residual):
        share = 0.0

        def forward(self, x):
            return super().forward(x - self.share * x.mean(0))

    def on_train_batch_start(self, batch, batch_idx):
        self.body[-2].share = max(self.global_step - 2, 0) / 4


class SwitchesInStep(WithBlock):
    class block(Residual):
        centers = False

        def forward(self, x):
            return super().forward(x - x.mean(0) if self.centers else x)

    def training_step(self, batch, batch_idx):
        self.body[-2].centers = self.global_step > 2
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        pass


class BeginsToTrack(WithBlock):
    """Its switch is a buffer, as in quantization-aware training."""

    class block(Residual):
        def __init__(self):
            super().__init__()
            self.register_buffer("is_on", torch.zeros(()))
            self.register_buffer("center", torch.zeros(WIDTH))

        def forward(self, x):
            if self.is_on and self.training:
                self.center.lerp_(x.detach().mean(0), 0.5)
            return super().forward(x - self.center)

    def on_train_epoch_start(self):
        self.body[-2].is_on.fill_(self.current_epoch)


class GetsShare(Classifier):
    class Centers(Residual):
        def forward(self, x, share):
            return super().forward(x - share * x.mean(0))

    def __init__(self):
        super().__init__()
        self.centers = self.Centers()

    def loss(self, batch):
        return super().loss((self.centers(batch[0], self.current_epoch / 2), batch[1]))


class Counts(WithBlock):
    """It changes a block's state before every batch."""

    since = 1000

    class block(Residual):
        step = 0

        def forward(self, x):
            return super().forward(x - (self.step >= self.since) * x.mean(0))

    def on_train_batch_start(self, batch, batch_idx):
        self.body[-2].step, self.body[-2].since = self.global_step, self.since

    def validation_step(self, batch, batch_idx):
        pass

    def on_fit_start(self):
        self.body[-2].since = self.since


class CountsToThree(Counts):
    since = 3


@pytest.mark.parametrize(
    "module",
    [Ramps, *(pytest.param(each, marks=slow) for each in (SwitchesInStep, BeginsToTrack, GetsShare, CountsToThree))],
)
def test_a_submodule_may_begin_to_mix_rows(ranks, module):
    assert_matches(ranks, 2, Case(module, table))
