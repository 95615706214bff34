"""A head with large logits runs in slices of positions, on one rank or several, and gives one device's result."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pipe.graph.slices import SliceRunner
from lightning_pipe.runtime import slicing, tuning
from lightning_pipe.weights.tensor.axis import Axis
from tests.parity.case import KEPT, NOTED, SCHEDULED, Base, Case, assert_close, fit
from tests.parity.plain import WIDTH, residuals
from tests.steps.helpers import fit_pipeline
from tests.weights.tensor.models import assert_parity_in_16_bits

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


def hooks_its_head_once(net, logits, labels):
    with net.head[1].register_forward_hook(lambda *args: args[2] * 2) if net.global_step == 2 else nullcontext():
        return flat(logits, labels) + flat(net(labels.clamp(min=0)), labels)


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
    "per_token": lambda net, logits, labels: flat(logits, labels, reduction="none").square().mean() / 9,
    "selected": lambda net, logits, labels: flat(logits[labels >= 0], labels[labels >= 0]),
    "smoothed": lambda net, logits, labels: flat(logits, labels) - 0.1 * logits.log_softmax(-1).sum(-1).mean() / WORDS,
    "weighted": lambda net, logits, labels: flat(logits, labels, weight=torch.linspace(1, 2, WORDS)),
    "tempered": lambda net, logits, labels: flat(logits * net.head[0].weight[0] + torch.arange(WORDS) % 3, labels),
    "not linear": lambda net, logits, labels: flat(logits, labels).log(),
}
OTHERS = {
    "twice": lambda net, logits, labels: flat(logits, labels) + flat(net(labels.clamp(min=0)), labels),
    "hooked": hooks_its_head_once,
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

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))

    def loss(self, batch):
        states = self.body(self.embed(batch[0]))
        if self.is_time_first:
            logits = self.head(states.transpose(0, 1).contiguous()).transpose(0, 1)
            return -picked(logits, batch[1]).mean()
        logits = F.linear(states, self.embed.weight) / 4 if self.head is None else self.head(states)
        return (SLICED | WHOLE | OTHERS)[self.name](self, logits, batch[1])


def words(rows, index):
    labels = torch.randint(WORDS, (rows, LENGTH))
    return torch.randint(WORDS, (rows, LENGTH)), labels.masked_fill(torch.rand(rows, LENGTH) < 0.3, -100)


def fit_in_slices(case, settings, most_bytes, least_gain):
    """Also the most positions that this rank has had in one slice."""
    evaluate = mock.patch.object(SliceRunner, "evaluate", autospec=True, side_effect=SliceRunner.evaluate)
    with (
        mock.patch.object(tuning.Tuning, "_slice_sizes", lambda *_: [most_bytes]),
        mock.patch.object(slicing, "_LEAST_GAIN", least_gain),
        mock.patch.object(slicing, "_SHARES_PER_RANK", 16),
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


@pytest.mark.sample(3)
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


@pytest.mark.parametrize("name", ["z-loss", pytest.param("by row", marks=slow), pytest.param("twice", marks=slow)])
def test_ranks_share_a_head(ranks, name):
    settings = {"split_points": ["head.1#2"], "most_bytes": float("inf"), "least_gain": -1}
    shares = check(ranks, case_of(name), **settings)
    assert min(shares) > 0
    assert sum(shares) == LENGTH


DIVIDED = {
    "num_microbatches": 3,
    "memory_limit": "1GiB",
    "tensor_parallel_size": 2,
    "tensor_parallel_plan": {"head.1": "colwise_gather_output"},
}


def fit_divided(*arguments):
    """Also the most classes that the tensor ranks have joined."""
    with mock.patch.object(Axis, "_joined", autospec=True, side_effect=Axis._joined) as joined:
        found = fit_in_slices(*arguments)
    shares = [(call.args[1], call.kwargs["dim"]) for call in joined.call_args_list]
    return *found, max((2 * share.shape[dim] for share, dim in shares if not share.is_meta), default=0)


def check_divided(ranks, size, case, most_bytes, **settings):
    results = ranks.run(size, fit_divided, case, DIVIDED | settings, most_bytes, 1e9)
    assert_close(results, *fit(case, devices=1))
    return results[-1][3:]


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", [each if each == "z-loss" else pytest.param(each, marks=slow) for each in SLICED])
def test_a_loss_works_on_the_shares_of_a_divided_head(ranks, name):
    positions, classes = check_divided(ranks, 2, case_of(name), 1 << 13)
    assert 0 < positions < LENGTH / 3
    assert classes == (WORDS if name == "accuracy" else 2)  # which also reads the largest logit


@slow
@pytest.mark.parametrize(
    ("head", "settings"), [("tied", {}), ("own", {"data_parallel_size": 2, "sharding": "parameters"})]
)
def test_a_divided_head_needs_no_slices_to_stay_divided(ranks, head, settings):
    assert check_divided(ranks, 4, case_of(head=head), float("inf"), **settings) == (0, 2)


@slow
def test_a_divided_head_runs_the_hooks_that_it_had_at_its_call(ranks):
    check_divided(ranks, 2, case_of("hooked"), float("inf"))


@slow
@pytest.mark.parametrize(
    ("settings", "least_gain"), [({}, 1e9), ({"split_points": ["head.1#2"]}, -1), (DIVIDED, 1e9)], ids=str
)
def test_16_bits(ranks, settings, least_gain):
    case = case_of("z-loss", trainer={"precision": "bf16-mixed"})
    results = ranks.run(2, fit_in_slices, case, settings, 1 << 14, least_gain)
    assert results[1][3] > 0
    assert_parity_in_16_bits(results, *fit(case, devices=1)[:2], fit(case_of("z-loss"), devices=1)[1])
