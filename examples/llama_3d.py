"""Trains a small Hugging Face Llama on two stages x two replicas x two tensor shards. Only the config says so.

python examples/llama_3d.py fit --config examples/configs/llama_3d.yaml
"""

import lightning as L
import torch
from common import reference_text, windows
from lightning.pytorch.cli import LightningCLI
from transformers import LlamaConfig, LlamaForCausalLM

BYTES = 256


class Llama(L.LightningModule):
    """Predicts the next byte of a text."""

    def __init__(self, depth: int = 4, width: int = 64, heads: int = 4, key_value_heads: int = 2):
        super().__init__()
        self.config = LlamaConfig(
            vocab_size=BYTES,
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=depth,
            num_attention_heads=heads,
            num_key_value_heads=key_value_heads,
            use_cache=False,
        )
        self.model = None

    def configure_model(self):
        # Built here, the model takes no memory until each rank makes its own share.
        if self.model is None:
            self.model = LlamaForCausalLM(self.config)

    def training_step(self, batch, batch_idx):
        loss = self.model(input_ids=batch, labels=batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.003)


class ReferenceText(L.LightningDataModule):
    """The Python language reference, in runs of `length` bytes. Each replica gets `batch_size` of them."""

    def __init__(self, length: int = 32, batch_size: int = 8):
        super().__init__()
        self.length, self.batch_size = length, batch_size

    def train_dataloader(self):
        return windows(list(reference_text().encode()), self.length, self.batch_size)


if __name__ == "__main__":
    LightningCLI(Llama, ReferenceText)
