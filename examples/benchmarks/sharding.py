"""Measure what each sharding mode keeps on a rank, and its step time, for a GPT with AdamW on 2 replicas.

    python examples/benchmarks/sharding.py [--stages 1] [--steps 6] [--rounds 3]

Sizes are the bytes of the tensors that the fullest rank holds after an optimizer step. The modes take turns, and a
step time is the median over all rounds, without the first two steps of each.
"""

import argparse
import logging
import time
import warnings
from statistics import median

import lightning as L
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from workloads import WORKLOADS

from lightning_pipe import PipeStrategy
from lightning_pipe.optim.whole_state import own_state

MODES = ("none", "optimizer", "parameters")
REPLICAS, WARM_UP = 2, 2
MB = 1e6


def held_bytes(tensors):
    tensors = (tensor.detach() for tensor in tensors if tensor is not None and not tensor.is_meta)
    return sum((each.to_local() if isinstance(each, DTensor) else each).untyped_storage().nbytes() for each in tensors)


class Model(L.LightningModule):
    def __init__(self, workload):
        super().__init__()
        self.workload, self.layers = workload, nn.Sequential(*workload.layers())
        self.times = []

    def training_step(self, batch, batch_idx):
        return self.workload.loss_fn(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.workload.optimizer(self.parameters())

    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.strategy.barrier()
        self.start = time.perf_counter()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.strategy.barrier()
        self.times.append(time.perf_counter() - self.start)
        self.loss = float(outputs["loss"])
        states = own_state(self.trainer.optimizers[0]).values()
        own = (
            held_bytes(tensor for state in states for tensor in state.values()),
            held_bytes(self.parameters()),
            held_bytes(weight.grad for weight in self.parameters()),
        )
        self.sizes = [max(column) for column in zip(*self.trainer.strategy.topology.world.all_gather_object(own))]


def run(sharding, arguments):
    strategy = PipeStrategy(pipeline_parallel_size=arguments.stages, sharding=sharding)
    trainer = L.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=arguments.stages * REPLICAS,
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    workload = WORKLOADS[arguments.workload]

    def own_rows(step):
        return [field.chunk(REPLICAS)[strategy.distributed_sampler_kwargs["rank"]] for field in workload.batch(step)]

    model = Model(workload)
    trainer.fit(model, DataLoader(range(WARM_UP + arguments.steps), batch_size=None, collate_fn=own_rows))
    return model


def report(runs):
    times = {mode: median(each for model in models for each in model.times[WARM_UP:]) for mode, models in runs.items()}
    print("| sharding | optimizer state | weights | gradients | step time | last loss |")
    print("|---|---|---|---|---|---|")
    for mode, (model, *_) in runs.items():
        sizes = [f"{own / MB:.1f} MB ({own / full:.2f})" for own, full in zip(model.sizes, runs["none"][0].sizes)]
        speed = f"{times[mode] * 1000:.0f} ms ({times[mode] / times['none']:.2f})"
        print(f"| {mode} | {' | '.join(sizes)} | {speed} | {model.loss:.5f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=["gpt", "tiny"], default="gpt")
    parser.add_argument("--stages", type=int, default=1)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning.*")
    torch.set_num_threads(1)

    runs = {mode: [] for mode in MODES}
    for _ in range(arguments.rounds):
        for mode in MODES:
            runs[mode].append(run(mode, arguments))
    if runs["none"][0].global_rank == 0:
        report(runs)


if __name__ == "__main__":
    main()
