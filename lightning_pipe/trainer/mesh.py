"""Support for DTensor weights under tensor parallelism: `module.device_mesh`, optimizers and `module.to`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_pipe.comm import Topology
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.internals import tensor_slots
from lightning_pipe.compat.lightning import LightningModule
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.weights.tensor.division import successor
from lightning_pipe.weights.tensor.layers import substituted


def expose_mesh(module: LightningModule, topology: Topology) -> None:
    """Set `module.device_mesh`, as `ModelParallelStrategy` does, to the replicas and tensor ranks of this stage."""
    internals.set_device_mesh(module, topology.mesh["data_parallel", "tensor_parallel"])


def follow_replaced_weights(optimizers: Iterable[Optimizer]) -> None:
    """Point optimizers at the new parameters that replaced theirs when weights were divided among tensor ranks.

    It is for optimizers that were built before that, as LightningCLI builds them.
    """
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if any(successor(each) is not each and optimizer.state.get(each) for each in group["params"]):
                raise PipeConfigError(
                    f"The {type(optimizer).__name__} has state for weights that have since been divided among tensor "
                    "ranks. Build it in configure_optimizers."
                )
            group["params"][:] = map(successor, group["params"])


@contextmanager
def leave_dtensors_in_place(module: nn.Module | None) -> Iterator[None]:
    """A context that hides a module's DTensors from `module.to`.

    That swaps each tensor in place, which fails if an autograd graph or compiled code still refers to it.
    """
    with ExitStack() as stack:
        for slots in (each for part in (module.modules() if module is not None else ()) for each in tensor_slots(part)):
            if hidden := {key: None for key, tensor in slots.items() if isinstance(tensor, DTensor)}:
                stack.enter_context(substituted(slots, hidden))
        yield
