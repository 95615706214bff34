"""Like microbatches repeat the first one's calls, and only where running the step would give the same."""

import random
from collections import Counter
from contextlib import nullcontext
from contextvars import ContextVar
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning_pipe.replay.run import Run
from lightning_pipe.ways.repeating import Repeater, inputs_of
from lightning_pipe.ways.splitter import Splitter
from torch import nn

from lightning_pipe import PipeStrategy
from lightning_pipe.batch.microbatch import Microbatch
from tests.parity import whole
from tests.parity.case import Base, Case, assert_close, find, fit
from tests.parity.plain import CLASSES, WIDTH, Residual, table

GAIN = ContextVar("gain", default=1.0)


class Tuned(Residual):
    """Reads more than its arguments."""

    strength = 1.0

    def __init__(self):
        super().__init__()
        self.options = {"scale": 1.0}

    def forward(self, x):
        return super().forward(x) * (self.options["scale"] * self.strength * GAIN.get())


class Stack(Base):
    block = Tuned

    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(self.block() for _ in range(4)), nn.Linear(WIDTH, CLASSES)

    @property
    def is_late(self):
        """After the probe and the trial of repeats, which must not be what makes a case right."""
        return self.current_epoch > 0

    def features(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def loss(self, batch):
        return F.cross_entropy(self.head(self.features(batch[0])), batch[1])


class Keeps(Stack):
    def __init__(self):
        super().__init__()
        self.seen = {"rows": 0, "steps": 0, "sum": 0.0}

    def loss(self, batch):
        logits = self.head(self.features(batch[0]))
        self.seen["rows"] += len(logits)
        self.seen["steps"] += 1
        self.seen["sum"] = self.seen["sum"] + logits.detach().square().sum()
        self.log("largest", logits.max())
        return F.cross_entropy(logits, batch[1])


class SetsVariable(Stack):
    def features(self, x):
        token = GAIN.set(0.5 if self.is_late else 1.0)
        x = super().features(x)
        GAIN.reset(token)
        return x


class SetsOption(Stack):
    def features(self, x):
        for block in self.blocks:
            with mock.patch.dict(block.options, scale=0.5) if self.is_late else nullcontext():
                x = block(x)
        return x


class SetsClassAttribute(Stack):
    def features(self, x):
        x = self.blocks[2](self.blocks[1](self.blocks[0](x)))
        with mock.patch.object(Tuned, "strength", 0.5) if self.is_late else nullcontext():
            return self.blocks[3](x)


class Branches(Stack):
    """Only one row of the second batch takes the other way."""

    def features(self, x):
        for block in self.blocks:
            x = block(x)
        return x * 0.5 if x.abs().max() > 20 else x


def with_outlier(rows, index):
    x, y = table(rows, index)
    x[-1, 0] += 30 * (index == 1)
    return x, y


class Clipping(Residual):
    def forward(self, x, side):
        if side.max() > 20:
            side[side > 20] = 1
        return super().forward(x) + side * 0.01


class UnitWrites(Stack):
    """For one row, the first block changes a tensor that every rank has."""

    block = Clipping

    def features(self, x):
        side, x = x.clone(), x.tanh()
        for block in self.blocks:
            x = block(x, side) + 0.1 * side
        return x


class Drops(Stack):
    def features(self, x):
        for block in self.blocks:
            x = F.dropout(block(x), 0.3) + 0.1 * torch.randn_like(x)
        return x


class DropsLate(Stack):
    def features(self, x):
        return F.dropout(super().features(x), 0.3)


class Gambling(Residual):
    def forward(self, x):
        return super().forward(x) * (random.random() if x.abs().max() > 20 else 1.0)


class UnitDraws(Stack):
    block = Gambling


def _fit(case, settings, repeats=True):
    """With the count of the step's runs in each training batch, and of the batches whose repeats failed."""
    runs, failures, main, execute = Counter(), [], Run.__init__, Splitter._execute
    strategy = PipeStrategy(**settings)

    def counting(self, work, *rest):
        def init(run, *args):
            runs[strategy.lightning_module.global_step] += strategy.lightning_module.trainer.training
            main(run, *args)

        with mock.patch.object(Run, "__init__", init):
            outcome = execute(self, work, *rest)
        failures.append(outcome is None)
        return outcome

    with (
        mock.patch.object(Splitter, "_execute", counting),
        nullcontext() if repeats else mock.patch.object(Repeater, "choose", return_value={}),
    ):
        _, weights, logs = fit(case, strategy=strategy, devices=dist.get_world_size())
    return weights, logs, runs, sum(failures)


def _fit_named(name, settings):
    return _fit(find(name), settings)


def against_one_device(ranks, case, **settings):
    results = ranks.run(2, _fit, case, settings)
    assert_close(results, *fit(case, devices=1))
    return results[0][2:]


@pytest.mark.parametrize(
    ("case", "schedule"),
    [
        (Case(Keeps, table), "zbv"),
        (Case(SetsVariable, table), "1f1b"),
        (Case(whole.MaskedTokens, whole.answers), "interleaved"),
    ],
)
def test_a_batch_runs_the_step_once(ranks, case, schedule):
    runs, failures = against_one_device(ranks, case, schedule=schedule)
    assert (runs[3], runs[4], failures) == (1, 1, 0)


@pytest.mark.slow
def test_a_padded_llama_runs_the_step_once(ranks):
    results = ranks.run(2, _fit_named, "hub.llama", {})
    assert_close(results, *fit(find("hub.llama"), devices=1))
    assert [(runs[3], runs[4]) for _, _, runs, _ in results] == [(1, 1)] * 2


@pytest.mark.parametrize(
    "case", [Case(SetsOption, table), Case(SetsClassAttribute, table), Case(UnitWrites, with_outlier)]
)
def test_what_a_repeat_would_miss_makes_each_microbatch_run_the_step(ranks, case):
    _, failures = against_one_device(ranks, case, schedule="1f1b")
    assert failures


@pytest.mark.parametrize(
    ("case", "fails"),
    [
        (Case(Drops, table), False),
        (Case(DropsLate, table), False),
        (Case(UnitDraws, with_outlier), True),
        (Case(Branches, with_outlier), True),
    ],
)
@pytest.mark.slow
def test_draws_and_branches_are_those_of_running_the_step(ranks, case, fails):
    repeated, plain = (ranks.run(2, _fit, case, {"schedule": "zbv"}, repeats) for repeats in (True, False))
    for (weights, logs, runs, failures), (expected, expected_logs, plain_runs, _) in zip(repeated, plain):
        torch.testing.assert_close((weights, logs), (expected, expected_logs), rtol=1e-5, atol=1e-6)
        assert (runs[0], plain_runs[0], bool(failures)) == (1, 8, fails)


@pytest.mark.parametrize(
    ("first", "other"),
    [
        ([[1, 2], [3]], [[1], [2, 3]]),
        ({"a": 1}, {"b": 1}),
        (1, 1.0),
        (torch.zeros(2), torch.zeros(3)),
        (torch.zeros(2), torch.zeros(2).long()),
        (object(), object()),
    ],
)
def test_only_the_values_of_tensors_may_differ(first, other):
    parts = [Microbatch((torch.randn(2), each), 2, 2.0) for each in (first, first, other, first)]
    assert list(inputs_of(parts)) == [0, 1]


class Wrapped:
    def __init__(self, logits):
        self.logits = logits


class ReturnsAnObject(Stack):
    """No formula reaches the rows inside it."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def training_step(self, batch, batch_idx):
        logits = self.head(self.features(batch[0]))
        extra = Wrapped(logits.detach()) if self.is_late else None
        return {"loss": F.cross_entropy(logits, batch[1]), "extra": extra}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.is_late:
            self.seen[f"sum {batch_idx}"] = outputs["extra"].logits.sum().item()


class AlwaysReturnsAnObject(ReturnsAnObject):
    is_late = True


@pytest.mark.parametrize("module", [ReturnsAnObject, AlwaysReturnsAnObject])
def test_an_object_that_the_step_makes_has_all_rows(ranks, module):
    against_one_device(ranks, Case(module, table), schedule="1f1b")
