"""Logs, metrics, loggers and callbacks see the values of one device, on every rank."""

import contextlib
import csv
import io

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelSummary, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger

from tests.trainer.helpers import (
    CLASSES,
    WIDTH,
    Net,
    assert_parity,
    assert_same,
    loader,
    on_one_device,
    on_pipeline,
    outcome,
    shares,
    table,
)


class Measured(Net):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=CLASSES, average="macro")
        self.val_auroc = torchmetrics.AUROC("multiclass", num_classes=CLASSES)
        self.val_rows = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True, prog_bar=True)
        self.log("f1", self.f1(logits, batch[1]))
        self.log("loss", loss, on_epoch=True, prog_bar=True, sync_dist=True)
        self.log_dict({"mean": logits.mean().item(), "input": batch[0].mean()}, on_step=False, on_epoch=True)
        self.log("largest", logits.max(), reduce_fx="max", on_epoch=True)
        self.log("right", (logits.argmax(1) == batch[1]).sum().float(), reduce_fx="sum", on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.val_auroc.update(logits.softmax(1), batch[1])
        self.val_rows.update(len(logits))
        self.log("val_auroc", self.val_auroc)
        self.log("val_loss", F.cross_entropy(logits, batch[1]), prog_bar=True)

    def on_validation_epoch_end(self):
        self.log("val_rows", self.val_rows.compute())
        self.val_rows.reset()


class History(L.Callback):
    def __init__(self):
        self.seen = []

    def note(self, trainer, *args):
        self.seen.append({name: float(value) for name, value in trainer.callback_metrics.items()})

    on_train_batch_end = on_validation_end = on_train_epoch_end = note


class Bar(TQDMProgressBar):
    """Remembers what it shows."""

    def __init__(self):
        super().__init__()
        self.shown = []

    def get_metrics(self, trainer, module):
        self.shown.append(super().get_metrics(trainer, module))
        return self.shown[-1]


def report(new_trainer, folder):
    module, history, bar, logger = Measured(), History(), Bar(), CSVLogger(folder, version=0)
    options = {"max_epochs": 2, "log_every_n_steps": 1, "enable_progress_bar": True, "num_sanity_val_steps": 1}
    trainer = new_trainer(callbacks=[history, bar, LearningRateMonitor()], logger=logger, **options)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        trainer.fit(module, shares(trainer, table(8, 7, 4)), shares(trainer, table(9, 4, seed=2)))
    return history.seen, bar.shown, printed.getvalue()


def csv_rows(folder):
    (path,) = folder.rglob("metrics.csv")
    with path.open() as file:
        return [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)]


@pytest.mark.parametrize(("size", "pipe"), [(3, {"schedule": "1f1b"}), (4, {"data_parallel_size": 2})])
def test_callbacks_the_logger_and_the_bar_see_the_values_of_one_device(ranks, tmp_path, size, pipe):
    history, shown, _ = on_one_device(ranks, report, tmp_path / "one")
    assert history[-1]["val_rows"] == 13
    found = on_pipeline(ranks, size, {**pipe, "num_microbatches": 3}, report, tmp_path / "pipe")
    assert_same([each[0] for each in found], history)
    assert_same([csv_rows(tmp_path / "pipe")], csv_rows(tmp_path / "one"))
    assert_same([found[0][1]], shown)
    assert f"val_loss={shown[-1]['val_loss']:.3g}" in found[0][2]
    assert not any(printed for _, _, printed in found[1:])


def validate_midway(new_trainer):
    module, history = Net(), History()
    trainer = new_trainer(callbacks=history, val_check_interval=2, num_sanity_val_steps=1)
    validation = [loader(table(3, 3, 2, seed=2)), loader(table(20, 11, seed=3))]
    trainer.fit(module, loader(table(*[8] * 5)), validation)
    return history.seen, outcome(trainer, module)


def test_validation_in_the_middle_of_an_epoch_on_two_loaders(ranks):
    _, seen = assert_parity(ranks, 2, {"schedule": "interleaved", "num_microbatches": 4}, validate_midway)[0]
    assert {"val_loss/dataloader_idx_0", "val_loss/dataloader_idx_1"} <= seen["logged"].keys()


def stop_early(new_trainer, **options):
    module, stopper = Measured(), EarlyStopping(patience=1, **options)
    trainer = new_trainer(callbacks=stopper, max_epochs=20)
    trainer.fit(module, shares(trainer, table(8, 8)), shares(trainer, table(10, seed=2)))
    return stopper.stopped_epoch, stopper.best_score, outcome(trainer, module)


@pytest.mark.parametrize(
    ("size", "pipe", "options"),
    [(2, {}, {"monitor": "val_loss"}), (4, {"data_parallel_size": 2}, {"monitor": "accuracy_epoch", "mode": "max"})],
)
def test_early_stopping(ranks, size, pipe, options):
    assert 0 < assert_parity(ranks, size, {**pipe, "num_microbatches": 2}, stop_early, **options)[0][0] < 19


class Collecting(Net):
    def validation_step(self, batch, batch_idx):
        self.seen.append(self(batch[0]).square().sum(1))

    def on_validation_epoch_end(self):
        gathered = self.all_gather(torch.cat(self.seen))
        self.log_dict({"rows": float(gathered.numel()), "total": gathered.sum()})
        self.log("mean", torch.cat(self.seen).mean(), sync_dist=True)
        self.log("sum", torch.cat(self.seen).sum(), sync_dist=True, reduce_fx="sum")


def collect(new_trainer):
    trainer = new_trainer()
    return trainer.validate(Collecting(), shares(trainer, table(8, 6)), verbose=False)


def test_collectives_at_the_end_of_an_epoch_count_each_replica_once(ranks):
    assert assert_parity(ranks, 4, {"data_parallel_size": 2}, collect)[0][0]["rows"] == 14


class Summary(ModelSummary):
    def _summary(self, trainer, module):
        summary = super()._summary(trainer, module)
        self.text = str(summary)
        return summary


class WithExample(Net):
    def __init__(self):
        super().__init__()
        self.example_input_array = torch.ones(2, WIDTH)


class Branching(WithExample):
    def forward(self, x):
        x = self.blocks(x)
        return self.head(x if x.isfinite().all() else torch.zeros_like(x))


def summarize(new_trainer, model):
    module, summary = model(), Summary(max_depth=2)
    trainer = new_trainer(callbacks=summary, enable_model_summary=True)
    trainer.fit(module, loader(table(4)))
    return summary.text, module.example_input_array, outcome(trainer, module)


@pytest.mark.parametrize("model", [WithExample, Branching])
def test_the_model_summary_has_the_sizes_and_operations_of_the_whole_model(ranks, model):
    text, *_ = assert_parity(ranks, 2, {}, summarize, model)[0]
    assert f"[2, {CLASSES}]" in text
    assert "1.9 K     Total Flops" in text


def summarize_by_default(new_trainer):
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = new_trainer(enable_model_summary=True, enable_progress_bar=True)
        trainer.fit(module := WithExample(), loader(table(4, 4)), loader(table(4)))
    return outcome(trainer, module)


def test_the_default_summary_and_progress_bar(ranks):
    assert_parity(ranks, 2, {}, summarize_by_default)
