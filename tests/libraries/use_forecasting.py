"""pytorch-forecasting, as in its tutorials."""

from functools import partial

import lightning as L
import numpy as np
import pandas as pd
import pytorch_forecasting as pf
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_pipe import PipeStrategy

__all__ = ["CASES", "PipeStrategy"]

COMMON = {"optimizer": "sgd", "learning_rate": 0.02}
COVARIATES = {"static_categoricals": ["series"], "time_varying_known_reals": ["wave"], "add_target_scales": True}


def table():
    time, noise = np.tile(np.arange(16), 4), np.random.default_rng(0).normal(size=64)
    series = np.repeat(list("abcd"), 16)
    return pd.DataFrame({"series": series, "time": time, "wave": np.sin(time), "value": np.sin(time) + noise / 3 + 3})


def tft(data):
    sizes = {"hidden_size": 8, "hidden_continuous_size": 4, "attention_head_size": 2, "log_interval": 2}
    return pf.TemporalFusionTransformer.from_dataset(data, dropout=0.0, **sizes, **COMMON)


def deepar(data):
    return pf.DeepAR.from_dataset(data, hidden_size=8, rnn_layers=2, dropout=0.0, **COMMON)


def nbeats(data):
    sizes = {"widths": [8, 16], "num_blocks": [2, 2], "num_block_layers": [2, 2]}
    return pf.NBeats.from_dataset(data, dropout=0.0, backcast_loss_ratio=0.5, **sizes, **COMMON)


def use(build, columns, exact, arguments, folder):
    """With the options in `exact`, a prediction draws nothing."""
    frame = table()
    data = pf.TimeSeriesDataSet(
        frame, "time", "value", ["series"], max_encoder_length=6, max_prediction_length=3,
        time_varying_unknown_reals=["value"], **columns,
    )  # fmt: skip
    held_out = pf.TimeSeriesDataSet.from_dataset(data, frame, predict=True, stop_randomization=True)
    training = data.to_dataloader(train=True, batch_size=8, shuffle=False)
    validation = held_out.to_dataloader(train=False, batch_size=4)
    model, best = build(data), ModelCheckpoint(folder, monitor="val_loss")
    trainer = L.Trainer(
        max_epochs=2, limit_train_batches=3, gradient_clip_val=0.5, logger=CSVLogger(folder),
        callbacks=[best, EarlyStopping("val_loss")], **arguments(),
    )  # fmt: skip
    trainer.fit(model, training, validation)
    yield "train", dict(model.state_dict()) | {"loss": trainer.callback_metrics["train_loss_epoch"]}
    yield "validate", trainer.validate(model, validation, verbose=False)[0]["val_loss"]
    yield "predict", model.predict(validation, trainer_kwargs=arguments() | {"logger": False}, **exact)
    yield "predict alone", model.predict(validation, trainer_kwargs={"logger": False}, **exact)
    loaded = type(model).load_from_checkpoint(best.best_model_path, weights_only=False)
    yield "load", dict(loaded.state_dict())
    raw = loaded.predict(validation, mode="raw", return_x=True, trainer_kwargs=arguments() | {"logger": False})
    yield "raw", [*raw.output.prediction.shape, torch.isfinite(raw.output.prediction).all()]


CASES = {
    "tft": partial(use, tft, COVARIATES, {}),
    "tft_ragged": partial(use, tft, COVARIATES | {"min_encoder_length": 3, "min_prediction_length": 1}, {}),
    "deepar": partial(use, deepar, COVARIATES, {"n_samples": None}),
    "nbeats": partial(use, nbeats, {}, {}),
}
