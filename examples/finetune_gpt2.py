"""Fine-tunes pretrained DistilGPT2 on the Python language reference through a pipeline.

    pip install -e ".[examples]"
    python examples/finetune_gpt2.py [--steps 20]

The first run downloads the model, about 350 MB. It is used as it comes: the pipeline finds its blocks, and the
embedding that is tied to its head.
"""

import argparse

import lightning as L
import torch
from common import PrintLoss, hardware, reference_text, windows
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_pipe import PipeStrategy

MODEL = "distilbert/distilgpt2"
LENGTH = 48
HELD_OUT = 16 * LENGTH


class FineTuner(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).train()

    def forward(self, ids):
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss

    def training_step(self, batch, batch_idx):
        return self(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20, help="optimizer steps")
    steps = parser.parse_args().steps

    L.seed_everything(0, verbose=False)
    tokens = AutoTokenizer.from_pretrained(MODEL)(reference_text(), verbose=False).input_ids
    accelerator, devices = hardware()
    trainer = L.Trainer(
        strategy=PipeStrategy(num_microbatches=4),
        accelerator=accelerator,
        devices=devices,
        max_steps=steps,
        gradient_clip_val=1.0,
        callbacks=PrintLoss(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    model = FineTuner()
    held_out = DataLoader(torch.tensor(tokens[:HELD_OUT]).view(-1, LENGTH), batch_size=8)
    [before] = trainer.validate(model, held_out, verbose=False)
    trainer.fit(model, windows(tokens[HELD_OUT:], LENGTH, batch_size=8))
    [after] = trainer.validate(model, held_out, verbose=False)
    trainer.print(f"Held-out loss: {before['val_loss']:.3f} before, {after['val_loss']:.3f} after")


if __name__ == "__main__":
    main()
