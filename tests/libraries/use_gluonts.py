"""GluonTS, whose predictors call the network without a Trainer."""

import os
from functools import partial
from unittest import mock

import numpy as np
import torch
from gluonts.dataset.common import ListDataset
from gluonts.model.predictor import Predictor
from gluonts.torch.model.deepar import DeepAREstimator
from gluonts.torch.model.patch_tst import PatchTSTEstimator
from gluonts.torch.model.simple_feedforward import SimpleFeedForwardEstimator
from gluonts.torch.model.tft import TemporalFusionTransformerEstimator

from lightning_pipe import PipeStrategy

__all__ = ["CASES", "PipeStrategy"]


def medians(predictor, data):
    torch.manual_seed(0)
    return [each.quantile(0.5) for each in predictor.predict(data)]


def use(kind, options, arguments, folder):
    values = np.sin(np.arange(60)) + np.random.default_rng(0).normal(size=(4, 60)) / 3 + 3
    data = ListDataset([{"start": "2020-01-01", "target": each} for each in values], freq="D")
    estimator = kind(
        prediction_length=3, context_length=8, batch_size=8, num_batches_per_epoch=3, lr=0.02,
        trainer_kwargs=arguments() | {"max_epochs": 2, "logger": False}, **options,
    )  # fmt: skip
    with mock.patch.object(torch.optim, "Adam", torch.optim.SGD):  # it offers no choice, and Adam hides a wrong scale
        output = estimator.train_model(data, data)
    yield "train", dict(output.trained_net.state_dict()) | {"epochs": output.trainer.current_epoch}
    yield "validate", output.trainer.callback_metrics["val_loss"]
    yield "predict", medians(output.predictor, data)
    (saved := folder / f"predictor-{os.getpid()}").mkdir()
    output.predictor.serialize(saved)
    yield "load", medians(Predictor.deserialize(saved), data)


DAILY = {"freq": "D", "dropout_rate": 0.0}
PATCHES = {"patch_len": 4, "stride": 2, "d_model": 8, "nhead": 2, "dim_feedforward": 8, "dropout": 0.0}
CASES = {
    "deepar": partial(use, DeepAREstimator, DAILY | {"hidden_size": 8, "lags_seq": [1, 2, 7]}),
    "feedforward": partial(use, SimpleFeedForwardEstimator, {"hidden_dimensions": [8, 8], "batch_norm": True}),
    "patch_tst": partial(use, PatchTSTEstimator, PATCHES),
    "tft": partial(use, TemporalFusionTransformerEstimator, DAILY | {"hidden_dim": 8, "variable_dim": 4}),
}
