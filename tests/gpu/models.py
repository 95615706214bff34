"""A small GPT that is written for any device, and the scenarios that train it. See tests/trainer/helpers.py."""

import statistics
import time
from functools import partial
from itertools import pairwise

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from tests.parity.case import assert_close, held, logged
from tests.trainer.helpers import on_one_device, on_pipeline, shares

VOCABULARY, LENGTH, WIDTH, ROWS, STEPS = 32, 6, 16, 8, 3
TENSOR_AXIS = {"tensor_parallel_size": 2, "tensor_parallel_plan": {"mlp.0": "colwise", "mlp.3": "rowwise"}}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "adagrad": partial(torch.optim.Adagrad, lr=0.05, initial_accumulator_value=0.01),
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    "adamw_fused": partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True),
}


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(up, nn.GELU(), nn.Dropout(dropout), down)

    def forward(self, x):
        q, k, v = self.qkv(self.before(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.between(x))


class Gpt(L.LightningModule):
    def __init__(self, depth=4, dropout=0.0, optimizer="sgd", width=WIDTH, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        self.embed.weight = self.head.weight
        self.optimizer = optimizer

    def features(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return x

    def training_step(self, batch, batch_idx):
        logits = self.head(self.norm(self.features(batch[0])))
        assert logits.device == self.trainer.strategy.root_device
        loss = F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(batch[0]))
        return loss

    def configure_optimizers(self):
        return OPTIMIZERS[self.optimizer](self.parameters())


def batches(pieces=1, rows=ROWS, length=LENGTH, steps=STEPS):
    tokens = torch.randint(VOCABULARY, (steps * rows, length + 1), generator=torch.Generator().manual_seed(0))
    return [(each[:, :-1], each[:, 1:]) for each in tokens.chunk(steps * pieces)]


def train(new_trainer, model=Gpt, pieces=1, fits=1, load=None, save=None, **options):
    """With `pieces`, each batch is accumulated in that many parts, as a pipeline's microbatches are."""
    module = model()
    for _ in range(fits):
        trainer = new_trainer(accumulate_grad_batches=pieces, **options)
        trainer.fit(module, shares(trainer, batches(pieces)), ckpt_path=load)
    if save:
        trainer.save_checkpoint(save)
    return held(module), logged(trainer)


def assert_parity(ranks, size, pipe, model=Gpt, **options):
    expected = on_one_device(ranks, train, model, **options)
    found = on_pipeline(ranks, size, {"num_microbatches": 2} | pipe, train, model, **options)
    assert_close(found, held(model()), *expected)


class _Clock(L.Callback):
    def __init__(self):
        self.times = []

    def on_train_batch_end(self, *_):
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def step_seconds(new_trainer, width, rows, length, steps):
    """The median, after two steps that plan and warm up."""
    trainer = new_trainer(callbacks=[clock := _Clock()])
    trainer.fit(Gpt(depth=8, width=width), shares(trainer, batches(rows=rows, length=length, steps=steps + 2)))
    return statistics.median(after - before for before, after in pairwise(clock.times[1:]))
