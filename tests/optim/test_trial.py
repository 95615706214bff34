"""How far the update of published optimizers reaches."""

from functools import partial

import pytest
import pytorch_optimizer as published
import torch
from torch import nn

from lightning_pipe.optim.trial import Reach, reach_of


class Renamed(torch.optim.Adagrad):
    """Makes its state at once, and is not known by its class."""


@pytest.mark.parametrize(
    ("build", "reach"),
    [
        (Renamed, Reach.ELEMENT),
        (published.Lion, Reach.ELEMENT),
        (published.MADGRAD, Reach.ELEMENT),
        (published.SM3, Reach.WEIGHT),
        (published.Lamb, Reach.WEIGHT),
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
