"""The largest value of every numeric setting. docs/options.md lists them."""

from typing import Any, NamedTuple

from lightning_pipe.errors import PipeConfigError


class Limit(NamedTuple):
    most: int
    remedy: str

    def check(self, name: str, value: Any) -> None:
        if value > self.most:
            raise PipeConfigError(f"Got {name}={value}, but the limit is {self.most:,}. {self.remedy}")


PIPELINE_RANKS = Limit(1024, "Give the other ranks to data_parallel_size.")
TENSOR_RANKS = Limit(1024, "Give the other ranks to data_parallel_size.")
REPLICAS = Limit(10**6, "Give the number of replicas that the job has, or 'auto'.")
MICROBATCHES = Limit(10**6, "Use fewer: a batch is never cut into more parts than it has rows.")
CHUNKS = Limit(128, "Use fewer, or 'auto': each chunk needs a unit of the model.")
# A schedule lists every action, so its time and memory grow with this product.
PASSES = Limit(2**20, "Use fewer microbatches with accumulate_grad_batches, fewer chunks or fewer pipeline ranks.")
ACTIVATION_MEMORY = Limit(10**9, "It is not in bytes, but a multiple of what 1f1b holds, such as 1.5.")
MEMORY_BYTES = Limit(2**50, "Give the memory of one device, such as '80GiB'.")
RECOMPUTE_INTERVAL = Limit(10**6, "Give an interval such as 1, or None to recompute nothing.")
LOSS_SCALE_STEPS = Limit(2**31 - 1, "Use fewer steps: they are counted in 32 bits.")
LOSS_SCALE = Limit(2**32, "Use a lower one, such as 1: the scale starts at 65,536.")
# torch adds a timeout to its clocks in 64-bit nanoseconds, which overflow at about nine times this.
TIMEOUT_SECONDS = Limit(10**9, "Give fewer seconds: that is over 31 years.")

TRACED_STEPS = Limit(10**4, "Trace a few steps, such as [3, 4]: the file holds them all.")
STEP_NUMBER = Limit(10**12, "Give values of trainer.global_step that the run reaches.")
STEP_INTERVAL = Limit(10**12, "Give a number of steps that a run can reach.")
PEAK_FLOPS = Limit(10**21, "Give the operations per second of one device, such as 989e12.")

BARE_UNITS = Limit(4096, "Use fewer units, ranks or chunks per rank.")
WIDTH = Limit(10**4, "Use fewer columns, or draw an SVG for more detail.")
DEVICES = Limit(1024, "Give the devices of one node, and the number of nodes apart.")
NODES = Limit(10**6, "Give the number of nodes that the job has.")
CARDS = Limit(10**6, "Give the number of cards that the job has.")
GLOBAL_BATCH = Limit(10**7, "Give the rows of one optimizer step, not its tokens.")
BANDWIDTH = Limit(2**50, "Give the bytes per second of one card, such as '50GB'.")
CHECKED_STEPS = Limit(10**4, "Use fewer: the check keeps every batch in memory.")
LEARNING_RATE = Limit(10**6, "Use a rate at which plain SGD is stable, such as 0.01.")
TOLERANCE = Limit(1000, "It is a share of each tensor's update, such as 0.001.")
