"""Trains a small GPT on the Python language reference through an interleaved pipeline, then prints a sample.

    python examples/demo.py [--steps 400]

The model is an ordinary LightningModule. Only the Trainer's `strategy` knows about the pipeline.
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from common import PrintLoss, hardware, reference_text, windows
from torch import nn
from torch.utils.data import DataLoader

from lightning_pipe import PipeStrategy

CONTEXT = 32
PROMPT = "The value of the "


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(L.LightningModule):
    def __init__(self, vocabulary, depth, width=96, heads=4, sample_length=120):
        super().__init__()
        self.sample_length = sample_length
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        return self.head(self.norm(self.blocks(x)))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        self.log("loss", loss)
        return loss

    def predict_step(self, ids, batch_idx):
        for _ in range(self.sample_length):
            logits = self(ids[:, -CONTEXT:])[:, -1]
            ids = torch.cat([ids, torch.multinomial((logits / 0.6).softmax(-1), 1)], dim=1)
        return ids

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=5e-3, betas=(0.9, 0.95))
        steps = self.trainer.max_steps
        warm_up_then_decay = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 10, 1, 3 * (1 - step / steps))
        )
        return [optimizer], [{"scheduler": warm_up_then_decay, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400, help="optimizer steps")
    steps = parser.parse_args().steps

    L.seed_everything(0, verbose=False)
    text = reference_text()
    alphabet = sorted(set(text))
    code = {character: index for index, character in enumerate(alphabet)}
    accelerator, devices = hardware()
    model = GPT(len(alphabet), depth=2 * devices)
    trainer = L.Trainer(
        strategy=PipeStrategy(schedule="interleaved", chunks_per_rank=2, num_microbatches=2 * devices),
        accelerator=accelerator,
        devices=devices,
        max_steps=steps,
        gradient_clip_val=1.0,
        callbacks=PrintLoss(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, windows([code[character] for character in text], CONTEXT + 1, batch_size=32))

    prompts = DataLoader([torch.tensor([code[character] for character in PROMPT])])
    [[sample]] = trainer.predict(model, prompts)
    trainer.print("Sample:", "".join(alphabet[index] for index in sample.tolist()))


if __name__ == "__main__":
    main()
