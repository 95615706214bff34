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
from tests.trainer.helpers import loader, on_one_device, on_pipeline, shares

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


class Language(L.LightningModule):
    """A model of transformers."""

    def __init__(self, family="Llama", attention="flash_attention_2", **settings):
        super().__init__()
        import transformers

        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
        sizes |= {"vocab_size": VOCABULARY, "num_hidden_layers": 4, "initializer_range": 0.1, "use_cache": False}
        config = getattr(transformers, f"{family}Config")(**sizes | settings)
        self.model = transformers.AutoModelForCausalLM.from_config(config)
        self.model.config._attn_implementation = attention

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def documents(kind, steps=2, rows=4, length=12):
    """Plain, packed or padded. The first batch has one whole document in each row, so it shows no test the kind."""
    source, positions, found = torch.Generator().manual_seed(0), torch.arange(length), []
    for step in range(steps):
        ids = torch.randint(VOCABULARY, (rows, length), generator=source)
        ends = torch.arange(4, 4 + rows)[:, None] if step else torch.full((rows, 1), length)
        extras = {"packed": {"position_ids": positions % ends}, "padded": {"attention_mask": (positions < ends).long()}}
        found.append({"input_ids": ids, "labels": ids} | extras.get(kind, {}))
    return found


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

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def _seconds(new_trainer, module, data, pieces=1, **options):
    """The median of a step, after two that plan and warm up."""
    trainer = new_trainer(callbacks=[clock := _Clock()], accumulate_grad_batches=pieces, **options)
    trainer.fit(module, loader(data))
    return statistics.median(after - before for before, after in pairwise(clock.times[1:]))


def step_seconds(new_trainer, width, rows, length, steps):
    return _seconds(new_trainer, Gpt(depth=8, width=width), batches(rows=rows, length=length, steps=steps + 2))


def llama_seconds(new_trainer, sizes, rows, length, steps, pieces):
    """Of a step, and of the host's part: the same kernels, on a model too thin to keep the device busy."""
    found = []
    for own, tokens in ((sizes, length), ({"num_hidden_layers": sizes["num_hidden_layers"]}, 16)):
        with torch.device("cuda"):
            module = Language(attention="sdpa", initializer_range=0.02, **own)
        data = documents("plain", (steps + 2) * pieces, rows // pieces, tokens)
        found.append(_seconds(new_trainer, module, data, pieces, precision="bf16-true"))
    return found
