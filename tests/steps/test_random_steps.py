"""Random steps of reductions, views, writes and reads give what one device gives."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pipe import PipeStrategy
from tests.parity.case import Case, assert_close, fit
from tests.parity.plain import WIDTH, table
from tests.steps.helpers import Stepping, assert_matches, case_of


def written_through_a_view(h, other, read):
    h = h.clone()
    h.view(len(h), 2, -1)[:, 1].mul_(0.5)
    return h


def written_by_rows(h, other, read):
    h = h.clone()
    h[::2] = other[::2]
    return h


def written_without_gradient(h, other, read):
    h = h.clone()
    h.detach()[:, :3].zero_()
    return h


def written_to_a_constant(h, other, read):
    out = torch.ones(h.shape, dtype=h.dtype)
    out[:, ::2] = h[:, 1::2]
    return out


def seen_through_an_old_view(h, other, read):
    h = h.clone()
    old = h.t()
    h.sub_(other)
    return old.t()


# These are exact on small whole numbers, in any order of summation.
EXACT = [
    written_through_a_view,
    written_by_rows,
    written_without_gradient,
    written_to_a_constant,
    seen_through_an_old_view,
    lambda h, other, read: h - other,
    lambda h, other, read: h.flip(0),
    lambda h, other, read: h.roll(1, 1),
    lambda h, other, read: h.t().reshape(h.shape),
    lambda h, other, read: h.view(-1, 2).flip(1).view_as(h) if h.is_contiguous() else h,
    lambda h, other, read: torch.cat([h, other])[1 : len(h) + 1],
    lambda h, other, read: torch.stack([h, other]).flatten(0, 1).chunk(2)[0],
    lambda h, other, read: h.where(other > 0, other),
    lambda h, other, read: h - h.detach().amax(0),
    lambda h, other, read: h - h[:1].detach(),
    lambda h, other, read: h * (1 if read((h > 0).sum()) % 2 else -1),
    lambda h, other, read: (read(h.argmax(1)), h)[1],
]
ROUNDED = [
    lambda h, other, read: h - h.mean(0),
    lambda h, other, read: h / (1 + h.square().mean()),
    lambda h, other, read: h.softmax(0) + other.softmax(1),
    lambda h, other, read: h.cumsum(0).tanh(),
    lambda h, other, read: (h @ other.t()).softmax(1) @ other,
    lambda h, other, read: h / (1 + read(h.abs().max())),
    lambda h, other, read: h + h[other > 0].sum() / 100,
]
LOSSES = [
    lambda h, y: h.square().mean(),
    lambda h, y: h.mean(0).square().sum(),
    lambda h, y: F.cross_entropy(h, y, ignore_index=int(y[0] + 1)),
    lambda h, y: (h[:, 0] * (y > 0)).sum() / (1 + (y > 0).sum()),
    lambda h, y: (1 + h.square().mean()).log() + h.std(),
    lambda h, y: h.logsumexp((0, 1)) / 4,
]


def random_step(seed, moves, losses, net, x, y, index):
    chance, earlier = random.Random(f"{seed} {net.global_step}"), [x]

    def read(value):
        net.note(**{f"read {len(earlier)}": (number := torch.tensor(value.tolist()).sum().item())})
        return number

    for block in net.body:
        earlier.append(block(earlier[-1]))
        if chance.random() < 0.5:
            earlier[-1] = chance.choice(moves)(earlier[-1], chance.choice(earlier[:-1]), read)
    loss = chance.choice(losses)(net.head(earlier[-1]), y)
    if chance.random() < 0.3:
        read(loss)
    return loss


def fp32_step(seed, *arguments):
    return random_step(seed, EXACT + ROUNDED, LOSSES, *arguments)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(each, marks=pytest.mark.slow) for each in range(2, 40))])
@pytest.mark.sample(3)
def test_in_fp32(ranks, seed):
    settings = {"num_microbatches": 2 + seed % 3, "schedule": ("1f1b", "zbv", "interleaved")[seed % 3]}
    assert_matches(ranks, 2 + seed % 2, case_of(partial(fp32_step, seed)), **settings)


class Permuting(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)
        self.weight.data = torch.eye(WIDTH)[torch.randperm(WIDTH)] * (torch.randint(2, (WIDTH,)) * 2 - 1)


class WithoutRounding(Stepping):
    """All its numbers fit in the 8 bits of bf16, so that no tolerance has to hide a fault. It keeps its gradients."""

    def __init__(self, seed):
        super().__init__(partial(random_step, seed, EXACT, [first_column]), Permuting)
        self.head = Permuting()

    def on_before_optimizer_step(self, optimizer):
        for name, weight in self.named_parameters():
            if weight.grad is not None:
                mixed = weight.grad.double().flatten() @ torch.arange(WIDTH**2).double().sin()
                self.seen[f"{name} {self.global_step}"] = mixed.item()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def first_column(h, y):
    return h[:, 0].float().sum()


def signs(rows, index):
    x, y = table(rows, index)
    return x.sign(), y


def _fit_exactly(seed, **options):
    return fit(Case(partial(WithoutRounding, seed), signs), precision=("bf16-mixed", "bf16-true")[seed % 2], **options)


def _fit_exactly_on_ranks(seed):
    return _fit_exactly(seed, strategy=PipeStrategy(num_microbatches=2 + seed % 3), devices=2)[1:]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(each, marks=pytest.mark.slow) for each in range(2, 20))])
@pytest.mark.sample(4)
def test_in_bf16(ranks, seed):
    start, weights, logs = _fit_exactly(seed, devices=1)
    assert any(value for name, value in logs.items() if "weight" in name)
    assert_close(ranks.run(2, _fit_exactly_on_ranks, seed), start, weights, logs)
