"""The small batches of a window of accumulation share one schedule, and the script sees what one device would show."""

import tempfile
import warnings
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from lightning_pipe import PipeStrategy
from lightning_pipe.runtime.executor import Executor
from tests.parity.case import NOTED, assert_close, held, logged
from tests.parity.plain import CLASSES, WIDTH
from tests.parity.whole import Classifier

BATCHES, WINDOW = 11, 3
JOINED, APART = [3, 3, 3, 2], [1] * BATCHES  # the batches in each schedule


class Quiet(Classifier):
    def __init__(self):
        super().__init__()
        self.body, self.strength, self.seen = self.body[:4], 1.0, {}

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1]) * self.strength * (1 + batch_idx / 10)

    def note(self, value):
        self.seen[f"{NOTED}{len(self.seen)}"] = float(value)


class Logging(Quiet):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return {"loss": loss, "sum": batch[0].sum()}


class Averaging(Quiet):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx), on_epoch=True, prog_bar=True)
        return loss


class AnnealsATensor(Quiet):
    def __init__(self):
        super().__init__()
        self.factors = {"beta": torch.tensor(1.0)}

    def on_train_batch_start(self, batch, batch_idx):
        self.factors["beta"].mul_(0.9)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.factors["beta"] * super().training_step(batch, batch_idx), on_epoch=True)
        return loss


class ReadsAverageOnce(Averaging):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 0 and batch_idx == 4:
            self.note(self.trainer.callback_metrics["loss"])


class ReadsAverageInStepOnce(Averaging):
    def training_step(self, batch, batch_idx):
        if batch_idx == 5:
            self.note(self.trainer.callback_metrics["loss"])
        return super().training_step(batch, batch_idx)


class Collecting(Logging):
    """Its hook keeps each batch's output, and reads them after the update."""

    def on_train_epoch_start(self):
        self.losses = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert torch.isclose(outputs["sum"], batch[0].sum(), atol=1e-5)
        self.losses.append(outputs["loss"].detach())
        while (batch_idx + 1) % WINDOW == 0 and self.losses:
            self.note(self.losses.pop())


class Measured(Quiet):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("error", self.error(logits[:, 0], batch[0][:, 0]))
        self.log("whole", self.error, on_step=False, on_epoch=True)
        return F.cross_entropy(logits, batch[1])


class Annealed(Logging):
    def on_train_batch_start(self, batch, batch_idx):
        self.strength = 1 / (1 + batch_idx)


class Scaled(nn.Linear):
    factor = 1.0

    def forward(self, x):
        return super().forward(x) * self.factor


class AnnealsUnit(Logging):
    def __init__(self):
        super().__init__()
        self.head = Scaled(WIDTH, CLASSES)

    def on_train_batch_start(self, batch, batch_idx):
        self.head.factor = 1 + batch_idx / 4


class Counting(Logging):
    def training_step(self, batch, batch_idx):
        self.strength *= 0.9
        return super().training_step(batch, self.trainer.fit_loop.epoch_loop.batch_idx)


class OverwritesBatch(Logging):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        batch[0].zero_()


class Weighted(Quiet):
    """Divides by a count of its own batch. Once, it has a hook on a unit."""

    def training_step(self, batch, batch_idx):
        with self.head.register_forward_hook(lambda *args: args[2] * 2) if batch_idx == 7 else nullcontext():
            logits, weight = self(batch[0]), 1 + (batch[0] > 0).float()
        return F.cross_entropy(logits, batch[1]) + (logits[:, :1] * weight).sum() / weight.sum()


class ReadsLogs(Logging):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 0:
            self.note(self.trainer.callback_metrics["loss"])
            self.note(self.trainer.progress_bar_metrics["loss_step"])


class ReadsOutputOnce(Logging):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 0 and batch_idx == 4:
            self.note(outputs["loss"])


class ReadsGradientOnce(Quiet):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 0 and batch_idx == 4:
            self.note(sum(each.grad.norm() for each in self.parameters()))


class ReadsOptimizerOnce(Quiet):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 0 and batch_idx == 4:
            self.note(len(self.trainer.optimizers[0].state))


class MeetsOnce(Quiet):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 4 and self.global_rank == 0:
            self.note(outputs["loss"])
        if batch_idx == 4 and dist.is_initialized() and self.trainer.num_devices > 1:
            dist.barrier()


class ShrinksWeightOnce(Quiet):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 5:
            self.head.weight.data.mul_(0.5)


class ReadsInTwoHooks(ShrinksWeightOnce):
    """The other ranks have gone on to the module's hook when rank 0 needs the results in the callback's."""

    def configure_callbacks(self):
        return LambdaCallback(on_train_batch_end=self.read)

    def read(self, trainer, module, outputs, batch, batch_idx):
        if self.global_rank == 0 and batch_idx == 4:
            self.note(outputs["loss"] + self.head.weight.sum())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 0 and batch_idx == 4:
            self.note(self.head.weight.grad.sum())


class ReadsInStepOnce(Quiet):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 0 and batch_idx == 5:
            self.note(self.last)
        loss = super().training_step(batch, batch_idx)
        self.last = loss.detach()
        return loss


class UsesLastLoss(Quiet):
    last = 1.0

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) * (1 + self.last / 10)
        self.last = loss.detach()
        return loss


class Summing(Quiet):
    """The step writes to a tensor that the loader reads, in one process."""

    def __init__(self):
        super().__init__()
        self.total = torch.zeros(())

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.total += loss.detach()
        return loss

    def collate(self, rows):
        inputs, labels = torch.utils.data.default_collate(rows)
        return inputs / (1 + self.total / 10), labels


class HalvesGradients(Quiet):
    def on_train_batch_start(self, batch, batch_idx):
        if self.head.weight.grad is not None:
            self.head.weight.grad.mul_(0.5)


class Shrinking(torch.optim.SGD):
    def step(self, closure):
        for weight in self.param_groups[0]["params"]:
            weight.data.mul_(0.9)
        return super().step(closure)


class ShrinksBeforeClosure(Quiet):
    def configure_optimizers(self):
        return Shrinking(self.parameters(), lr=0.05)


class Stops(Logging):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.should_stop = batch_idx == 4


class EndsEpoch(Logging):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 5 else None


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Result(NamedTuple):
    weights: dict
    logs: dict
    start: dict
    schedules: list[int]  # the batches in each
    warnings: list[str]


def extras_of(name, folder):
    if name == "bar and logger":
        logging = {"logger": CSVLogger(folder), "log_every_n_steps": 2, "enable_progress_bar": True}
        return logging | {"max_time": "00:01:00:00"}
    if name == "monitor":
        return {"logger": CSVLogger(folder), "log_every_n_steps": 2, "callbacks": [LearningRateMonitor()]}
    if name == "validation":
        checkpoint = ModelCheckpoint(folder, monitor="val_loss")
        return {
            "val_check_interval": 5,
            "limit_val_batches": 1,
            "callbacks": [checkpoint],
            "enable_checkpointing": True,
        }
    return {"accumulate_grad_batches": 1} if name == "no window" else {}


def train(kind, rows, extra, **settings):
    torch.manual_seed(0)
    module, size = kind(), dist.get_world_size() if settings else 1
    start, count = held(module), BATCHES * rows
    data = TensorDataset(torch.randn(count, WIDTH), torch.randint(CLASSES, (count,)))
    if (replicas := size // settings.get("pipeline_parallel_size", size)) > 1:
        data = Subset(data, range(dist.get_rank() % replicas, count, replicas))
    data = Stream(list(data)) if extra == "stream" else data
    loader = DataLoader(data, batch_size=rows // replicas, collate_fn=getattr(module, "collate", None))
    options = {
        "max_epochs": 1, "accumulate_grad_batches": WINDOW, "use_distributed_sampler": False, "logger": False,
        "limit_val_batches": 0, "enable_progress_bar": False, "enable_checkpointing": False, "num_sanity_val_steps": 0,
    }  # fmt: skip
    schedules, execute = [], Executor.execute

    def counting(executor, runs):
        schedules.extend([len(runs)] if runs[0].job.roots else [])
        execute(executor, runs)

    with (
        mock.patch.object(Executor, "execute", counting),
        warnings.catch_warnings(record=True) as caught,
        tempfile.TemporaryDirectory() as folder,
    ):
        warnings.simplefilter("always")
        strategy = PipeStrategy(**settings) if settings else "auto"
        trainer = L.Trainer(accelerator="cpu", devices=size, strategy=strategy, **options | extras_of(extra, folder))
        trainer.fit(module, loader, loader)
    logs = logged(trainer) | {f"bar {name}": value for name, value in trainer.progress_bar_metrics.items()}
    idle = [str(each.message) for each in caught if "idle most" in str(each.message)]
    return Result(held(module), logs, start, schedules, idle)


def compare(ranks, kind, rows=2, extra=None, size=2, **settings):
    expected = train(kind, rows, extra)
    results = ranks.run(size, train, kind, rows, extra, pipeline_parallel_size=2, **settings)
    assert_close(results, expected.start, expected.weights, expected.logs)
    return results[0]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "rows", "extra", "size"),
    [
        (Collecting, 1, "bar and logger", 2),
        (Measured, 2, "stream", 2),
        (AnnealsUnit, 2, None, 2),
        slow(Annealed, 2, None, 2),
        slow(Counting, 2, None, 2),
        slow(OverwritesBatch, 2, None, 2),
        slow(Weighted, 3, None, 2),
        slow(AnnealsATensor, 4, None, 4),
        (Averaging, 4, "bar and logger", 4),
    ],
)
def test_a_window_is_one_schedule(ranks, kind, rows, extra, size):
    result = compare(ranks, kind, rows, extra, size)
    assert result.schedules == JOINED
    assert not result.warnings


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        (ReadsOutputOnce, 2),
        (ReadsInTwoHooks, 2),
        slow(ReadsGradientOnce, 2),
        slow(ReadsOptimizerOnce, 2),
        slow(MeetsOnce, 2),
        slow(ShrinksWeightOnce, 2),
        slow(ReadsInStepOnce, 2),
        slow(ReadsOptimizerOnce, 4),
        slow(ReadsAverageOnce, 4),
        slow(ReadsAverageInStepOnce, 4),
    ],
)
def test_the_batches_so_far_run_when_any_rank_needs_them(ranks, kind, size):
    assert compare(ranks, kind, size, size=size).schedules == [3, 2, 1, 3, 2]


@pytest.mark.parametrize(
    ("kind", "extra", "schedules"),
    [
        (Summing, None, APART),
        (Logging, "validation", [3, 2, 1, 3, 1, 1]),
        slow(ReadsLogs, None, APART),
        slow(UsesLastLoss, None, APART),
        slow(HalvesGradients, None, APART),
        slow(ShrinksBeforeClosure, None, [2, 1, 2, 1, 2, 1, 1, 1]),
        slow(Stops, "bar and logger", [3, 2]),
        slow(EndsEpoch, None, [3, 2]),
        slow(Quiet, "monitor", JOINED),
    ],
)
def test_what_comes_between_the_batches_sees_their_results(ranks, kind, extra, schedules):
    assert compare(ranks, kind, extra=extra).schedules == schedules


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "settings"), [(8, {}), (2, {"schedule": "gpipe"})])
def test_batches_do_not_wait_where_that_would_only_cost_memory(ranks, rows, settings):
    assert compare(ranks, Quiet, rows, **settings).schedules == APART


@pytest.mark.parametrize(
    ("kind", "rows", "extra", "settings", "advice", "wrong"),
    [
        (Quiet, 16, "no window", {"num_microbatches": 1}, "set num_microbatches to 8", "rows"),
        slow(Quiet, 1, "no window", {}, "use batches of 8 rows", "num_microbatches"),
        slow(ReadsLogs, 1, None, {}, "neither the step nor a hook", "num_microbatches"),
    ],
)
def test_an_idle_pipeline_is_told_once_with_advice_that_fits(ranks, kind, rows, extra, settings, advice, wrong):
    [warning] = compare(ranks, kind, rows, extra, **settings).warnings
    assert advice in warning
    assert wrong not in warning


class Fails(Logging):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 4:
            raise ZeroDivisionError


def fail():
    with pytest.raises(ZeroDivisionError):
        train(Fails, 2, None, pipeline_parallel_size=2)
    return torch._C._len_torch_function_stack(), hasattr(torch.optim.Optimizer, "state")


@pytest.mark.slow
def test_an_error_within_a_window_leaves_no_patch_behind(ranks):
    assert ranks.run(2, fail) == [(0, False)] * 2
