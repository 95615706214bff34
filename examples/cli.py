"""An ordinary LightningCLI script. It never imports lightning_pipe: the config alone chooses the strategy.

python examples/cli.py fit --config examples/configs/one_machine.yaml
python examples/cli.py fit --config examples/configs/interleaved.yaml
python examples/cli.py fit --config examples/configs/one_machine.yaml --trainer.strategy=auto --trainer.devices=1
"""

import lightning as L
import torch
import torch.nn.functional as F
from common import reference_text, windows
from lightning.pytorch.cli import LightningCLI
from torch import nn

BYTES = 256


class ByteModel(L.LightningModule):
    """Predicts the next byte of a text."""

    def __init__(self, depth: int = 4, width: int = 64, heads: int = 4, context: int = 32, dropout: float = 0.1):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, BYTES)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        mask = nn.Transformer.generate_square_subsequent_mask(ids.size(1), ids.device, x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        self.log("loss", loss, prog_bar=True)
        return loss


class ReferenceText(L.LightningDataModule):
    """The Python language reference, in runs of `length` bytes and the byte after them."""

    def __init__(self, length: int = 32, batch_size: int = 32):
        super().__init__()
        self.length, self.batch_size = length, batch_size

    def train_dataloader(self):
        return windows(list(reference_text().encode()), self.length + 1, self.batch_size)


if __name__ == "__main__":
    LightningCLI(ByteModel, ReferenceText)
