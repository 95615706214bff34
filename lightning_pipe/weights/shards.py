"""The part of a tensor that one rank has: of a DTensor, and of a tensor that is cut among the replicas."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from lightning_pipe.comm import Group
from lightning_pipe.comm.topology import DIMENSIONS
from lightning_pipe.compat.internals import tensor_slots

T = TypeVar("T")
BUCKET_BYTES = 25 << 20
RESTING_SHARD = "resting_shard"  # the attribute with the DTensor of a weight that is cut among the replicas
_, DATA_AXIS, TENSOR_AXIS = DIMENSIONS


def local_of(tensor: Tensor) -> Tensor:
    """This rank's elements. Writing to them changes the tensor."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        local = tensor.to_local()
    return local.wait() if hasattr(local, "wait") else local


def laid_out_like(local: Tensor, model: Tensor) -> Tensor:
    """Wrap local elements as a DTensor with the layout of `model`, or return them as they are if that is plain."""
    if not isinstance(model, DTensor):
        return local
    return DTensor.from_local(local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride())


def distributed_like(whole: Tensor, model: Tensor) -> Tensor:
    """Lay a whole tensor out like `model`: move it to that device, and keep only this rank's shard of a DTensor."""
    if not isinstance(model, DTensor):
        return whole.to(model.device)
    return distribute_tensor(whole.to(model.device), model.device_mesh, model.placements, src_data_rank=None)


@contextmanager
def converting_divided(module: nn.Module) -> Iterator[None]:
    """A context for converting a module's dtype that replaces its DTensors, which torch could not swap in place."""
    tables = [tensor_slots(part)[0] for part in module.modules()]
    places = [(table, key, each) for table in tables for key, each in table.items() if isinstance(each, DTensor)]
    for table, key, weight in places:
        table[key] = nn.Parameter(torch.empty(0, dtype=weight.dtype), False)
    try:
        yield
    finally:
        converted: dict[int, Tensor] = {}
        for table, key, weight in places:
            if table[key].dtype != weight.dtype and id(weight) not in converted:
                converted[id(weight)] = nn.Parameter(weight.detach().to(table[key].dtype), weight.requires_grad)
            table[key] = converted.get(id(weight), weight)


def sharded_axes(tensor: Tensor) -> set[str]:
    """The axes along which ranks have different elements."""
    if not isinstance(tensor, DTensor):
        return set()
    names = tensor.device_mesh.mesh_dim_names or (TENSOR_AXIS,)
    sharded = (name for name, placement in zip(names, tensor.placements) if not placement.is_replicate())
    return {DATA_AXIS if name == DATA_AXIS else TENSOR_AXIS for name in sharded}


def is_a_box(tensor: Tensor) -> bool:
    """Whether this rank's elements are one block of the whole, and not strided."""
    return not isinstance(tensor, DTensor) or all(type(each) in (Shard, Replicate) for each in tensor.placements)


def box_of(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes))]


class ShardDim(NamedTuple):
    """A sharded dimension: its index, its length, and the number of pieces, cut as DTensor's `Shard` does."""

    dim: int
    length: int
    pieces: int

    def bounds(self, rank: int) -> tuple[int, int]:
        """The start and the length of a rank's piece. The first is the longest."""
        size = -(-self.length // self.pieces)
        start = min(rank * size, self.length)
        return start, min(size, self.length - start)

    def piece(self, tensor: Tensor, rank: int) -> Tensor:
        return tensor.narrow(self.dim, *self.bounds(rank))


def choose_cut(weight: Tensor, replicas: int) -> ShardDim | None:
    """The dimension to shard over replicas: the first that the tensor axis leaves whole and that is long enough."""
    if replicas == 1 or weight.layout is not torch.strided or not is_a_box(weight):
        return None
    placements = weight.placements if isinstance(weight, DTensor) else ()
    taken = {each.dim for each in placements if isinstance(each, Shard)}
    cuts = [ShardDim(dim, length, replicas) for dim, length in enumerate(weight.shape) if dim not in taken]
    return next((cut for cut in cuts if cut.bounds(replicas - 1)[1]), None)


def buckets_of(items: Iterable[T], measure: Callable[[T], tuple[torch.dtype, int]]) -> Iterator[list[T]]:
    """Group items into buckets of one dtype, each large enough for a message. `measure` gives a dtype and elements."""
    filling: dict[torch.dtype, tuple[list[T], int]] = {}
    for item in items:
        dtype, elements = measure(item)
        bucket, size = filling.pop(dtype, ([], 0))
        bucket.append(item)
        if (size := size + elements * dtype.itemsize) >= BUCKET_BYTES:
            yield bucket
        else:
            filling[dtype] = bucket, size
    for bucket, _ in filling.values():
        yield bucket


def buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    return buckets_of(tensors, lambda tensor: (tensor.dtype, tensor.numel()))


def flatten(bucket: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in bucket])


def unflatten(flat: Tensor, bucket: Sequence[Tensor]) -> list[Tensor]:
    return [part.view(tensor.shape) for tensor, part in zip(bucket, flat.split([each.numel() for each in bucket]))]


def room_for(pieces: Sequence[tuple[Tensor, ShardDim]]) -> list[int]:
    """The number of elements in each tensor's largest shard, to which all ranks pad theirs in a message."""
    return [cut.piece(tensor, 0).numel() for tensor, cut in pieces]


def slots(flat: Tensor, pieces: Sequence[tuple[Tensor, ShardDim]], rank: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield a rank's shard of each tensor, with the view of the flat message buffer where it belongs."""
    for (tensor, cut), slot in zip(pieces, flat.split(room_for(pieces))):
        piece = cut.piece(tensor, rank)
        yield piece, slot[: piece.numel()].view(piece.shape)


@torch.no_grad()
def fill_in_pieces(tensors: Iterable[tuple[Tensor, ShardDim]], group: Group) -> None:
    """All-gather in place: each rank has its own piece of each tensor, and gets those of the others."""
    for bucket in buckets_of(tensors, lambda pair: (pair[0].dtype, pair[0].numel())):
        own = bucket[0][0].new_empty(sum(room_for(bucket)))
        for piece, slot in slots(own, bucket, group.rank):
            slot.copy_(piece)
        for rank, flat in enumerate(group.all_gather(own)):
            for piece, slot in slots(flat, bucket, rank) if rank != group.rank else ():
                piece.copy_(slot)


@torch.no_grad()
def copy_from(source: int, tensors: Iterable[Tensor], group: Group) -> None:
    """Overwrite the tensors with those of one rank."""
    for bucket in buckets(tensors):
        flat = flatten(bucket)
        group.broadcast(flat, source)
        for tensor, value in zip(bucket, unflatten(flat, bucket)) if group.rank != source else ():
            tensor.copy_(value)
