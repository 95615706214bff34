"""What the examples share: text that needs no download, the choice of devices, and a plain progress report."""

import re
from pydoc_data.topics import topics

import lightning as L
import torch
from torch.utils.data import DataLoader


def reference_text() -> str:
    """The prose of the Python language reference, which CPython ships for `help()`, one paragraph per line."""
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = (" ".join(paragraph.split()) for paragraph in paragraphs if re.match(r"[A-Z][a-z]* \w", paragraph))
    return "\n".join(dict.fromkeys(prose)).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def windows(tokens: list[int], length: int, batch_size: int) -> DataLoader:
    """Batches of runs of `length` tokens, from random places."""
    runs = torch.tensor(tokens).unfold(0, length, 1)
    return DataLoader(runs, batch_size=batch_size, shuffle=True)


def hardware() -> tuple[str, int]:
    """The accelerator and the number of devices: all GPUs if there are several, or else two CPU processes."""
    gpus = torch.cuda.device_count()
    return ("cuda", gpus) if gpus > 1 else ("cpu", 2)


class PrintLoss(L.Callback):
    """Prints the mean loss of each tenth of the run."""

    def __init__(self):
        self.losses = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"])
        if len(self.losses) >= trainer.max_steps / 10 or trainer.global_step == trainer.max_steps:
            trainer.print(f"step {trainer.global_step:4d}  loss {torch.stack(self.losses).mean():.3f}", flush=True)
            self.losses.clear()
