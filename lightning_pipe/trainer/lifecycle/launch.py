"""Checks that the processes which a launcher started are the job that the Trainer describes."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lightning_pipe.comm.group import Group
from lightning_pipe.comm.waits import name_ranks
from lightning_pipe.compat.lightning import (
    Checkpoint,
    ClusterEnvironment,
    EarlyStopping,
    SLURMEnvironment,
    Timer,
    TorchElasticEnvironment,
    Trainer,
    every,
)
from lightning_pipe.compat.lightning_internals import validation_seconds
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import Options

# Ranks that differ in these would wait for each other in different places, or update their stages differently.
_TRAINER_SETTINGS = (
    "max_epochs", "min_epochs", "max_steps", "min_steps", "accumulate_grad_batches", "precision",
    "gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches", "limit_val_batches", "limit_test_batches",
    "limit_predict_batches", "overfit_batches", "check_val_every_n_epoch",
    "num_sanity_val_steps", "reload_dataloaders_every_n_epochs",
)  # fmt: skip
_PUBLIC_NAMES = {
    "pipeline_size": "pipeline_parallel_size", "data_size": "data_parallel_size", "size": "tensor_parallel_size",
    "plan": "tensor_parallel_plan", "microbatches": "num_microbatches", "recomputed": "activation_checkpointing",
    "reentrant": "reentrant_checkpointing", "offloads": "offload_activations",
}  # fmt: skip
_MAY_DIFFER = ("pretrained_weights", "comm_state")  # a node's own copy, a rank's own state: only whether they are given


def check_task_count(environment: ClusterEnvironment, devices: int, nodes: int) -> None:
    """Raise unless the launcher has started `devices` x `nodes` processes. Else ranks would wait in vain."""
    if not environment.creates_processes_externally:
        return
    started, per_node = environment.world_size(), None
    launcher, remedy = "The launcher", f"start {devices} on each of {nodes} node(s)"
    if isinstance(environment, every(SLURMEnvironment)):
        launcher, remedy = "SLURM", f"submit with --nodes={nodes} --ntasks-per-node={devices}"
        per_node = os.environ.get("SLURM_NTASKS_PER_NODE")
        _check_srun(started)
    elif isinstance(environment, every(TorchElasticEnvironment)):
        launcher, remedy = "torchrun", f"launch with --nnodes={nodes} --nproc-per-node={devices}"
        per_node = os.environ.get("LOCAL_WORLD_SIZE")
    if started != devices * nodes or (per_node and per_node.isdigit() and int(per_node) != devices):
        spread = f" ({per_node} per node)" if per_node else ""
        raise PipeConfigError(
            f"{launcher} started {started} task(s){spread}, but devices={devices} and num_nodes={nodes} need "
            f"{devices * nodes} ({devices} per node). Change those Trainer options, or {remedy}."
        )


def _check_srun(tasks: int) -> None:
    if tasks > 1 and os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ:
        raise PipeConfigError(
            f"The job has {tasks} tasks, but the batch script started only 1 process. Put `srun` before `python`."
        )


def check_same_settings(trainer: Trainer, options: Options, others: Mapping[str, Any], world: Group) -> None:
    """Raise on every rank if any two were started with different Trainer or strategy settings. Collective."""
    settings: dict[str, dict[str, list[int]]] = {}
    for (name, value), ranks in world.tally(_settings(trainer, options, others).items(), what="the settings").items():
        settings.setdefault(name, {})[value] = ranks
    differences = []
    for name, holders in settings.items():
        if sum(map(len, holders.values())) < world.size:
            holders["unknown"] = sorted(set(range(world.size)).difference(*holders.values()))
        if len(holders) > 1:
            values = " but ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
            differences.append(f"{name} is {values}")
    if differences:
        raise PipeConfigError(
            f"The ranks were started with different settings: {'; '.join(differences)}. "
            "Run the same script with the same configuration on every rank."
        )


def _settings(trainer: Trainer, options: Options, others: Mapping[str, Any]) -> dict[str, str]:
    found = dict(_flattened(options)) | dict(others)
    found |= {name: getattr(trainer, name) for name in _TRAINER_SETTINGS}
    found["split_points"] = str(list(options.split_points))  # unlike in other lists, the order counts
    seconds = validation_seconds(trainer)
    found["val_check_interval"] = trainer.val_check_interval if seconds is None else f"{seconds:g} s"
    found["the Trainer's method"] = trainer.state.fn and trainer.state.fn.value
    found["the list of callbacks that save or stop"] = [
        callback.state_key
        for callback in trainer.callbacks  # type: ignore[attr-defined]
        if isinstance(callback, every(Checkpoint, EarlyStopping, Timer))
    ]
    return {name: _describe(value) for name, value in found.items()}


def _flattened(options: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(options).items():
        if name in _MAY_DIFFER:
            yield name, None if value is None else "given"
        elif dataclasses.is_dataclass(value):
            yield from _flattened(value)
        else:
            yield _PUBLIC_NAMES.get(name, name), value


def _describe(value: Any) -> str:
    """A setting's value as text to compare between ranks: without memory addresses, and with lists sorted."""
    if isinstance(value, (tuple, list)):
        return f"[{', '.join(sorted(map(_describe, value)))}]"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))
