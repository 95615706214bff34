"""How far the update of published optimizers reaches."""

from functools import partial

import pytest
import pytorch_optimizer as published
import torch
from torch import nn

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.optim.dry_run import Reach, reach_of
from lightning_pipe.options import UpdateOptions
from lightning_pipe.trainer.updates.checks import is_elementwise


class Renamed(torch.optim.Adagrad):
    """Makes its state at once, and is not known by its class."""


class Normalized(torch.optim.SGD):
    """It relies on the closure that Lightning passes."""

    def step(self, closure):
        closure()
        gradients = [each.grad for each in self.param_groups[0]["params"]]
        norm = nn.utils.get_total_norm(gradients)
        for gradient in gradients:
            gradient /= norm
        super().step()


class NeedsCard(torch.optim.SGD):
    def step(self, closure=None):
        raise RuntimeError("only on CUDA")


class NormalizedInFloat32(Normalized):
    def step(self, closure):
        if self.param_groups[0]["params"][0].dtype != torch.float32:
            raise TypeError("no kernel for this dtype")
        super().step(closure)


class NeedsTrainMode(torch.optim.SGD):
    """As the schedule-free optimizers do."""

    is_training = False

    def train(self):
        self.is_training = True

    def step(self, closure=None):
        if not self.is_training:
            raise RuntimeError("not in train mode")
        super().step(closure)


def test_a_wrapper_reaches_as_far_as_what_it_wraps():
    weights = [nn.Parameter(torch.ones(5, 7)) for _ in range(3)]
    assert reach_of(published.Lookahead(published.Prodigy(weights))) is Reach.MODEL
    assert reach_of(published.Lookahead(torch.optim.SGD(weights))) is Reach.WEIGHT


def test_an_optimizer_that_cannot_be_tried_must_declare_its_reach():
    optimizer = NeedsCard([nn.Parameter(torch.ones(5, 7))])
    layout = 2, 1, torch.device("cpu")
    with pytest.raises(PipeConfigError, match=r"could not be tried.*optimizer\.elementwise = False"):
        is_elementwise(optimizer, nn.Identity(), UpdateOptions(), *layout)
    optimizer.elementwise = False
    assert not is_elementwise(optimizer, nn.Identity(), UpdateOptions(), *layout)


@pytest.mark.parametrize(
    ("build", "reach"),
    [
        (Renamed, Reach.ELEMENT),
        (Normalized, Reach.MODEL),
        (NormalizedInFloat32, Reach.MODEL),
        (NeedsTrainMode, Reach.ELEMENT),
        (published.Lion, Reach.ELEMENT),
        (published.MADGRAD, Reach.ELEMENT),
        (published.SM3, Reach.WEIGHT),
        (published.Lamb, Reach.WEIGHT),
        (published.SPAM, Reach.WEIGHT),
        (torch.optim.Adafactor, Reach.WEIGHT),
        (torch.optim.Muon, Reach.WEIGHT),
        (torch.optim.SparseAdam, Reach.WEIGHT),
        (partial(published.Lamb, pre_norm=True), Reach.MODEL),
        (published.Prodigy, Reach.MODEL),
        (published.DAdaptAdam, Reach.MODEL),
        (published.DAdaptSGD, Reach.MODEL),
    ],
)
def test_the_trial_finds_the_reach_and_leaves_no_trace(build, reach):
    weights = [nn.Parameter(torch.ones(5, 7)) for _ in range(3)]
    optimizer, calls = build(weights), []
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    optimizer.register_step_post_hook(lambda *args: calls.append(args))
    before = repr(optimizer.state_dict()), torch.get_rng_state().tolist()
    assert reach_of(optimizer) is reach
    assert (repr(optimizer.state_dict()), torch.get_rng_state().tolist()) == before
    assert not calls
    assert all(weight.grad is None and weight.eq(1).all() for weight in weights)
