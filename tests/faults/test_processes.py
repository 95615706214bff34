"""Real launchers, and what is left of a job after Ctrl-C or an error."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from tests.faults import processes
from tests.faults.job import assert_same_weights, wait_until
from tests.faults.processes import SCRIPT, is_running, rank_pids, write_config
from tests.ranks import LOOPBACK, free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
START = 150  # seconds, for processes that import torch on a busy machine


@contextlib.contextmanager
def started(folder, *arguments, **variables):
    # A shell has its background jobs ignore Ctrl-C, and they pass that on.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(folder / "log", "a") as log:
        job = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=processes.environment(**variables), stdout=log, stderr=log,
            start_new_session=True,
        )  # fmt: skip
    signal.signal(signal.SIGINT, previous)
    try:
        yield job
    finally:
        if job.poll() is None:
            job.terminate()  # torchrun ends its workers, which have sessions of their own
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()
        print((folder / "log").read_text())


@pytest.mark.parametrize(("nodes", "devices"), [(1, 2), (2, 1)])
@pytest.mark.sample(1)
def test_torchrun(ranks, tmp_path, nodes, devices):
    write_config(tmp_path, nodes, devices)
    command = ["-m", "torch.distributed.run", f"--nnodes={nodes}", f"--nproc-per-node={devices}"]
    command += [f"--master-addr={LOOPBACK}", f"--master-port={free_port()}"]
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(started(tmp_path, *command, f"--node-rank={n}", *SCRIPT)) for n in range(nodes)]
        assert [job.wait(START) for job in jobs] == [0] * nodes
    assert_same_weights(processes.final_weights(tmp_path, 2), ranks.run(2, processes.uninterrupted, tmp_path))


@contextlib.contextmanager
def paused(folder, *arguments):
    """A job of Lightning's launcher. Rank 1 is stuck, and must be gone soon after the block."""
    write_config(folder, 1, 2, pause_at=1)
    with started(folder, *SCRIPT, *arguments, MASTER_ADDR=LOOPBACK, MASTER_PORT=str(free_port())) as job:
        wait_until(lambda: (folder / "paused").exists() or job.poll() is not None, START)
        assert len(rank_pids(folder)) == 2
        yield job
        wait_until(lambda: not any(map(is_running, rank_pids(folder))), 10)


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["to all ranks", "to the waiting rank"])
@pytest.mark.sample(1)
def test_ctrl_c_leaves_no_process(tmp_path, send):
    with paused(tmp_path) as job:
        send(job.pid, signal.SIGINT)
        assert job.wait(20) != 0


def test_a_stalled_rank_does_not_outlive_the_job(tmp_path):
    with paused(tmp_path, "--model.fails=true") as job:
        assert job.wait(60) == 1
    log = (tmp_path / "log").read_text()
    assert "ValueError: out of cheese" in log and "on rank 0 of 2" in log


# One rank fails once the run is over, and the other goes on to a barrier that the strategy does not see.
LATE_FAILURE = """
import sys
import lightning as L
import torch.distributed as dist
from lightning_pipe import PipeStrategy
from tests.checkpoint import models

def fail(trainer, module):
    if sys.argv[1] == "raises" and trainer.is_global_zero:
        raise ValueError("out of cheese")

callbacks = L.pytorch.callbacks.LambdaCallback(on_fit_end=fail)
strategy = PipeStrategy(num_microbatches=2, schedule="1f1b")
trainer = L.Trainer(strategy=strategy, devices=2, max_steps=1, callbacks=callbacks, **models.QUIET)
trainer.fit(models.build(blocks=2), models.loader())
group = dist.new_group(list(strategy.topology.world.ranks)) if sys.argv[1] == "exits" else None
if trainer.is_global_zero:
    sys.exit("out of cheese")
dist.barrier(group)
"""


@pytest.mark.parametrize("how", ["raises", "exits"])
@pytest.mark.sample(1)
def test_a_rank_that_fails_after_the_run_does_not_stay(tmp_path, how):
    (tmp_path / "job.py").write_text(LATE_FAILURE)
    with started(tmp_path, "job.py", how) as job:
        assert job.wait(START) != 0
    assert "out of cheese" in (tmp_path / "log").read_text()


# The store answers late, as when its host is busy exiting, and so in the middle of this interpreter's shutdown.
LATE_STORE = """
import os, signal, subprocess, sys, time
from datetime import timedelta
import torch.distributed as dist
from lightning_pipe.comm.faults import Faults

port = int(sys.argv[1])
if not (host := os.fork()):
    store = dist.TCPStore("127.0.0.1", port, is_master=True)
    time.sleep(60)
faults = Faults(dist.TCPStore("127.0.0.1", port), 1, 2, timedelta(seconds=30))
os.kill(host, signal.SIGSTOP)
time.sleep(0.5)
subprocess.Popen(f"sleep 1.5; kill -9 {host}", shell=True)

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(2)

sys.modules["slow to shut down"] = Slow()
"""


def test_a_late_answer_of_the_store_does_not_abort_a_finished_rank(tmp_path):
    with started(tmp_path, "-c", LATE_STORE, str(free_port())) as job:
        assert job.wait(START) == 0
