"""Random draws depend on the seed, step, microbatch and replica, and not on the cuts. Trials leave no trace."""

import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.trainer.helpers import (
    WIDTH,
    Block,
    Net,
    assert_parity,
    assert_same,
    loader,
    on_one_device,
    on_pipeline,
    outcome,
    table,
)


class Dropping(Block):
    def forward(self, x):
        return x + F.dropout(self.linear(x), 0.3, self.training).tanh()


class DropoutNet(Net):
    """Drops inside its blocks, in a module between them, and in the step."""

    def __init__(self):
        super().__init__(8, Dropping)
        self.blocks.insert(4, nn.Dropout(0.1))

    def forward(self, x):
        return self.head(F.dropout(self.blocks(x + torch.randn_like(x) / 10), 0.2))


class HostDrawing(Block):
    def forward(self, x):
        return x + self.linear(x).tanh() * (random.random() + np.random.rand()) / 2


class HostDrawsInBlocks(Net):
    def __init__(self):
        super().__init__(8, HostDrawing)

    def forward(self, x):
        return self.head(self.blocks(x * random.uniform(0.5, 1)) * np.random.uniform(0.5, 1))


class HostDrawsInStep(Net):
    """Mixup, whose draws are used at both ends of the pipeline, and a block that is skipped at random."""

    def __init__(self):
        super().__init__(8)

    def loss(self, batch):
        x, y = batch
        share, order = float(np.random.beta(2, 2)), random.sample(range(len(x)), len(x))
        x = share * x + (1 - share) * x[order]
        for index, block in enumerate(self.blocks):
            if index % 4 != 1 or random.random() < 0.5:
                x = block(x)
        logits = self.head(x)
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])


def fit_seeded(new_trainer, model, seed=3):
    module, trainer = model(), new_trainer()
    L.seed_everything(seed, verbose=False)
    trainer.fit(module, loader(table(8, 8, 6)), loader(table(4, seed=2)))
    return outcome(trainer, module)


@pytest.mark.parametrize(
    ("model", "size", "pipe"),
    [
        (DropoutNet, 2, {"split_points": ["blocks.1"], "schedule": "gpipe"}),
        (DropoutNet, 2, {"split_points": ["blocks.5"], "schedule": "zero_bubble"}),
        (DropoutNet, 2, {"schedule": "zbv"}),
        (DropoutNet, 4, {"schedule": "interleaved"}),
        (HostDrawsInBlocks, 2, {"schedule": "interleaved"}),
        (HostDrawsInBlocks, 4, {"schedule": "1f1b"}),
        (HostDrawsInStep, 2, {"schedule": "auto"}),
        (HostDrawsInStep, 4, {"schedule": "1f1b"}),
    ],
)
@pytest.mark.slow
@pytest.mark.sample(4)
def test_a_seeded_run_equals_that_of_one_stage(ranks, model, size, pipe):
    (expected,) = on_pipeline(ranks, 1, {"num_microbatches": 2}, fit_seeded, model)
    assert_same(on_pipeline(ranks, size, {**pipe, "num_microbatches": 2}, fit_seeded, model), expected)


@pytest.mark.parametrize("model", [DropoutNet, HostDrawsInBlocks, HostDrawsInStep])
def test_another_seed_gives_another_run(ranks, model):
    first, second = (on_pipeline(ranks, 1, {}, fit_seeded, model, seed)[0]["logged"]["loss"] for seed in (3, 4))
    assert first != second


class Drawing(Net):
    def __init__(self):
        super().__init__(4)
        self.draws = []

    def loss(self, batch):
        early = torch.rand(()).item(), random.random(), np.random.rand()
        loss = super().loss(batch)
        self.draws.append((*early, torch.rand(()).item(), random.random(), np.random.rand()))
        return loss


def draw(new_trainer, seed):
    module, trainer = Drawing(), new_trainer(max_epochs=2, accumulate_grad_batches=2)
    L.seed_everything(trainer.global_rank if seed is None else seed, verbose=False)
    trainer.fit(module, loader(table(4, 4)), loader(table(4)))
    return sorted(module.draws)


@pytest.mark.parametrize("seed", [3, None], ids=["one_seed", "seed_per_rank"])
def test_draws_agree_across_stages_and_never_repeat(ranks, seed):
    found = on_pipeline(ranks, 4, {"data_parallel_size": 2, "num_microbatches": 2}, draw, seed)
    assert found[:2] == found[2:]
    numbers = [number for replica in found[:2] for draws in replica for number in draws]
    replicas, epochs, batches, draws = 2, 2, 3, 6
    assert len(set(numbers)) == len(numbers) == replicas * epochs * batches * draws


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, x):
        self.rows += len(x)
        return super().forward(self.norm(x))


class Traced(Net):
    def __init__(self):
        super().__init__(4, Counting)
        self.calls, self.losses, self.by_batch, self.own_random = 0, [], {}, random.Random(0)
        self.total = torchmetrics.SumMetric()
        self.register_buffer("average", torch.zeros(()))

    def loss(self, batch):
        batch[0].mul_(2)
        loss = super().loss(batch) * self.own_random.uniform(0.5, 1)
        self.calls += 1
        self.losses.append(loss.detach())
        self.by_batch[self.calls] = len(batch[0])
        self.average.lerp_(loss.detach(), 0.1)
        self.total.update(loss.detach())
        self.log(f"batches_{self.training}", 1.0, reduce_fx="sum", on_step=False, on_epoch=True)
        return loss


def leave_traces(new_trainer):
    module, trainer = Traced(), new_trainer(num_sanity_val_steps=1)
    trainer.fit(module, iter(table(4, 6, 4)), DataLoader(TensorDataset(*table(4, seed=2)[0]), batch_size=4))
    buffers = {name: buffer for name, buffer in module.named_buffers() if not buffer.is_meta}
    seen = outcome(trainer, module)
    seen["weights"].update(buffers)
    return module.calls, module.losses, module.by_batch, module.total.compute(), seen


def test_planning_leaves_no_trace_in_the_module_and_takes_no_batch(ranks):
    calls, *_ = assert_parity(ranks, 2, {"num_microbatches": 1, "schedule": "1f1b"}, leave_traces)[0]
    assert calls == 5


def draw_after(new_trainer, model):
    module = model()
    L.seed_everything(3, verbose=False)
    new_trainer().fit(module, loader(table(4, 4)), loader(table(4)))
    return torch.rand(()).item(), random.random(), np.random.rand()


def test_planning_and_the_steps_leave_the_global_generators_alone(ranks):
    expected = on_one_device(ranks, draw_after, Net)
    assert on_pipeline(ranks, 2, {}, draw_after, Drawing) == [expected] * 2
