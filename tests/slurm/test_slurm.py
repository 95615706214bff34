"""The sbatch example on a real cluster of two nodes."""

import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.faults import processes
from tests.faults.job import assert_same_weights, wait_until
from tests.faults.processes import ROOT, SCRIPT, write_config
from tests.slurm.cluster import NODES, Cluster, why_unavailable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
START = 200  # seconds, for processes that import torch on a busy machine


@pytest.fixture(scope="module")
def cluster():
    if reason := why_unavailable():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory() as folder:  # short, because it holds sockets
        running = Cluster(Path(folder))
        try:
            running.start()
            yield running
        finally:
            running.stop()


@pytest.fixture
def folder(tmp_path):
    """With the example, cut down to what the nodes have."""
    text = (ROOT / "examples/slurm/train.sbatch").read_text()
    lines = text.replace("--cpus-per-task=8", "--cpus-per-task=1").replace("--mem=64G", "--mem=0").splitlines(True)
    (tmp_path / "train.sbatch").write_text("".join(line for line in lines if "--gpus" not in line))
    (tmp_path / "log").touch()
    yield tmp_path
    print((tmp_path / "log").read_text())


def wait_for(cluster, job, condition):
    """Or for the job's end."""
    ends = ("COMPLETED", "FAILED", "CANCELLED")
    wait_until(lambda: condition() or cluster.state(job)["JobState"] in ends or time.sleep(0.3), START)


def submit_and_pause(cluster, folder, *arguments):
    job = cluster.submit(folder, *arguments, "train.sbatch", *SCRIPT)
    wait_for(cluster, job, (folder / "paused").exists)
    assert (folder / "paused").exists()
    return job


def test_a_requeued_job_ends_with_the_weights_of_an_uninterrupted_one(ranks, cluster, folder):
    write_config(folder, 2, 2, pause_at=5, data_parallel_size=2)
    job = submit_and_pause(cluster, folder)
    cluster.run("scancel", "--signal=USR1", job)
    start = time.monotonic()
    wait_for(cluster, job, lambda: cluster.state(job)["JobState"] == "PENDING")
    print(f"Back in the queue after {time.monotonic() - start:.1f} s")
    assert time.monotonic() - start < 14  # so not because KillWait ran out
    wait_for(cluster, job, lambda: False)

    state = cluster.state(job)
    assert (state["JobState"], state["Restarts"], state["ExitCode"]) == ("COMPLETED", "1", "0:0")
    assert [path.name for path in (folder / "runs" / job).iterdir()] == ["hpc_ckpt_1.ckpt"]
    starts = {f"{rank} {step} {NODES[rank // 2]}" for rank in range(4) for step in (0, 6)}
    assert sorted((folder / "starts").read_text().splitlines()) == sorted(starts)
    assert "Traceback" not in (folder / "log").read_text()
    expected = ranks.run(4, processes.uninterrupted, folder, data_parallel_size=2)
    assert_same_weights(processes.final_weights(folder, 4), expected)


def test_a_cancelled_job_saves_and_is_not_requeued(cluster, folder):
    write_config(folder, 2, 1, pause_at=1)
    job = submit_and_pause(cluster, folder, "--ntasks-per-node=1")
    cluster.run("scancel", job)
    wait_for(cluster, job, lambda: False)
    state = cluster.state(job)
    assert (state["JobState"], state["Restarts"]) == ("CANCELLED", "0")
    assert (folder / "runs" / job / "hpc_ckpt_1.ckpt").is_file()
    assert not any(map(processes.is_running, processes.rank_pids(folder)))


def test_a_batch_script_without_srun_fails_at_once(cluster, folder):
    write_config(folder, 2, 2)
    command = " ".join([sys.executable, *SCRIPT])
    job = cluster.submit(folder, "--nodes=2", "--ntasks-per-node=2", f"--wrap={command}")
    wait_for(cluster, job, lambda: False)
    assert "The job has 4 tasks, but the batch script started only 1 process" in (folder / "log").read_text()
