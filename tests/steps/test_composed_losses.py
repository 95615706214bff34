"""Losses that are drawn from reductions, masks and ways of mixing rows all give the whole batch's result."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.parity.case import Base, Case
from tests.parity.plain import CLASSES, WIDTH, residuals
from tests.steps.helpers import assert_matches

LENGTH = 6
# Each stage lists first the choice that leaves the rows apart.
BEFORE = [lambda x: x, lambda x: x - x.mean(0), lambda x: x + 0.5 * x.roll(1, 0), lambda x: x / x.abs().max()]
AFTER = [
    lambda z: z,
    lambda z: z - z.mean(0).detach(),
    lambda z: z + 0.3 * z.flip(0),
    lambda z: z.softmax(0) * 3,
    lambda z: z.cumsum(0) / len(z),
    lambda z: z / z.norm(dim=0).clamp(min=1),
]
ELEMENTS = [
    lambda z, y: F.cross_entropy(z.transpose(1, 2), y.clamp(min=0), reduction="none"),
    lambda z, y: z.square().mean(-1),
    lambda z, y: -z.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None]).squeeze(-1),
    lambda z, y: F.softplus(z[..., 0] - z[..., 1]),
]
REDUCTIONS = [
    lambda each, mask: each.mean(),
    lambda each, mask: each.sum() / 40,
    lambda each, mask: each.sum() / each.numel(),
    lambda each, mask: (each * mask).sum() / mask.sum(),
    lambda each, mask: (each * mask).sum() / mask.sum().item(),
    lambda each, mask: (each * mask).mean() / (mask.float().mean() + 1e-3),
    lambda each, mask: each[mask].mean(),
    lambda each, mask: each.masked_select(mask).sum() / len(each),
    lambda each, mask: ((each * mask).sum(1) / mask.sum(1).clamp(min=1)).mean(),
    lambda each, mask: each.where(mask, torch.nan).nanmean(),
    lambda each, mask: each[each > each.detach().median()].mean(),
    lambda each, mask: each.flatten().topk(3).values.mean(),
    lambda each, mask: each.max() / 4,
    lambda each, mask: each.std(),
    lambda each, mask: each.mean(1).logsumexp(0),
    lambda each, mask: each.mean(0).square().mean() / 4,
    lambda each, mask: sum(row.mean() for row in each) / len(each),
    lambda each, mask: each[0].mean(),
    lambda each, mask: each[mask.any(1)].mean(),
]
OUTER = [lambda term: term, lambda term: 0.5 * term + 1, torch.log1p, lambda term: term / (term.detach() + 1)]


def draw(seed):
    """The positions of the choices: one before the model, and four for each term."""
    rng = random.Random(seed)

    def seldom(choices):
        return rng.randrange(len(choices)) if rng.random() < 0.25 else 0

    # The first terms of consecutive seeds go through all the reductions.
    reductions = [seed % len(REDUCTIONS), *rng.sample(range(len(REDUCTIONS)), rng.randint(0, 1))]
    return seldom(BEFORE), [(seldom(AFTER), rng.randrange(len(ELEMENTS)), each, seldom(OUTER)) for each in reductions]


class Composed(Base):
    def __init__(self, seed):
        super().__init__()
        self.recipe = draw(seed)
        self.net = nn.Sequential(*residuals(4), nn.Linear(WIDTH, CLASSES))

    def loss(self, batch):
        (before, terms), (x, labels) = self.recipe, batch
        logits, total = self.net(BEFORE[before](x)), 0
        for index, (after, element, reduction, outer) in enumerate(terms):
            term = REDUCTIONS[reduction](ELEMENTS[element](AFTER[after](logits), labels), labels >= 0)
            self.log(f"term{index}", term, batch_size=len(x))
            total = total + OUTER[outer](term)
        return 0.3 * total


def labelled(rows, index):
    """The first batch has all its labels, and so hides what a mask does. Later, the first row has none."""
    lengths = torch.randint(1, LENGTH + 1, (rows, 1)) * (torch.arange(rows) > 0)[:, None] if index else LENGTH
    labels = torch.randint(CLASSES, (rows, LENGTH)).masked_fill(torch.arange(LENGTH) >= lengths, -100)
    return torch.randn(rows, LENGTH, WIDTH), labels


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=() if seed < 5 else pytest.mark.slow) for seed in range(57)])
@pytest.mark.sample(5)
def test_matches_the_whole_batch(ranks, seed):
    assert_matches(ranks, 2 + (seed % 4 == 0), Case(partial(Composed, seed), labelled))
