"""darts, which makes its Trainers itself, from `pytorch_lightning`."""

from functools import partial

import numpy as np
import torch
from darts import TimeSeries
from darts.models import NBEATSModel, RNNModel, TCNModel, TFTModel, TiDEModel, TransformerModel
from darts.utils.likelihood_models import GaussianLikelihood

from lightning_pipe.pytorch_lightning import PipeStrategy

__all__ = ["CASES", "PipeStrategy"]


def use(kind, options, arguments, folder):
    noise = np.random.default_rng(0).normal(size=56)
    series = TimeSeries.from_values((np.sin(np.arange(56)) + noise / 3).astype("float32"))
    model = kind(
        input_chunk_length=6, n_epochs=2, batch_size=8, dropout=0.0, random_state=0, optimizer_cls=torch.optim.SGD,
        optimizer_kwargs={"lr": 0.02}, pl_trainer_kwargs=arguments(), save_checkpoints=True, work_dir=str(folder),
        model_name="model", **{"output_chunk_length": 3} | options,
    )  # fmt: skip
    model.fit(series[:32], val_series=series[32:])
    yield "train", dict(model.model.state_dict())
    yield "validate", model.trainer.callback_metrics["val_loss"]
    several = [series[: 20 + each] for each in range(4)]
    exact = {"n": 1, "predict_likelihood_parameters": True} if model.likelihood else {"n": 5}
    yield "predict", [each.values() for each in model.predict(series=several, **exact)]
    model.save(path := str(folder / "model.pt"))
    yield "load", kind.load(path, trusted=True).predict(series=series, **exact).values()
    best = kind.load_from_checkpoint("model", str(folder), best=True, trusted=True)
    yield "best", dict(best.model.state_dict())
    # A pipeline goes on with the saved random state, and one device does not, so they would shuffle differently.
    best.fit(series[:32], val_series=series[32:], epochs=3, dataloader_kwargs={"shuffle": False})
    yield "resume", dict(best.model.state_dict())


RECURRENT = {"model": "LSTM", "hidden_dim": 8, "n_rnn_layers": 2, "training_length": 8, "output_chunk_length": 1}
ATTENTIVE = {"d_model": 8, "nhead": 2, "num_encoder_layers": 1, "num_decoder_layers": 1, "dim_feedforward": 8}
CASES = {
    "nbeats": partial(use, NBEATSModel, {"num_stacks": 3, "num_layers": 2, "layer_widths": 8}),
    "rnn": partial(use, RNNModel, RECURRENT | {"likelihood": GaussianLikelihood()}),
    "tcn": partial(use, TCNModel, {"weight_norm": True}),
    "tft": partial(use, TFTModel, {"hidden_size": 8, "num_attention_heads": 2, "add_relative_index": True}),
    "tide": partial(use, TiDEModel, {"hidden_size": 8, "use_reversible_instance_norm": True}),
    "transformer": partial(use, TransformerModel, ATTENTIVE),
}
