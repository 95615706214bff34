"""Runs end, whatever the counts, the timing and the launcher, and so do failures."""

import os
import random
import signal
import subprocess
import sys
import textwrap
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.ranks import ENVIRONMENT, LOOPBACK, free_port
from tests.trainer.helpers import (
    SCHEDULES,
    Block,
    Net,
    assert_parity,
    assert_refused,
    assert_same,
    fit,
    merged,
    on_one_device,
    on_pipeline,
    outcome,
    shares,
    table,
)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.slow
@pytest.mark.sample(2)
def test_four_stages_with_any_number_of_microbatches(ranks, schedule):
    """A batch with fewer rows uses fewer microbatches: here 5, 1, 2 and 3."""
    assert_parity(ranks, 4, {"schedule": schedule, "num_microbatches": 5}, fit, batches=table(7, 1, 2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("count", [1, 2, 3])
def test_four_stages_planned_for_few_microbatches(ranks, schedule, count):
    assert_parity(ranks, 4, {"schedule": schedule, "num_microbatches": count}, fit)


@pytest.mark.slow
def test_eight_processes_with_accumulation(ranks):
    assert_parity(ranks, 8, {"data_parallel_size": 2}, fit, accumulate_grad_batches=2)


class Sleepy(Block):
    naps = None

    def nap(self, *_):
        if self.naps is not None:
            time.sleep(self.naps.choice([0, 0, 0.002, 0.01]))

    def forward(self, x):
        self.nap()
        y = super().forward(x)
        if y.requires_grad:
            y.register_hook(self.nap)
        return y


def fit_with_sleeps(new_trainer, sleeps):
    Sleepy.naps = random.Random(dist.get_rank()) if sleeps else None
    return fit(new_trainer, lambda: Net(7, Sleepy))


@pytest.mark.parametrize("size", [2, 4])
def test_timing_does_not_change_the_result(ranks, size):
    pipe = {"schedule": "interleaved", "chunks_per_rank": 2, "num_microbatches": 6}
    calm, sleepy = (on_pipeline(ranks, size, pipe, fit_with_sleeps, sleeps) for sleeps in (False, True))
    for found, expected in zip(sleepy, calm):
        assert_same([found], expected, {"rtol": 0, "atol": 0})


class Synced(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)


def fit_on_nodes(new_trainer):
    nodes = min(dist.get_world_size(), 2)
    devices = dist.get_world_size() // nodes
    node, local = divmod(dist.get_rank(), devices)
    os.environ.update(NODE_RANK=str(node), LOCAL_RANK=str(local))
    module, trainer = Synced(), new_trainer(num_nodes=nodes, devices=devices, num_sanity_val_steps=2)
    trainer.fit(module, shares(trainer, table(8, 8)), shares(trainer, table(4, 4, 4, seed=2)))
    assert (trainer.node_rank, trainer.global_rank) == (node, dist.get_rank())
    return outcome(trainer, module)


@pytest.mark.parametrize(("size", "pipe"), [(2, {}), (4, {"data_parallel_size": 2})])
def test_two_nodes_with_sanity_checks_and_a_synced_log(ranks, size, pipe):
    assert_parity(ranks, size, pipe, fit_on_nodes)


class Skewed(Net):
    """Only rank 0 finds that it is time to validate, as when the interval ends just as the ranks read the clock."""

    validated = ()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 1 and self.global_rank == 0:
            self.trainer._last_val_time -= 7200

    def on_validation_start(self):
        self.validated += (self.global_step,)


def validate_hourly(new_trainer):
    module, trainer = Skewed(), new_trainer(val_check_interval=timedelta(hours=1))
    trainer.fit(module, shares(trainer, table(4, 4, 4, 4)), shares(trainer, table(4, seed=2)))
    return module.validated, outcome(trainer, module)


def test_validation_by_the_clock_starts_on_all_ranks_together(ranks):
    assert 2 in assert_parity(ranks, 2, {"timeout": timedelta(seconds=10)}, validate_hourly)[0][0]


class Failing(Net):
    """Fails on one rank only."""

    def __init__(self, place):
        super().__init__()
        self.place = place
        self.head.weight.register_hook(lambda gradient: self.fail("backward"))

    def fail(self, place):
        world = self.trainer.strategy.topology.world
        if place == self.place and self.global_step == 1 and world.rank == world.size - 1:
            raise ValueError(f"Broken in {place}")

    def loss(self, batch):
        loss = super().loss(batch)
        self.fail("the step")
        return loss

    def on_train_batch_end(self, *args):
        self.fail("a hook")


def fail(new_trainer, place):
    fit(new_trainer, lambda: Failing(place))


@pytest.mark.parametrize("place", ["the step", "backward", "a hook"])
def test_a_failure_on_one_rank_stops_all_with_its_cause(ranks, place):
    assert_refused(ranks, 4, {"data_parallel_size": 2, "schedule": "1f1b"}, fail, place, saying=[f"Broken in {place}"])


class Stalling(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1 and self.global_rank == 1:
            time.sleep(7)


@pytest.mark.slow
def test_a_stalled_rank_ends_in_a_timeout(ranks):
    assert_refused(ranks, 2, {"timeout": timedelta(seconds=5)}, fit, Stalling, saying=["waited 5 s", "`timeout`"])


SCRIPT = """
    import lightning as L
    import torch

    import lightning_pipe
    from tests.trainer.helpers import QUIET, Net, loader, outcome, table

    module, trainer = Net(), L.Trainer(strategy="pipe", devices=2, **QUIET)
    trainer.fit(module, loader(table(8, 8, 6)))
    torch.save(outcome(trainer, module), f"{trainer.global_rank}.pt")
    trainer.test(module, loader(table(8)))
"""


@pytest.mark.slow
def test_lightning_starts_the_ranks_from_a_script(ranks, tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    address = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
    environment = {**os.environ, **ENVIRONMENT, **address, "PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen(
        [sys.executable, "train.py"], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        text=True, start_new_session=True,
    ) as job:  # fmt: skip
        try:
            output, _ = job.communicate(timeout=150)
        except BaseException:
            os.killpg(job.pid, signal.SIGKILL)
            raise
    assert job.returncode == 0, output
    assert "Traceback" not in output
    assert "Pipeline of 2 ranks" in output
    assert "test_loss" in output
    found = [torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2)]
    assert_same(found, on_one_device(ranks, fit))
    assert len(found[0]["weights"]) < len(merged(each["weights"] for each in found))
