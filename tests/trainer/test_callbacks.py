"""Every callback that Lightning ships gives the weights and logged values that it gives on one device."""

import inspect
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_pipe import PipeStrategy
from tests.parity.case import NOTED, assert_close, held, logged
from tests.parity.plain import CLASSES, WIDTH, residuals


class Model(L.LightningModule):
    def __init__(self, has_norm=False):
        super().__init__()
        self.save_hyperparameters()
        self.backbone, self.head = residuals(4), nn.Linear(WIDTH, CLASSES)
        if has_norm:
            self.backbone.append(nn.BatchNorm1d(WIDTH))
        self.example_input_array = torch.ones(2, WIDTH)
        self.lr, self.batch_size, self.seen = 0.05, 8, {}

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=self.lr, momentum=0.9)

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(1)
        rows = torch.randn(16, WIDTH, generator=generator), torch.randint(CLASSES, (16,), generator=generator)
        return DataLoader(TensorDataset(*rows), batch_size=self.batch_size)

    val_dataloader = predict_dataloader = train_dataloader


class Thaws(callbacks.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.backbone)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch:
            self.unfreeze_and_add_param_group(pl_module.backbone[-epoch], optimizer, initial_denom_lr=2)


class Writes(callbacks.BasePredictionWriter):
    def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
        pl_module.seen[NOTED + "predicted"] = float(torch.cat(predictions).square().sum())


def summarizing(kind):
    class Summary(kind):
        def on_fit_start(self, trainer, pl_module):
            self.seen = pl_module.seen
            super().on_fit_start(trainer, pl_module)

        def summarize(self, rows, total, *args, **kwargs):
            super().summarize(rows, total, *args, **kwargs)
            self.seen[NOTED + "summary"] = total + sum(str(dict(rows)["Out sizes"]).encode())

    return Summary


def note_norm(trainer, module, optimizer):
    module.log_dict(L.pytorch.utilities.grad_norm(module, 2))


CALLBACKS = {
    "BackboneFinetuning": partial(callbacks.BackboneFinetuning, 1),
    "BaseFinetuning": Thaws,
    "BasePredictionWriter": partial(Writes, "epoch"),
    "BatchSizeFinder": partial(callbacks.BatchSizeFinder, steps_per_trial=1, max_trials=1, init_val=4),
    "Callback": callbacks.Callback,
    "Checkpoint": callbacks.Checkpoint,
    "DeviceStatsMonitor": callbacks.DeviceStatsMonitor,
    "EMAWeightAveraging": partial(callbacks.EMAWeightAveraging, decay=0.7),
    "EarlyStopping": partial(callbacks.EarlyStopping, "val_loss", min_delta=10, patience=1),
    "GradientAccumulationScheduler": partial(callbacks.GradientAccumulationScheduler, {1: 2}),
    "LambdaCallback": partial(callbacks.LambdaCallback, on_before_optimizer_step=note_norm),
    "LearningRateFinder": partial(callbacks.LearningRateFinder, 1e-3, 0.3, num_training_steps=16),
    "LearningRateMonitor": partial(callbacks.LearningRateMonitor, log_momentum=True),
    "ModelCheckpoint": partial(callbacks.ModelCheckpoint, monitor="val_loss"),
    "ModelPruning": partial(callbacks.ModelPruning, "l1_unstructured", amount=0.2, verbose=1),
    "ModelSummary": summarizing(callbacks.ModelSummary),
    "OnExceptionCheckpoint": partial(callbacks.OnExceptionCheckpoint, "."),
    "ProgressBar": type("Quiet", (callbacks.ProgressBar,), {"disable": print, "enable": print}),
    "RichModelSummary": summarizing(callbacks.RichModelSummary),
    "RichProgressBar": callbacks.RichProgressBar,
    "SpikeDetection": callbacks.SpikeDetection,
    "StochasticWeightAveraging": partial(callbacks.StochasticWeightAveraging, 0.02, swa_epoch_start=2),
    "TQDMProgressBar": callbacks.TQDMProgressBar,
    "ThroughputMonitor": partial(callbacks.ThroughputMonitor, lambda batch: len(batch[0])),
    "Timer": partial(callbacks.Timer, timedelta(hours=1)),
    "WeightAveraging": callbacks.WeightAveraging,
}
AVERAGING = ["EMAWeightAveraging", "StochasticWeightAveraging", "WeightAveraging"]
_TIMED = ("time", "per_sec", "DeviceStatsMonitor")


def train(name, folder, settings=None, has_norm=False, resumes=False):
    """With `resumes`, the last epoch is run by a new module, Trainer and callback."""
    warnings.simplefilter("ignore")
    folder, path = Path(folder, "one" if settings is None else "pipe"), None
    for is_last in (False, True)[not resumes :]:
        torch.manual_seed(0)
        module, callback = Model(has_norm), CALLBACKS[name]()
        start = held(module)
        saver = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        place = (
            {"strategy": PipeStrategy(**settings), "devices": torch.distributed.get_world_size()}
            if settings is not None
            else {"devices": 1}
        )
        trainer = L.Trainer(
            accelerator="cpu", max_epochs=3, default_root_dir=folder, logger=CSVLogger(folder), log_every_n_steps=1,
            callbacks=[callback, *[saver] * (not is_last)], enable_checkpointing="Checkpoint" in name or not is_last,
            enable_progress_bar="ProgressBar" in name, enable_model_summary=False, use_distributed_sampler=False,
            **place,
        )  # fmt: skip
        trainer.fit(module, ckpt_path=path)
        path = folder / "epoch=1.ckpt"
    logs = {key: value for key, value in logged(trainer).items() if not any(part in key for part in _TIMED)}
    if name == "BasePredictionWriter":
        trainer.predict(module)
    if name == "ModelCheckpoint":
        best = Model.load_from_checkpoint(callback.best_model_path)
        module.seen["best"] = float(best(best.example_input_array).sum())
    module.seen |= {"steps": trainer.global_step, "lr": module.lr, "batch size": module.batch_size}
    return start, held(module), logs | module.seen


def check(ranks, size, name, folder, settings, **options):
    results = ranks.run(size, train, name, folder, settings, **options)
    assert_close([result[1:] for result in results], *train(name, folder, **options))


def test_no_callback_is_left_out():
    assert set(CALLBACKS) == {name for name in callbacks.__all__ if inspect.isclass(getattr(callbacks, name))}


def test_the_batch_size_finder_is_refused_as_under_any_distributed_strategy(ranks, tmp_path):
    for error in ranks.errors(2, train, "BatchSizeFinder", tmp_path, {}):
        assert "not supported with distributed strategies" in error


@pytest.mark.parametrize("name", [name for name in CALLBACKS if name != "BatchSizeFinder"])
@pytest.mark.slow
@pytest.mark.sample(3)
def test_a_callback_does_what_it_does_on_one_device(ranks, name, tmp_path):
    check(ranks, 2, name, tmp_path, {})


@pytest.mark.parametrize("name", [*AVERAGING, "BackboneFinetuning", "BaseFinetuning"])
@pytest.mark.slow
def test_a_callback_resumes(ranks, name, tmp_path):
    check(ranks, 2, name, tmp_path, {}, resumes=True)


@pytest.mark.parametrize("name", AVERAGING[1:])
def test_an_average_covers_batch_norm(ranks, name, tmp_path):
    check(ranks, 2, name, tmp_path, {"num_microbatches": 1}, has_norm=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"tensor_parallel_size": 2, "tensor_parallel_plan": {"backbone.*.up": "colwise", "backbone.*.down": "rowwise"}},
        {"pipeline_parallel_size": 2, "sharding": "parameters"},
    ],
    ids=["tensor", "sharded"],
)
@pytest.mark.sample(1)
def test_an_average_covers_weights_in_pieces(ranks, settings, tmp_path):
    check(ranks, 4, "WeightAveraging", tmp_path, settings, resumes=True)
