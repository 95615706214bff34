"""The module's device mesh, as under ModelParallelStrategy, and the weights that live on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning.pytorch import LightningModule
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_pipe.comm import Topology
from lightning_pipe.partition.internals import tensor_slots
from lightning_pipe.partition.tensor.layers import substituted


def expose_mesh(module: LightningModule, topology: Topology) -> None:
    """`module.device_mesh` spans the ranks that hold the same stages as this one."""
    module._device_mesh = topology.mesh["data_parallel", "tensor_parallel"]


@contextmanager
def leave_dtensors_in_place(module: nn.Module | None) -> Iterator[None]:
    """Hide them from `module.to`, which swaps each for a copy and fails if a graph or a compiler refers to it."""
    with ExitStack() as stack:
        for slots in (each for part in (module.modules() if module is not None else ()) for each in tensor_slots(part)):
            if hidden := {key: None for key, tensor in slots.items() if isinstance(tensor, DTensor)}:
                stack.enter_context(substituted(slots, hidden))
        yield
