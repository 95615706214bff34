"""Sends DTensors between stages as their local tensors, since each tensor rank sends to its peer in the next stage."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_pipe.comm import Message, Topology
from lightning_pipe.compat.internals import AsyncCollectiveTensor
from lightning_pipe.errors import PipeError

_DISTRIBUTED = (DTensor, AsyncCollectiveTensor)


class _Sharded(NamedTuple):
    """The header of a message with DTensors: the original header, and how to rebuild each from its local tensor."""

    header: Any
    layouts: dict[int, tuple[Any, ...]]


def to_wire(message: Message) -> Message:
    header, tensors = message
    if {*map(type, tensors)} <= {Tensor} or not any(isinstance(each, _DISTRIBUTED) for each in tensors):
        return message
    layouts = {index: _layout(tensor) for index, tensor in enumerate(tensors) if isinstance(tensor, DTensor)}
    return Message(_Sharded(header, layouts), [_local(tensor) for tensor in tensors])


def from_wire(message: Message, topology: Topology) -> Message:
    if not isinstance(message[0], _Sharded):
        return message
    (header, layouts), tensors = message[0], list(message[1])
    for index, (dimensions, placements, shape, stride) in layouts.items():
        mesh = topology.mesh[dimensions]
        tensors[index] = DTensor.from_local(tensors[index], mesh, placements, shape=shape, stride=stride)
    return Message(header, tensors)


def whole(tensor: Tensor) -> Tensor:
    """A plain tensor with all of a tensor's data. A DTensor is gathered, which is collective over its mesh."""
    return _local(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)


def _layout(tensor: DTensor) -> tuple[Any, ...]:
    dimensions = tensor.device_mesh.mesh_dim_names
    if not dimensions or not {*dimensions} <= {"data_parallel", "tensor_parallel"}:
        raise PipeError(
            f"A DTensor on {tensor.device_mesh} cannot go to another pipeline stage. Parallelise the module on "
            "`self.device_mesh['tensor_parallel']`."
        )
    return dimensions, tensor.placements, tensor.shape, tensor.stride()


def _local(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        tensor = tensor.to_local().detach()
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor
