"""Measure the memory and the time that checkpoints take, for a model of 1.1 GB on 4 CPU ranks.

    python examples/benchmarks/checkpoint.py [--rounds 3] [--folder DIR]

Memory is each rank's peak resident set in a phase, less what it had before the model was built. Its limit is 1.25
times the rank's own state plus one block. Saves of a file and of a folder alternate with a bare
`torch.distributed.checkpoint.save` of the same tensors, and ratios are medians over the rounds.
It needs Linux, and about 4 GB of disk, which it gives back.
"""

import argparse
import gc
import json
import logging
import re
import shutil
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median
from unittest import mock

import lightning as L
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

from lightning_pipe import PipeStrategy
from lightning_pipe.optim.whole_state import own_state

RANKS, BLOCKS, WIDTH = 4, 32, 2944
MB = 1e6


class Model(L.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(BLOCKS)))

    def training_step(self, batch, batch_idx):
        return self.blocks(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak():
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def own_tensors(trainer):
    tensors = {}
    for name, parameter in trainer.lightning_module.named_parameters():
        if not parameter.is_meta:
            state = own_state(trainer.optimizers[0]).get(parameter, {})
            tensors |= {name: parameter.detach()} | {f"{name}.{key}": value for key, value in state.items()}
    return tensors


def timed(action):
    dist.barrier()
    start = time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - start


class Measure(L.Callback):
    """Notes the peak memory up to the first step, and saves after it if it has a folder."""

    def __init__(self, phase, folder=None, rounds=0):
        self.phase, self.folder, self.rounds = phase, folder, rounds
        self.memory, self.times, self.baseline = {}, [], reset_peak()

    def note(self, phase, trainer):
        share = sum(tensor.nbytes for tensor in own_tensors(trainer).values())
        self.memory[phase] = (resident("VmHWM") - self.baseline, share)

    def on_train_start(self, trainer, module):
        self.note(self.phase, trainer)

    def on_train_end(self, trainer, module):
        if self.folder is None:
            return
        module.zero_grad()
        for _ in range(self.rounds):
            bare = timed(lambda: dcp.save(own_tensors(trainer), checkpoint_id=self.folder / "bare"))
            self.delete("bare", trainer)
            # The strategy always waits for a checkpoint with the name that SLURM's requeue uses.
            reset_peak()
            waiting = timed(lambda: trainer.save_checkpoint(self.folder / "hpc_ckpt_1.ckpt"))
            if not self.times:  # later, the copy for asynchronous saves is there too
                self.note("save", trainer)
            self.delete("hpc_ckpt_1.ckpt", trainer)
            with mock.patch.object(trainer.strategy.checkpoints, "sharded", True):
                sharded = timed(lambda: trainer.save_checkpoint(self.folder / "hpc_ckpt_1.ckpt"))
            self.delete("hpc_ckpt_1.ckpt", trainer)
            blocked = timed(lambda: trainer.save_checkpoint(self.folder / "a.ckpt"))
            trainer.strategy.checkpoints.wait()
            self.note("asynchronous save", trainer)
            self.times.append((bare, waiting, sharded, blocked))
            if len(self.times) < self.rounds:
                self.delete("a.ckpt", trainer)

    def delete(self, name, trainer):
        if trainer.is_global_zero:
            (shutil.rmtree if (path := self.folder / name).is_dir() else Path.unlink)(path)


def run(measure, width, resume=None, **options):
    trainer = L.Trainer(
        strategy=PipeStrategy(schedule="1f1b", num_microbatches=1, async_checkpoint=True, **options),
        accelerator="cpu",
        devices=RANKS,
        max_epochs=2 if resume else 1,
        callbacks=measure,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with trainer.init_module(empty_init=True):
        model = Model(width)
    trainer.fit(model, DataLoader(torch.ones(2, width), batch_size=2), ckpt_path=resume)
    return measure


def write_pretrained(folder):
    folder.mkdir(exist_ok=True)
    for index in range(dist.get_rank(), BLOCKS, RANKS):
        save_file({f"blocks.{index}.weight": torch.randn(WIDTH, WIDTH) / WIDTH**0.5}, folder / f"{index}.safetensors")
    if dist.get_rank() == 0:
        files = {f"blocks.{index}.weight": f"{index}.safetensors" for index in range(BLOCKS)}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    dist.barrier()


def report(memory, times):
    dist.all_gather_object(ranks := [None] * RANKS, memory)
    if dist.get_rank():
        return
    block = 4 * WIDTH**2
    print(f"{BLOCKS * block / MB:.0f} MB of weights, and as much momentum. The rank that is nearest to its limit:")
    for phase in memory:
        grown, share = max((each[phase] for each in ranks), key=lambda pair: pair[0] / (1.25 * pair[1] + block))
        limit = 1.25 * share + block
        print(f"{phase:<26} grew {grown / MB:5.0f} MB, own state {share / MB:4.0f} MB, limit {limit / MB:4.0f} MB")
    for bare, file, folder, blocked in times:
        print(f"bare save {bare:.2f} s, file {file:.2f} s, folder {folder:.2f} s, asynchronous blocks {blocked:.2f} s")
    print(f"file / folder: {median(file / folder for _, file, folder, _ in times):.2f}")
    print(f"file / bare save: {median(file / bare for bare, file, _, _ in times):.2f}")
    print(f"asynchronous blocking / bare save: {median(blocked / bare for bare, _, _, blocked in times):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning.*")

    run(Measure("warm-up"), 8)  # starts the ranks, and imports what torch imports late
    names = [tempfile.mkdtemp(dir=arguments.folder) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(names)
    folder = Path(names[0])
    try:
        memory = run(Measure("build"), WIDTH).memory
        write_pretrained(folder / "pretrained")
        saving = Measure("build and pretrained load", folder, arguments.rounds)
        memory |= run(saving, WIDTH, pretrained_weights=folder / "pretrained").memory
        memory |= run(Measure("build and resume"), WIDTH, resume=folder / "a.ckpt").memory
        report(memory, saving.times)
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
