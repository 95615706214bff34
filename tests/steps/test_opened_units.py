"""A submodule that cannot run whole on microbatches is opened, and its operations join a program that batches share."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.parity.case import Case
from tests.parity.plain import WIDTH, Residual, table
from tests.steps.helpers import Stepping, assert_matches, fit_pipeline


class Layer(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.linear, self.after = nn.Linear(WIDTH, WIDTH), after

    def forward(self, x):
        return self.after(self.linear(x))


class WithLayer(Stepping):
    def __init__(self, step, after):
        super().__init__(step, Residual)
        self.side, self.layer = nn.Linear(WIDTH, WIDTH), Layer(after)


def case_of(step, after):
    return Case(partial(WithLayer, step, after), table, rows_interact=True)


def one_noise_for_all_rows(h):
    return h + (noise := torch.randn(WIDTH).expand_as(h)), noise + 0 * h.detach()


def noise_of_a_size(h):
    return h + (noise := torch.normal(0.0, 1.0, size=h.shape)), noise + 0 * h.detach()


def drop_path_where_rows_meet(h):
    kept = h.new_empty(h.shape).bernoulli_(0.5)
    return (h - h.mean(0)) * kept, kept + 0 * h.detach()


def logs_its_noise(net, x, y, index):
    h, noise = net.layer(net.body(x))
    net.log(f"noise {net.global_step}", (noise.flatten() * torch.arange(noise.numel()).sqrt()).sum())
    return F.cross_entropy(net.head(h), y)


@pytest.mark.slow
@pytest.mark.sample(3)
@pytest.mark.parametrize("after", [one_noise_for_all_rows, noise_of_a_size, drop_path_where_rows_meet])
def test_every_batch_draws_anew(ranks, after):
    _, logs, _ = ranks.run(2, fit_pipeline, case_of(logs_its_noise, after), {})[0]
    assert len(set(logs.values())) == len(logs) == 4


def scales_by_chance(h):
    h = h - h.mean(0)
    factors = torch.rand_like(h) + 0.5
    return h * factors, factors


def divides_by_what_it_read(net, x, y, index):
    """The read needs fewer nodes than the loss does."""
    h = net.body(x)
    side = net.side(h[:, None].expand(-1, 64, -1))
    scaled, factors = net.layer(h)
    return F.cross_entropy(net.head(scaled / torch.tensor(factors.tolist()) + side.mean(1)), y)


@pytest.mark.slow
def test_a_read_sees_the_draw_that_is_differentiated(ranks):
    assert_matches(ranks, 2, case_of(divides_by_what_it_read, scales_by_chance), num_microbatches=2)


def squeezes_to_another_axis(h):
    return h.view(-1, 4, 4, 1).squeeze().softmax(dim=1).reshape(h.shape)


def squeezes_an_axis_away(h):
    return h * h[..., None].squeeze().softmax(dim=1)


def squeezes_and_transposes(h):
    return h.view(-1, 4, 1, 4).squeeze().transpose(1, 2).reshape(h.shape)


def applies_the_layer(net, x, y, index):
    """Beside more work, or the planner would open the layer as too large for a stage."""
    return F.cross_entropy(net.head(net.layer(h := net.body(x)) + net.side(h[:, None].expand(-1, 64, -1)).mean(1)), y)


@pytest.mark.slow
@pytest.mark.sample(3)
@pytest.mark.parametrize("after", [squeezes_to_another_axis, squeezes_an_axis_away, squeezes_and_transposes])
def test_a_bare_squeeze_keeps_the_batch_dimension_of_one_row(ranks, after):
    assert_matches(ranks, 2, case_of(applies_the_layer, after), num_microbatches=8)
