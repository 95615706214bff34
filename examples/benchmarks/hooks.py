"""Show what it costs to use the whole model in hooks: the time of reading all gradients, and an average's memory.

    python examples/benchmarks/hooks.py [--workload gpt] [--pp 2] [--rounds 6] [--steps 5] [--device cuda]

Time: the same ranks train in turn without any hook and with one that logs every gradient's norm on every rank. Steps
are timed from the loader, and the first two of each turn are left out. The bytes are those of all tensors that the
hook fetches in a step, on the rank that fetches most.

Memory: fresh ranks train without and with `EMAWeightAveraging`, and validate with the average. The growth of each
rank's memory is given over the size of its weights, at the peak and between two steps. It is measured as in memory.py.
`--device cuda` has not yet been run on a GPU.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
import warnings

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EMAWeightAveraging
from memory import data_mb, forget_peak
from peers import ENVIRONMENT, QUIET_TRAINER, check_devices, join, wait_for
from torch import nn
from workloads import WORKLOADS

from lightning_pipe import PipeStrategy
from lightning_pipe.weights.store.store import store_of

SETTLING_STEPS = 2


class Model(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name, self.layers = name, nn.Sequential(*WORKLOADS[name].layers())

    def training_step(self, batch, batch_idx):
        return WORKLOADS[self.name].loss_fn(self.layers(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return WORKLOADS[self.name].optimizer(self.parameters())


class Norms(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log("largest_norm", max(weight.grad.norm() for weight in module.parameters()))


class Memory(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == SETTLING_STEPS:
            forget_peak(module.device)
        self.resting = data_mb(module.device, peak=False)

    def on_train_end(self, trainer, module):
        self.peak = data_mb(module.device, peak=True)


def fit(model, args, callbacks, batches, validation=None, **settings):
    trainer = L.Trainer(
        strategy=PipeStrategy(**settings), accelerator=args.device, devices=args.pp, max_epochs=1, callbacks=callbacks,
        num_sanity_val_steps=0, **QUIET_TRAINER,
    )  # fmt: skip
    trainer.fit(model, batches, validation)
    return trainer


def time_norms(device, args):
    """The seconds of each step without and with the hook, which only rank 0 sees, and the bytes that it fetches."""
    model, seconds = Model(args.workload), {False: [], True: []}

    def batches(times):
        for step in range(SETTLING_STEPS + args.steps + 1):
            batch = WORKLOADS[args.workload].batch(step)
            wait_for(device)
            times.append(time.monotonic())
            yield batch

    for has_hook in (False, True) * args.rounds:
        trainer = fit(model, args, [Norms()] * has_hook, batches(times := []), schedule="1f1b")
        seconds[has_hook] += torch.tensor(times, dtype=torch.float64).diff()[SETTLING_STEPS:].tolist()
    fetched = store_of(trainer.strategy.topology).reader.bytes / (args.rounds * (SETTLING_STEPS + args.steps + 1))
    return seconds, fetched


def measure_memory(device, args, has_average):
    """Megabytes at the peak, between two steps, and of this rank's weights. Both runs have the same cuts."""
    model, memory = Model(args.workload), Memory()
    batches = [WORKLOADS[args.workload].batch(step) for step in range(SETTLING_STEPS + args.steps)]
    cuts = [f"layers.{len(model.layers) * rank // args.pp}" for rank in range(1, args.pp)]
    loaders = (torch.utils.data.DataLoader(each, batch_size=None) for each in (batches, batches[:1]))
    fit(model, args, [memory, *[EMAWeightAveraging()] * has_average], *loaders, schedule="1f1b", split_points=cuts)
    return memory.peak, memory.resting, sum(each.nbytes for each in model.parameters() if not each.is_meta) / 2**20


def serve(rank, store, function, args, *more):
    device = join(rank, args.pp, store, args.device)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    torch.save(function(device, args, *more), f"{store}.{rank}")
    dist.barrier()


def on_fresh_ranks(function, args, *more):
    with tempfile.TemporaryDirectory() as folder:
        job = (f"{folder}/store", function, args, *more)
        torch.multiprocessing.start_processes(serve, job, args.pp, start_method="spawn")
        return [torch.load(f"{folder}/store.{rank}") for rank in range(args.pp)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=("gpt", "tiny", "sleep"), default="gpt")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--pp", type=int, default=2, help="ranks in the pipeline")
    parser.add_argument("--rounds", type=int, default=6, help="turns with and without the hook")
    parser.add_argument("--steps", type=int, default=5, help="measured steps in each")
    args = parser.parse_args()
    if args.pp < 2 or min(args.rounds, args.steps) < 1:
        parser.error("--pp must be at least 2, and --rounds and --steps at least 1")
    check_devices(parser, args)
    os.environ.update(ENVIRONMENT)

    found = on_fresh_ranks(time_norms, args)
    plain, hooked = (statistics.median(found[0][0][has_hook]) for has_hook in (False, True))
    print("| Step, s | With the hook | Ratio | Bytes fetched in a step |\n|---|---|---|---|")
    print(f"| {plain:.3f} | {hooked:.3f} | {hooked / plain:.3f} | {max(each for _, each in found):.0f} |\n", flush=True)

    os.environ.update(MALLOC_MMAP_THRESHOLD_="65536")  # so that resident memory follows what is live
    without, averaging = (on_fresh_ranks(measure_memory, args, has_average) for has_average in (False, True))
    print("| Rank | Weights, MB | Growth of the peak / weights | Growth between steps / weights |\n|---|---|---|---|")
    for rank, (before, (peak, resting, share)) in enumerate(zip(without, averaging)):
        print(f"| {rank} | {share:.1f} | {(peak - before[0]) / share:.2f} | {(resting - before[1]) / share:.2f} |")


if __name__ == "__main__":
    main()
