"""A head with large logits runs in slices of positions, on one rank or several, and gives one device's result."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pipe.graph.slices import Sweep
from lightning_pipe.runtime import slicing, tuning
from tests.parity.case import KEPT, NOTED, SCHEDULED, Base, Case, assert_close, fit
from tests.parity.plain import WIDTH, residuals
from tests.steps.helpers import fit_pipeline

LENGTH, WORDS = 70, 300
slow = pytest.mark.slow


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, WORDS), labels.reshape(-1), **options)


def shifted(net, logits, labels):
    return flat(logits[:, :-1].contiguous().float(), labels[:, 1:])


def picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1) * (labels >= 0)


def with_z_loss(net, logits, labels):
    return shifted(net, logits, labels) + 0.01 * (1 + net.global_step) * logits.logsumexp(-1).square().mean()


def with_accuracy(net, logits, labels):
    loss = flat(logits, labels)
    net.seen[f"{NOTED}loss {net.global_step}"] = loss.item()
    net.seen[f"{NOTED}best {net.global_step}"] = (logits.argmax(-1) % 2)[labels >= 0].float().mean().item()
    net.seen[f"{NOTED}largest {net.global_step}"] = logits.detach().max().item()
    return loss


def distilled(net, logits, labels):
    with torch.no_grad():
        teacher = net.other(net.embed(labels.clamp(min=0))).softmax(-1)
    return F.kl_div((logits / 2.0).log_softmax(-1), teacher, reduction="sum") / labels.numel()


SLICED = {
    "plain": lambda net, logits, labels: flat(logits, labels),
    "shifted": shifted,
    "z-loss": with_z_loss,
    "accuracy": with_accuracy,
    "by hand": lambda net, logits, labels: -picked(logits, labels).sum() / (labels >= 0).sum(),
    "by row": lambda net, logits, labels: -F.logsigmoid(picked(logits, labels).mean(1) + 5).mean(),
    "classes second": lambda net, logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    "capped": lambda net, logits, labels: flat(3 * (logits[:, 40:] / 3).tanh(), labels[:, 40:]),
    "distilled": distilled,
    "not linear": lambda net, logits, labels: flat(logits, labels).log(),
}
WHOLE = {
    "positions meet": lambda net, logits, labels: flat(logits.cumsum(1) / LENGTH, labels),
    "neighbours": lambda net, logits, labels: flat(logits[:, 1:] - logits[:, :-1], labels[:, 1:]),
}


class Words(Base):
    def __init__(self, name, head):
        super().__init__()
        self.name, self.seen, self.is_time_first = name, {}, head == "time first"
        self.embed, self.body = nn.Embedding(WORDS, WIDTH), nn.Sequential(*residuals(4))
        self.head = None if head == "functional" else nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))
        self.other = nn.Linear(WIDTH, WORDS).requires_grad_(False) if name == "distilled" else None
        if head == "tied":
            self.head[1].weight = self.embed.weight

    def loss(self, batch):
        states = self.body(self.embed(batch[0]))
        if self.is_time_first:
            logits = self.head(states.transpose(0, 1).contiguous()).transpose(0, 1)
            return -picked(logits, batch[1]).mean()
        logits = F.linear(states, self.embed.weight) / 4 if self.head is None else self.head(states)
        return (SLICED | WHOLE)[self.name](self, logits, batch[1])


def words(rows, index):
    labels = torch.randint(WORDS, (rows, LENGTH))
    return torch.randint(WORDS, (rows, LENGTH)), labels.masked_fill(torch.rand(rows, LENGTH) < 0.3, -100)


def fit_in_slices(case, settings, most_bytes, least_gain):
    """Also the most positions that this rank has had in one slice."""
    evaluate = mock.patch.object(Sweep, "evaluate", autospec=True, side_effect=Sweep.evaluate)
    with (
        mock.patch.object(tuning.Tuning, "_slice_sizes", lambda *_: [most_bytes]),
        mock.patch.object(slicing, "_LEAST_GAIN", least_gain),
        evaluate as slices,
    ):
        found = fit_pipeline(case, settings)
    return *found, max((len(call.args[2]) for call in slices.call_args_list if not call.args[1][0].is_meta), default=0)


def check(ranks, case, size=2, most_bytes=1 << 14, least_gain=1e9, order=SCHEDULED, **settings):
    results = ranks.run(size, fit_in_slices, case, settings, most_bytes, least_gain)
    assert_close(results, *fit(case, devices=1))
    assert min(results[0][2].orders) >= order
    return [each[3] for each in results]


def case_of(name="shifted", head="own", **options):
    return Case(partial(Words, name, head), words, **options)


@pytest.mark.parametrize("name", [each if each == "z-loss" else pytest.param(each, marks=slow) for each in SLICED])
def test_a_loss_runs_in_slices(ranks, name):
    assert 0 < max(check(ranks, case_of(name), order=KEPT if name == "not linear" else SCHEDULED)) < LENGTH / 3


@slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("head", "settings"),
    [
        ("tied", {"split_points": ["head"]}),
        ("functional", {"num_microbatches": 3}),
        ("time first", {"num_microbatches": 2}),
        ("own", {"num_microbatches": 1, "memory_limit": "1GiB", "order": 0}),
        ("own", {"schedule": "zbv"}),
        ("own", {"size": 4, "pipeline_parallel_size": 2}),
    ],
)
def test_any_head_runs_in_slices(ranks, head, settings):
    assert 0 < max(check(ranks, case_of(head=head), **settings)) < LENGTH / 3


@slow
@pytest.mark.parametrize("name", WHOLE)
def test_logits_stay_whole_where_positions_meet(ranks, name):
    assert check(ranks, case_of(name)) == [0, 0]


@pytest.mark.parametrize("name", ["z-loss", pytest.param("by row", marks=slow), pytest.param("plain", marks=slow)])
def test_ranks_share_a_head(ranks, name):
    settings = {"split_points": ["head.1#2"], "most_bytes": float("inf"), "least_gain": -1}
    shares = check(ranks, case_of(name), **settings)
    assert min(shares) > 0
    assert sum(shares) == LENGTH
