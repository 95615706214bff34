"""The batches of a window of accumulation share one schedule, unless that would change the result."""

import logging
import warnings
from contextlib import nullcontext
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_pipe import PipeStrategy
from lightning_pipe.runtime.executor import Executor
from tests.parity.case import assert_close, held, logged
from tests.parity.plain import CLASSES, WIDTH
from tests.parity.whole import Classifier

BATCHES, WINDOW = 11, 3


class Noting(Classifier):
    """Its hooks see each batch, in order, with its own output."""

    def __init__(self):
        super().__init__()
        self.body, self.strength, self.seen = self.body[:4], 1.0, {}

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1]) * self.strength * (1 + batch_idx / 10)
        self.log("loss", loss, on_epoch=True)
        return {"loss": loss, "sum": batch[0].sum()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert torch.isclose(outputs["sum"], batch[0].sum(), atol=1e-5)
        self.seen[f"logged {batch_idx} as number {len(self.seen)}"] = self.trainer.callback_metrics["loss"].item()


class Measured(Noting):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("error", self.error(logits[:, 0], batch[0][:, 0]))
        self.log("loss", loss := F.cross_entropy(logits, batch[1]))
        return {"loss": loss, "sum": batch[0].sum()}


class Annealed(Noting):
    def on_train_batch_start(self, batch, batch_idx):
        self.strength = 1 / (1 + batch_idx)


class ChangedLate(Noting):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 8:
            self.strength = 3.0


class Counting(Noting):
    def training_step(self, batch, batch_idx):
        self.strength *= 0.9
        return super().training_step(batch, batch_idx)


class ReadsProgress(Noting):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, self.trainer.fit_loop.epoch_loop.batch_idx)


class HalvesGradients(Noting):
    def on_train_batch_start(self, batch, batch_idx):
        if self.head.weight.grad is not None:
            self.head.weight.grad.mul_(0.5)


class ChangesBatch(Noting):
    def on_train_batch_start(self, batch, batch_idx):
        batch[0].mul_(0.5)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def train(kind, rows, is_stream=False, **settings):
    torch.manual_seed(0)
    module, size = kind(), dist.get_world_size() if settings else 1
    start, count = held(module), BATCHES * rows
    data = TensorDataset(torch.randn(count, WIDTH), torch.randint(CLASSES, (count,)))
    replicas = size // settings.get("pipeline_parallel_size", size)
    if replicas > 1:
        data = torch.utils.data.Subset(data, range(dist.get_rank() % replicas, count, replicas))
    trainer = L.Trainer(
        accelerator="cpu", devices=size, strategy=PipeStrategy(**settings) if settings else "auto", max_epochs=1,
        accumulate_grad_batches=WINDOW, use_distributed_sampler=False, logger=False,
        callbacks=[L.pytorch.callbacks.ModelCheckpoint(save_top_k=0)],
    )  # fmt: skip
    with (
        mock.patch.object(Executor, "run", autospec=True, side_effect=Executor.run) as run,
        mock.patch.object(logging.getLogger("lightning.pytorch.utilities.rank_zero"), "info") as info,
        warnings.catch_warnings(record=True),
    ):
        trainer.fit(module, DataLoader(Stream(list(data)) if is_stream else data, batch_size=rows // replicas))
    sizes = [call.args[1].microbatches for call in run.call_args_list if call.args[1].name != "forward_only"]
    said = [str(call.args[0]) for call in info.call_args_list if "accumulation" in str(call.args[0])]
    return held(module), logged(trainer), start, sizes, said


def compare(ranks, kind, rows, size=2, is_stream=False):
    """The microbatches of each schedule that ran, and what was said."""
    expected, logs, start, *_ = train(kind, rows, is_stream)
    results = ranks.run(size, train, kind, rows, is_stream, pipeline_parallel_size=2)
    assert_close(results, start, expected, logs)
    return results[0][3:]


@pytest.mark.parametrize(
    ("kind", "rows", "size", "is_stream"),
    [(Noting, 1, 2, False), (Noting, 2, 2, True), (Measured, 2, 2, False), (Noting, 4, 4, False)],
)
def test_a_window_is_one_schedule_once_one_has_been_watched(ranks, kind, rows, size, is_stream):
    sizes, said = compare(ranks, kind, rows, size, is_stream)
    each = rows * 2 // size
    assert not said
    assert sizes == [each] * WINDOW + [WINDOW * each] * 2 + [2 * each]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Annealed, "`strength` changes"),
        (ChangedLate, "`strength` changes"),
        (Counting, "state"),
        (ReadsProgress, "reads `trainer.fit_loop`"),
        (HalvesGradients, "a hook uses gradients"),
        (ChangesBatch, "a hook changes the batch"),
    ],
)
@pytest.mark.slow
@pytest.mark.sample(4)
def test_what_the_next_step_depends_on_drains_the_pipeline_and_is_said_once(ranks, kind, cause):
    [said] = compare(ranks, kind, 2)[1]
    assert cause in said


class Weighted(Noting):
    """Divides by a count of its own batch."""

    def training_step(self, batch, batch_idx):
        logits, weight = self(batch[0]), 1 + (batch[0] > 0).float()
        loss = F.cross_entropy(logits, batch[1]) * self.strength + (logits[:, :1] * weight).sum() / weight.sum()
        self.log("loss", loss := loss * (1 + batch_idx / 10), on_epoch=True)
        return {"loss": loss, "sum": batch[0].sum()}


class WeightedChangedLate(Weighted, ChangedLate):
    pass


class HooksLate(Weighted):
    """In the third window, the step does what no repeat can."""

    def training_step(self, batch, batch_idx):
        with self.head.register_forward_hook(lambda *_: None) if batch_idx == 7 else nullcontext():
            return super().training_step(batch, batch_idx)


def count_repeats(kind, rows, size):
    """With those of each schedule that ran to its end, apart from trials."""
    counts, run = [], Executor.run

    def counting(executor, schedule):
        run(executor, schedule)
        if executor.halt is None and schedule.name != "forward_only":
            counts.append(schedule.microbatches - sum(each is not None for each in executor.outputs))

    with mock.patch.object(Executor, "run", counting):
        return *train(kind, rows, pipeline_parallel_size=size)[:2], counts


@pytest.mark.parametrize(
    ("kind", "rows", "size", "repeats"),
    [
        (Weighted, 3, 2, [6, 6, 4]),
        (HooksLate, 3, 2, [6, 0, 0]),
        (WeightedChangedLate, 3, 2, [6, 6, 4]),
        pytest.param(Weighted, 6, 4, [6, 6, 4], marks=pytest.mark.slow),
    ],
)
def test_microbatches_repeat_each_other_within_a_window(ranks, kind, rows, size, repeats):
    expected, logs, start, *_ = train(kind, rows)
    results = ranks.run(size, count_repeats, kind, rows, 2)
    assert_close(results, start, expected, logs)
    assert results[0][2][WINDOW:][:3] == repeats
