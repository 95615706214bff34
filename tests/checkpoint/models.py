"""A small tied language model, and ways to train it and read its state on the ranks."""

import warnings

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_pipe import PipeStrategy

VOCABULARY, WIDTH, ROWS = 16, 8, 8
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
FILE, FOLDER = {"save_distributed_checkpoint": False}, {"save_distributed_checkpoint": True}
in_both_forms = pytest.mark.parametrize("form", [FILE, FOLDER], ids=["file", "folder"])


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.linear, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)
        self.register_buffer("gain", torch.rand(WIDTH))

    def forward(self, x):
        return x + self.gain * self.dropout(torch.tanh(self.linear(x)))


class Model(L.LightningModule):
    def __init__(self, blocks=8, dropout=0.0, optimizer="sgd"):
        super().__init__()
        self.save_hyperparameters()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(blocks))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[:, 0]), batch[:, 1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[:, 0]), batch[:, 1]))

    def configure_optimizers(self):
        vectors = [each for each in self.parameters() if each.dim() == 1]
        groups = [{"params": [each for each in self.parameters() if each.dim() > 1]}, {"params": vectors, "lr": 0.02}]
        if self.hparams.optimizer == "sgd":
            optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.9)
        else:
            optimizer = getattr(torch.optim, self.hparams.optimizer)(groups, lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def build(kind=Model, seed=0, **arguments):
    torch.manual_seed(seed)
    return kind(**arguments)


def loader(batches=2, replicas=1, **options):
    rows = torch.randint(VOCABULARY, (batches * ROWS, 2), generator=torch.Generator().manual_seed(1))
    return DataLoader(rows, batch_size=ROWS // replicas, **options)


def trainer(strategy=None, callbacks=(), **options):
    """On all ranks of the pool."""
    warnings.filterwarnings("ignore", module="lightning.*")
    return L.Trainer(
        strategy=PipeStrategy(**{"num_microbatches": 2, "schedule": "1f1b", **(strategy or {})}),
        devices=torch.distributed.get_world_size(),
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(each, L.pytorch.callbacks.Checkpoint) for each in callbacks),
        **{"max_epochs": -1, "num_sanity_val_steps": 0, **QUIET, **options},
    )


def one_device(**options):
    return L.Trainer(devices=1, enable_checkpointing=False, **{"max_epochs": -1, **QUIET, **options})


def own_state(module, optimizers=()):
    """The weights and optimizer state that this rank has."""
    state = {name: value.clone() for name, value in module.state_dict().items() if is_real(value)}
    for optimizer in optimizers:
        for name, parameter in module.named_parameters():
            for key, value in optimizer.state.get(parameter, {}).items() if not parameter.is_meta else ():
                state[f"{name}:{key}"] = value.clone()
    return {name.replace("_orig_mod.", ""): value for name, value in state.items()}


def is_real(value):
    return isinstance(value, torch.Tensor) and not value.is_meta


def joined(states):
    """The ranks' states as one. Copies must be equal."""
    whole = {}
    for state in states:
        for name, value in state.items():
            assert torch.equal(whole.setdefault(name, value), value), name
    return whole


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def fit(steps, save=None, resume=None, strategy=None, model=None, weights_only=None, **options):
    """A resumed module starts with other weights, so that nothing is right by chance."""
    module = build(seed=1 if resume else 0, **(model or {}))
    run = trainer(strategy, max_steps=steps, **options)
    data = loader(replicas=(strategy or {}).get("data_parallel_size", 1))
    run.fit(module, data, ckpt_path=resume, weights_only=weights_only)
    if save:
        run.save_checkpoint(save)
    return own_state(module, run.optimizers)
