"""A small job that resumes exactly from any step, with dropout, momentum and a learning rate schedule."""

import logging
import time
import warnings
from datetime import timedelta

import lightning as L
import torch
import torch.distributed as dist
from torch import nn

from lightning_pipe import PipeStrategy

WIDTH, ROWS, MICROBATCHES = 8, 8, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2)

    def forward(self, x):
        return x + self.dropout(self.linear(x).tanh())


class Batches:
    """A resumable loader, with other rows for each replica."""

    def __init__(self, count, replica=0):
        source = torch.Generator().manual_seed(replica)
        self.rows, self.position = torch.randn(count, ROWS, WIDTH, generator=source), 0

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        for index in range(self.position, len(self)):
            self.position = (index + 1) % len(self)
            yield self.rows[index]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Model(L.LightningModule):
    def __init__(self, depth: int = 4, batches: int = 4):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.batches, self.seen = batches, []

    def training_step(self, batch, batch_idx):
        return self.blocks(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.blocks(batch).square().mean())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx))

    def on_validation_end(self):
        self.seen.append((self.current_epoch, "validation"))

    def on_train_epoch_end(self):
        self.seen.append((self.current_epoch, "end"))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def train_dataloader(self):
        return Batches(self.batches, self.trainer.distributed_sampler_kwargs["rank"])

    def val_dataloader(self):
        return Batches(2, 99)

    def own_weights(self):
        return {name: weight.detach().clone() for name, weight in self.named_parameters() if not weight.is_meta}


def new_trainer(folder, pipe=None, callbacks=(), **options):
    """On all ranks of a pool."""
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    pipe = {"num_microbatches": MICROBATCHES, "schedule": "1f1b", "timeout": timedelta(seconds=60), **(pipe or {})}
    defaults = {
        "accelerator": "cpu", "devices": dist.get_world_size(), "max_epochs": 2, "num_sanity_val_steps": 0,
        "logger": False, "enable_progress_bar": False, "enable_model_summary": False, "use_distributed_sampler": False,
        "enable_checkpointing": any(isinstance(each, L.pytorch.callbacks.Checkpoint) for each in callbacks),
    }  # fmt: skip
    options = defaults | options
    return L.Trainer(strategy=PipeStrategy(**pipe), default_root_dir=folder, callbacks=list(callbacks), **options)


def assert_same_weights(found, expected):
    """Each has an entry for each rank."""
    assert all(expected)
    torch.testing.assert_close(list(found), list(expected), rtol=0, atol=0)


def wait_until(condition, seconds=60, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Waited {seconds} s in vain.\n{explain()}"
        time.sleep(0.02)
