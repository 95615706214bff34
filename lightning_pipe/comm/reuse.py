"""Reuses process groups across the Trainers of one process, so that a hyperparameter sweep does not pile them up."""

from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from lightning_pipe.comm.topology import Topology


@cache
def _built() -> dict[tuple, Topology]:
    # Process groups belong to the process. Only a record of the same lifetime lets all ranks decide alike.
    return {}


def shared_topology(sizes: tuple[int, int, int], device: torch.device, backend: str, timeout: timedelta) -> Topology:
    """The `Topology` (process groups) that an earlier Trainer built with these settings, or else a new one.

    Building one is collective over all ranks.
    """
    built, world = _built(), dist.group.WORLD
    for stale in [key for key, topology in built.items() if key[0] is not world or topology.closed]:
        built.pop(stale).close()
    key = world, sizes, device, backend, timeout
    if key not in built:
        built[key] = Topology(*sizes, device, backend, timeout)
    return built[key]
