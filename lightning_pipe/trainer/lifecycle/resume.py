"""What an exact resume needs beyond Lightning's own checkpoint: the seed, random states and each replica's loaders."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_pipe import randomness
from lightning_pipe.comm import Topology
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import Trainer
from lightning_pipe.trainer.data.feeding import REPLICA_STATES, is_per_replica
from lightning_pipe.tree import addressed, with_values

KEY = "lightning_pipe"  # of the strategy's own entry in a checkpoint
_LOADERS = ("loops", "fit_loop", "state_dict", "combined_loader")


def layout(topology: Topology) -> dict[str, int]:
    return {
        "pipeline_parallel_size": topology.pipeline.size,
        "data_parallel_size": topology.replicas.size,
        "tensor_parallel_size": topology.tensor.size,
    }


def with_run_state(checkpoint: dict[str, Any], topology: Topology, seed: int) -> dict[str, Any]:
    """The checkpoint with the run's seed, every rank's random states and every replica's loader position added.

    Collective over the world. The random states are gathered only on rank 0, which writes them.
    """
    python, numpy = randomness.host_state()
    numpy = with_values(numpy, {path: leaf.tolist() for path, leaf in addressed(numpy) if isinstance(leaf, np.ndarray)})
    own = {"torch": randomness.torch_state(topology.device), "python": python, "numpy": numpy}
    generators = topology.world.gather_object(own, what="a checkpoint")
    entry = {"layout": layout(topology), "seed": seed, "generators": generators}
    if loaders := _loader_states(checkpoint):
        # One device finds the first replica's state in the usual place.
        entry["loaders"] = [each[REPLICA_STATES] if is_per_replica(each) else None for each in loaders]
        first = [each[REPLICA_STATES][0] if is_per_replica(each) else each for each in loaders]
        checkpoint = with_values(checkpoint, {_LOADERS: first})
    return checkpoint | {KEY: checkpoint.get(KEY, {}) | entry}


def with_replicas_loaders(checkpoint: dict[str, Any], topology: Topology) -> dict[str, Any]:
    """The checkpoint with each replica's saved loader state put where Lightning restores loaders from."""
    saved = checkpoint.get(KEY, {}).get("loaders")
    if not saved or topology.world.size == 1:
        return checkpoint
    states = [
        first if each is None else {REPLICA_STATES: each} for first, each in zip(_loader_states(checkpoint), saved)
    ]
    return with_values(checkpoint, {_LOADERS: states})


def _loader_states(checkpoint: Any) -> Any:
    for key in _LOADERS:
        checkpoint = checkpoint.get(key, {})
    return checkpoint


def restore_generators(entry: dict[str, Any], topology: Topology) -> None:
    """Restore this rank's random generators from `entry`, the strategy's own entry in a checkpoint.

    If the grid of ranks has changed since the save, each rank takes the states of its replica's first rank back then.
    """
    saved, rank = entry["layout"], topology.world.rank
    if saved != layout(topology):
        rank = topology.replicas.rank % saved["data_parallel_size"] * saved["tensor_parallel_size"]
    state = entry["generators"][rank]
    on_cpu, on_device = state["torch"]
    randomness.set_torch_state((on_cpu, None if topology.device.type == "cpu" else on_device), topology.device)
    # NumPy takes only the state of the kind of generator that it is set to.
    numpy = randomness.host_state()[1]
    is_same_kind = numpy["bit_generator"] == state["numpy"]["bit_generator"]
    randomness.set_host_state((state["python"], state["numpy"] if is_same_kind else numpy))


def skip_finished_epoch(trainer: Trainer, checkpoint: Mapping[str, Any]) -> None:
    """If the checkpoint was saved at the end of an epoch, make the Trainer resume at the start of the next.

    Left alone, Lightning would enter the finished epoch again under `max_steps`, or else drop the loaders' states.
    """
    loop = trainer.fit_loop
    epochs: Any = loop.epoch_progress.current
    if not loop.epoch_loop.batch_progress.is_last_batch or epochs.ready != epochs.processed:
        return
    if _loader_states(checkpoint):
        internals.load_loader_states(trainer)
    internals.end_restart(trainer)


def is_mid_epoch(trainer: Trainer) -> bool:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return progress.current.ready > 0 and not progress.is_last_batch
