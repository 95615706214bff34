"""Show that a pipeline's peak memory depends neither on the number of microbatches nor on the number of steps.

    python examples/benchmarks/memory.py [--schedule 1f1b zbv] [--pp 2] [--steps 500] [--device cuda]

For each schedule, fresh ranks train on 64 microbatches, and others on 8 of the same size. The table gives the first
peak over the second, and the peak at the end of the second run over that after its first tenth. Each ratio is that of
the rank where it is largest.

Memory is counted from what a rank held before it built the model, so the libraries' few hundred megabytes do not
flatter the ratios. The first step, which also probes the model, is left out. On CPUs it is resident memory, and needs
Linux. `--device cuda` has not yet been run on a GPU.
"""

import argparse
import logging
import multiprocessing
import os
import tempfile
import warnings
from itertools import repeat
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from peers import ENVIRONMENT, QUIET_TRAINER, check_devices, join, memory_mb, status_mb
from torch import nn

from lightning_pipe import PipeStrategy

WIDTH, TOKENS, VOCAB, BLOCKS_PER_RANK = 64, 2048, 32, 4
SETTLING_STEPS = 3


def data_mb(device, peak):
    """Without the libraries' code, which is paged in as it first runs."""
    return memory_mb(device, peak) - (status_mb("RssFile") if device.type == "cpu" else 0)


def forget_peak(device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")


class Model(L.LightningModule):
    """Narrow blocks on long rows of tokens, so that activations outweigh both the weights and the batch."""

    def __init__(self, blocks):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(VOCAB, WIDTH),
            *(nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(blocks)),
            nn.Linear(WIDTH, VOCAB),
        )
        self.peaks = []

    def training_step(self, batch, batch_idx):
        tokens = batch.long()
        loss = F.cross_entropy(self.layers(tokens).flatten(0, 1), tokens.flatten())
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.peaks.append(data_mb(self.device, peak=True))
        if not batch_idx:
            forget_peak(self.device)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def train(rank, store, args, schedule, microbatches, steps):
    """One rank. It leaves its peak after each step in a file beside the store."""
    device = join(rank, args.pp, store, args.device)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    before = data_mb(device, peak=False)
    torch.manual_seed(0)
    model, batch = Model(BLOCKS_PER_RANK * args.pp), torch.randint(VOCAB, (microbatches, TOKENS), dtype=torch.uint8)
    strategy = PipeStrategy(schedule=schedule, num_microbatches=microbatches)
    trainer = L.Trainer(strategy=strategy, accelerator=args.device, devices=args.pp, max_steps=steps, **QUIET_TRAINER)
    trainer.fit(model, repeat(batch))
    torch.save(torch.tensor(model.peaks) - before, f"{store}.{rank}")
    dist.barrier()


def peaks(args, schedule, microbatches, steps):
    """Megabytes, by rank and step."""
    with tempfile.TemporaryDirectory() as folder:
        job = (f"{folder}/store", args, schedule, microbatches, steps)
        torch.multiprocessing.start_processes(train, job, args.pp, start_method="forkserver")
        return torch.stack([torch.load(f"{folder}/store.{rank}") for rank in range(args.pp)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schedule", nargs="+", default=["1f1b", "zbv"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--pp", type=int, default=2, help="ranks in the pipeline")
    parser.add_argument("--microbatches", type=int, nargs=2, default=[8, 64], metavar=("FEW", "MANY"))
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()
    if args.steps < SETTLING_STEPS or min(args.pp, *args.microbatches) < 1:
        parser.error(f"--steps must be at least {SETTLING_STEPS}, and --pp and --microbatches at least 1")
    check_devices(parser, args)
    # With a fixed threshold, glibc returns each freed tensor to the system, so resident memory follows what is live.
    os.environ.update(ENVIRONMENT, MALLOC_MMAP_THRESHOLD_="65536")
    multiprocessing.set_forkserver_preload(["torch._dynamo", "lightning"])
    (few, many), early = args.microbatches, max(args.steps // 10, SETTLING_STEPS)
    print(
        f"| Schedule | Peak MB, {few} microbatches | Peak MB, {many} | {many} / {few} | Step {args.steps} / {early} |"
    )
    print("|---|---|---|---|---|", flush=True)
    for schedule in args.schedule:
        long = peaks(args, schedule, few, args.steps)
        base, wide = long[:, SETTLING_STEPS - 1], peaks(args, schedule, many, SETTLING_STEPS)[:, -1]
        ratio, growth = (wide / base).max(), (long[:, -1] / long[:, early - 1]).max()
        print(f"| {schedule} | {base.max():.1f} | {wide.max():.1f} | {ratio:.3f} | {growth:.3f} |", flush=True)


if __name__ == "__main__":
    main()
