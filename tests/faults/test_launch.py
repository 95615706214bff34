"""Jobs that cannot work are refused on every rank, before they wait for anything."""

import os

import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping

from tests.faults.job import Model, new_trainer


def slurm(nodes, per_node):
    found = {"NNODES": nodes, "NTASKS_PER_NODE": per_node, "NTASKS": nodes * per_node, "JOB_NAME": "job"}
    return {f"SLURM_{name}": str(value) for name, value in (found | {"PROCID": 0, "LOCALID": 0, "NODEID": 0}).items()}


def torchrun(nodes, per_node):
    found = {"WORLD_SIZE": nodes * per_node, "LOCAL_WORLD_SIZE": per_node, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": 1}
    return {name: str(value) for name, value in found.items()}


def build(folder, variables):
    os.environ.update(variables)
    new_trainer(folder, {"pipeline_parallel_size": 2}, devices=2, num_nodes=2)


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        (slurm(2, 3), "SLURM started 6 task(s) (3 per node), but devices=2 and num_nodes=2 need 4 (2 per node)"),
        (slurm(1, 2), "started 2 task(s) (2 per node), but devices=2 and num_nodes=2 need 4"),
        (slurm(4, 1), "submit with --nodes=2 --ntasks-per-node=2"),
        (slurm(2, 2) | {"ENVIRONMENT": "BATCH"}, "The job has 4 tasks, but the batch script started only 1"),
        (torchrun(1, 3), "torchrun started 3 task(s) (3 per node), but devices=2 and num_nodes=2 need 4"),
        (torchrun(1, 4), "launch with --nnodes=2 --nproc-per-node=2"),
    ],
)
def test_a_task_count_that_does_not_fit(ranks, tmp_path, variables, text):
    [error] = ranks.errors(1, build, tmp_path, variables)
    assert error.startswith("PipeConfigError") and text in error


@pytest.mark.parametrize("variables", [slurm(2, 2) | {"ENVIRONMENT": "BATCH", "SLURM_STEP_ID": "0"}, torchrun(2, 2)])
def test_a_task_count_that_fits(ranks, tmp_path, variables):
    ranks.run(1, build, tmp_path, variables)


def differ(folder, options, method="fit"):
    is_odd_one = dist.get_rank() == 2
    getattr(new_trainer(folder, **(options if is_odd_one else {})), method if is_odd_one else "fit")(Model())


DIFFERENCES = {
    "schedule": ({"pipe": {"schedule": "gpipe"}}, "schedule is 1f1b on ranks 0, 1, 3 but gpipe on rank 2"),
    "microbatches": ({"pipe": {"num_microbatches": 4}}, "num_microbatches is 2 on ranks 0, 1, 3 but 4 on rank 2"),
    "layout": ({"pipe": {"data_parallel_size": 2}}, "pipeline_parallel_size is 4 on rank 0 but 2 on rank 2"),
    "accumulation": ({"accumulate_grad_batches": 2}, "accumulate_grad_batches is 1 on ranks 0, 1, 3 but 2 on rank 2"),
    "precision": ({"precision": "bf16-mixed"}, "precision is 32-true on ranks 0, 1, 3 but bf16-mixed on rank 2"),
    "callbacks": ({"callbacks": [EarlyStopping("val_loss")]}, "is [] on ranks 0, 1, 3 but [EarlyStopping"),
}


@pytest.mark.parametrize(("options", "text"), DIFFERENCES.values(), ids=DIFFERENCES)
def test_ranks_with_different_settings(ranks, tmp_path, options, text):
    for error in ranks.errors(4, differ, tmp_path, options, time_limit=40):
        assert text in error


def test_ranks_in_different_methods(ranks, tmp_path):
    for error in ranks.errors(4, differ, tmp_path, {}, "validate", time_limit=40):
        assert "is fit on ranks 0, 1, 3 but validate on rank 2" in error
