"""A script for DDP takes each process for a replica with data of its own. Where that would mislead it, it is told."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch.distributed as dist

from lightning_pipe.comm import Topology
from lightning_pipe.compat.lightning import Trainer
from lightning_pipe.compat.python import frame_at
from lightning_pipe.patching import replaced
from lightning_pipe.rows.reach import is_scripts_frame

_COMBINING = (
    "all_reduce",
    "reduce",
    "all_gather",
    "all_gather_object",
    "all_gather_into_tensor",
    "gather",
    "gather_object",
)


def _warning(function: Callable, topology: Topology, what: str, remedy: str) -> Callable:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        has_group = any(isinstance(each, dist.ProcessGroup) for each in (*args, *kwargs.values()))
        if not has_group and is_scripts_frame(frame_at(1)):
            warnings.warn(
                f"{what} covers all {topology.world.size} processes, but they hold {topology.replicas.size} "
                f"replica(s), and the processes of one replica have the same data. {remedy}",
                stacklevel=2,
            )
        return function(*args, **kwargs)

    return call


@contextmanager
def warning_of_collectives(topology: Topology) -> Iterator[None]:
    """Around a run."""
    remedy = "Use `self.all_gather` or `trainer.strategy.reduce`, which cover the replicas, or name a `group`."
    with ExitStack() as stack:
        for name in _COMBINING if topology.replicas.size < topology.world.size else ():
            warning = _warning(getattr(dist, name), topology, f"`torch.distributed.{name}`", remedy)
            stack.enter_context(replaced(dist, name, warning))
        yield


@contextmanager
def warning_of_sizes(trainer: Trainer, topology: Topology) -> Iterator[None]:
    """Around `configure_optimizers`, which may scale a rate or count steps by them."""
    remedy = "To scale by the batch's size, use `trainer.distributed_sampler_kwargs['num_replicas']`."
    with ExitStack() as stack:
        for name in ("world_size", "num_devices") if topology.replicas.size < topology.world.size else ():
            warning = _warning(getattr(type(trainer), name).__get__, topology, f"`trainer.{name}`", remedy)
            stack.enter_context(replaced(type(trainer), name, property(warning)))
        yield
