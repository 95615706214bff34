"""A LightningCLI script for tests that start real processes. It talks to the test through files in its folder."""

import os
import signal
from pathlib import Path

import torch
from lightning.pytorch.cli import LightningCLI

from tests.faults.job import Model, wait_until


class Pausing(Model):
    """In the middle of step `pause_at`, the last rank waits for a signal. With `fails`, rank 0 then raises."""

    def __init__(self, pause_at: int = -1, fails: bool = False):
        super().__init__()
        self.pause_at, self.fails = pause_at, fails

    def on_train_start(self):
        Path(f"pid-{self.global_rank}").write_text(str(os.getpid()))
        with open("starts", "a") as starts:
            starts.write(f"{self.global_rank} {self.global_step} {os.environ.get('SLURMD_NODENAME')}\n")

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step != self.pause_at:
            return
        if self.global_rank == self.trainer.strategy.topology.world.size - 1:
            self.accumulator = torch.autograd.graph.get_gradient_edge(self.blocks[-1].linear.weight).node
            self.accumulator.register_prehook(self.pause)  # in the middle of the schedule
            if self.fails:
                self.pause()
        elif self.fails:
            wait_until(Path("paused").exists)
            raise ValueError("out of cheese")

    def pause(self, gradient=None):
        # Python writes to this file when a signal arrives, whoever handles it.
        signal.set_wakeup_fd(os.open("signalled", os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK))
        Path("paused").touch()
        wait_until(lambda: Path("signalled").stat().st_size, 150)

    def on_train_end(self):
        torch.save(self.own_weights(), f"weights-{self.global_rank}.pt")


if __name__ == "__main__":
    LightningCLI(Pausing, save_config_callback=None)
