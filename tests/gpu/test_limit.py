"""The planner's memory against the device's own count."""

import gc

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.trainer.helpers import Held, shares

SLOW = pytest.mark.slow


class Sized(L.LightningModule):
    optimizer = staticmethod(torch.optim.AdamW)

    def configure_optimizers(self):
        return self.optimizer([each for each in self.parameters() if each.requires_grad], lr=0.01)


class Llama(Sized):
    def __init__(self):
        super().__init__()
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4, "num_key_value_heads": 2}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=8, **sizes))

    def training_step(self, batch, batch_idx):
        return self.model(input_ids=batch[0], labels=batch[0]).loss

    @staticmethod
    def batch():
        return (torch.randint(512, (16, 64)),)


def convolutions(before, after):
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(2, after), nn.SiLU(),
        nn.Conv2d(after, after, 3, padding=1), nn.ReLU(),
    )  # fmt: skip


class UNet(Sized):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(convolutions(*sizes) for sizes in [(3, 8), (8, 16), (16, 32)])
        self.middle = convolutions(32, 32)
        self.up = nn.ModuleList(convolutions(*sizes) for sizes in [(64, 16), (32, 8), (16, 8)])
        self.out = nn.Conv2d(8, 1, 1)

    def training_step(self, batch, batch_idx):
        x, skips = batch[0], []
        for block in self.down:
            skips.append(x := block(x))
            x = F.avg_pool2d(x, 2)
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return F.mse_loss(self.out(x), batch[1])

    @staticmethod
    def batch():
        return torch.randn(32, 3, 32, 32), torch.randn(32, 1, 32, 32)


class Tables(Sized):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(8192, 64).requires_grad_(False) for _ in range(8))
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(8)))

    def training_step(self, batch, batch_idx):
        x = sum(table(batch[0][..., index]) for index, table in enumerate(self.tables))
        return self.blocks(x).square().mean()

    @staticmethod
    def batch():
        return (torch.randint(8192, (16, 32, 8)),)


class Contrastive(UNet):
    def training_step(self, batch, batch_idx):
        x = batch[0]
        for block in (*self.down, self.middle):
            x = block(x)
        x = x.mean((2, 3))
        return (x @ x.T).logsumexp(1).mean()


def measure(new_trainer, model, optimizer=torch.optim.AdamW, **options):
    """The predicted and the measured peak of this rank over the whole fit, the decision, and the weights."""
    torch.manual_seed(0)
    module, trainer = model(), new_trainer(**options)
    module.optimizer, batches = optimizer, [model.batch() for _ in range(2)]
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    trainer.fit(module, shares(trainer, batches))
    peak = torch.cuda.max_memory_allocated() - before
    weights = Held({name: each.detach().cpu() for name, each in module.named_parameters() if not each.is_meta})
    if not hasattr(trainer.strategy, "steps"):
        return weights
    fit = trainer.strategy.steps.pipeline.tuning.decision.fit
    rank = trainer.strategy.topology.pipeline.rank
    return max(fit.peaks[rank].total, fit.starting[rank]), peak, fit, weights
