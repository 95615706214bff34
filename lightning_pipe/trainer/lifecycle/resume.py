"""What an exact resume needs beyond Lightning's own checkpoint: seeds, generators and each replica's loaders."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_pipe import randomness
from lightning_pipe.comm import Topology
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import Trainer
from lightning_pipe.trainer.data.feeding import REPLICA_STATES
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
    """The checkpoint with the seed, the generators and the replicas' loader states added.

    Collective over the world. Only rank 0, which writes them, gets the generators.
    """
    python, numpy = randomness.host_state()
    numpy = with_values(numpy, {path: leaf.tolist() for path, leaf in addressed(numpy) if isinstance(leaf, np.ndarray)})
    own = {"torch": randomness.torch_state(topology.device), "python": python, "numpy": numpy}
    generators = topology.world.gather_object(own, what="a checkpoint")
    entry = {"layout": layout(topology), "seed": seed, "generators": generators}
    if loaders := _loader_states(checkpoint):
        # One device finds the first replica's state in the usual place.
        entry["loaders"] = [each[REPLICA_STATES] if _is_per_replica(each) else None for each in loaders]
        first = [each[REPLICA_STATES][0] if _is_per_replica(each) else each for each in loaders]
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


def _is_per_replica(state: Any) -> bool:
    return isinstance(state, dict) and REPLICA_STATES in state


def restore_generators(entry: dict[str, Any], topology: Topology) -> None:
    """Restore the random generators. On another layout, a rank takes those of the rank that read its replica's data."""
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


def reopen_loaders(trainer: Trainer) -> None:
    """Make Lightning open the training loaders again.

    `estimated_stepping_batches` or an earlier fit may have opened them, and Lightning would drop their state.
    """
    internals.forget_training_loaders(trainer)


def skip_finished_epoch(trainer: Trainer, checkpoint: Mapping[str, Any]) -> None:
    """Resume a checkpoint from an epoch's end at the start of the next.

    After an epoch, Lightning goes back into it under `max_steps`, and otherwise drops the loaders' states.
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
