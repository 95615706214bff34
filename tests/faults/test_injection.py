"""Each fault, on each stage, in each phase: all ranks stop, the error names the rank, the checkpoint resumes."""

import contextlib
import itertools
import os
import random
import re
import signal
import time
from datetime import timedelta
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_pipe.checkpoint.file import FileWriter
from lightning_pipe.runtime.execution import Execution
from tests.faults.job import MICROBATCHES, Model, assert_same_weights, new_trainer, wait_until

STAGES, EPOCHS, BATCHES = 3, 3, 2
PROMPTLY, TIMEOUT = 10, 3  # seconds


class Fault(NamedTuple):
    kind: str
    phase: str
    rank: int
    epoch: int
    batch: int
    microbatch: int


def draw_faults(seed=0):
    source = random.Random(seed)
    grid = itertools.product(("raise", "kill", "stall"), ("forward", "backward", "evaluation", "save"), range(STAGES))
    for kind, phase, rank in grid:
        moment = source.randrange(1, EPOCHS), source.randrange(BATCHES), source.randrange(MICROBATCHES)
        marks = () if (kind, rank) == ("raise", 1) else pytest.mark.slow
        yield pytest.param(Fault(kind, phase, rank, *moment), id=f"{kind}-{phase}-{rank}", marks=marks)


class Faulty(Model):
    """Block i is stage i."""

    def __init__(self, fault, folder):
        super().__init__(STAGES, BATCHES)
        self.fault, self.folder, self.calls = fault, folder, itertools.count()

    def arm(self, stack):
        block, write, forward = self.blocks[self.fault.rank], FileWriter.write, Execution.forward

        def faulty_forward(execution, phase, *args):
            if phase.has_model:
                self.passing("forward" if self.training else "evaluation")
            return forward(execution, phase, *args)

        def faulty_write(*args):
            checksums = write(*args)
            if self.current_epoch == self.fault.epoch and self.fault.phase == "save":
                self.strike()
            return checksums

        stack.enter_context(mock.patch.object(Execution, "forward", faulty_forward))
        # Unlike a hook on the weight, one on its accumulator runs for each microbatch.
        self.accumulator = torch.autograd.graph.get_gradient_edge(block.linear.weight).node
        self.accumulator.register_prehook(lambda _: self.passing("backward"))
        stack.enter_context(mock.patch.object(FileWriter, "write", faulty_write))

    def passing(self, phase):
        fault = self.fault
        is_due = (phase, self.current_epoch) == (fault.phase, fault.epoch)
        if is_due and next(self.calls) == fault.batch * MICROBATCHES + fault.microbatch:
            self.strike()

    def strike(self):
        (self.folder / "struck").write_text(str(time.time()))
        if self.fault.kind == "raise":
            raise ValueError("out of cheese")
        if self.fault.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        wait_until(lambda: len(list(self.folder.glob("stopped-*"))) == STAGES - 1, 30)


def train(folder, fault=None, resume=None):
    pipe = {"split_points": [f"blocks.{stage}" for stage in range(1, STAGES)]}
    if fault is not None and fault.kind == "stall":
        pipe["timeout"] = timedelta(seconds=TIMEOUT)
    # Every save overwrites the only checkpoint.
    saver = ModelCheckpoint(folder, "only", enable_version_counter=False, save_top_k=0 if resume else 1)
    module, trainer = Faulty(fault, folder), new_trainer(folder, pipe, [saver], max_epochs=EPOCHS)
    with contextlib.ExitStack() as stack:
        if fault is not None and dist.get_rank() == fault.rank:
            module.on_train_epoch_start = lambda: module.current_epoch == fault.epoch and module.arm(stack)
        dist.barrier()
        try:
            trainer.fit(module, ckpt_path=resume)
        except Exception as error:
            (folder / f"stopped-{trainer.global_rank}").write_text(str(time.time()))
            raise RuntimeError(" ".join([str(error), *getattr(error, "__notes__", ())])) from error
    return module.own_weights(), module.seen


@pytest.fixture(scope="module")
def uninterrupted(ranks, tmp_path_factory):
    return [weights for weights, _ in ranks.run(STAGES, train, tmp_path_factory.mktemp("whole"))]


def check_errors(fault, errors):
    rank = fault.rank
    if fault.kind == "kill":
        assert "exited with code -9" in errors.pop(rank)
    naming = {
        "raise": rf"Rank {rank} stopped the job|on rank {rank} of|On rank {rank}: Could not",
        "kill": rf"because rank {rank} vanished",
        "stall": rf"Rank \d waited {TIMEOUT} s for .* rank.*The stall is on rank {rank},",
    }[fault.kind]
    for error in errors:
        assert re.search(naming, error or ""), errors
        assert fault.kind != "raise" or "ValueError" in error or f"on rank {rank} of" in error
        assert fault.kind != "raise" or "out of cheese" in error
        if fault.kind == "raise" and fault.phase != "save":
            direction = "backward" if fault.phase == "backward" else "forward"
            assert f"{direction} pass of stage {rank}, microbatch {fault.microbatch}" in error


@pytest.mark.parametrize("fault", list(draw_faults()))
@pytest.mark.sample(4)
def test_a_fault_stops_all_ranks_and_leaves_a_checkpoint(ranks, tmp_path, uninterrupted, fault):
    errors = ranks.errors(STAGES, train, tmp_path, fault, time_limit=60)
    check_errors(fault, errors)
    stops = [float(path.read_text()) for path in tmp_path.glob("stopped-*")]
    delay = max(stops) - float((tmp_path / "struck").read_text())
    print(f"{fault.kind}: all ranks stopped after {delay:.2f} s")
    assert delay < PROMPTLY + (TIMEOUT if fault.kind == "stall" else 0)

    weights, seen = zip(*ranks.run(STAGES, train, tmp_path, resume=tmp_path / "only.ckpt"))
    assert next(event for event in seen[0] if isinstance(event[1], int)) == (fault.epoch, 0)
    assert_same_weights(weights, uninterrupted)
