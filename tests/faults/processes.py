"""Running script.py as real processes, and what it should end with."""

import json
import os
from pathlib import Path

import torch
from lightning import seed_everything

from tests.faults.job import Model, new_trainer
from tests.ranks import ENVIRONMENT

ROOT = Path(__file__).parents[2]
SCRIPT = [str(ROOT / "tests/faults/script.py"), "fit", "--config", "job.yaml"]
CONFIG = """
seed_everything: 0
model:
  pause_at: {pause_at}
trainer:
  accelerator: cpu
  devices: {devices}
  num_nodes: {nodes}
  max_epochs: 2
  num_sanity_val_steps: 0
  use_distributed_sampler: false
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  strategy:
    class_path: lightning_pipe.PipeStrategy
    init_args: {pipe}
"""


def write_config(folder, nodes, devices, pause_at=-1, **pipe):
    pipe = json.dumps({"num_microbatches": 2, "schedule": "1f1b", **pipe})
    (folder / "job.yaml").write_text(CONFIG.format(nodes=nodes, devices=devices, pause_at=pause_at, pipe=pipe))


def environment(**more):
    """Without the variables of a job that the tests themselves may run in."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH", "MASTER_"))}
    return {**own, **ENVIRONMENT, "PYTHONPATH": str(ROOT), **more}


def final_weights(folder, size):
    return [torch.load(folder / f"weights-{rank}.pt") for rank in range(size)]


def uninterrupted(folder, **pipe):
    """The same job on the ranks of a pool."""
    seed_everything(0)
    module = Model()
    new_trainer(folder, pipe).fit(module)
    return module.own_weights()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def rank_pids(folder):
    return [int(path.read_text()) for path in sorted(folder.glob("pid-*"))]
