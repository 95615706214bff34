"""Helpers for sharded tensors: DTensors, weights sharded over replicas, and the buckets in which they are sent."""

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
    """A DTensor's local tensor, which shares its memory. Any other tensor is returned as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        local = tensor.to_local()
    return local.wait() if hasattr(local, "wait") else local


def laid_out_like(local: Tensor, template: Tensor) -> Tensor:
    """Wrap a local tensor as a DTensor with the mesh and placements of `template`, if that is a DTensor."""
    if not isinstance(template, DTensor):
        return local
    return DTensor.from_local(
        local, template.device_mesh, template.placements, shape=template.shape, stride=template.stride()
    )


def distributed_like(whole: Tensor, template: Tensor) -> Tensor:
    """Move `whole` to the device of `template`. If that is a DTensor, cut this rank's shard as a DTensor like it.

    Nothing is communicated, so each rank must have `whole`.
    """
    if not isinstance(template, DTensor):
        return whole.to(template.device)
    return distribute_tensor(whole.to(template.device), template.device_mesh, template.placements, src_data_rank=None)


@contextmanager
def converting_divided(module: nn.Module) -> Iterator[None]:
    """A context in which `module.to(dtype)` works on DTensor weights, which torch cannot convert in place.

    Empty stand-ins take their place, and at the end each DTensor is replaced by one of its stand-in's dtype.
    """
    tables = [tensor_slots(part)[0] for part in module.modules()]
    entries = [(table, key, each) for table in tables for key, each in table.items() if isinstance(each, DTensor)]
    for table, key, weight in entries:
        table[key] = nn.Parameter(torch.empty(0, dtype=weight.dtype), False)
    try:
        yield
    finally:
        converted: dict[int, Tensor] = {}
        for table, key, weight in entries:
            if table[key].dtype != weight.dtype and id(weight) not in converted:
                converted[id(weight)] = nn.Parameter(weight.detach().to(table[key].dtype), weight.requires_grad)
            table[key] = converted.get(id(weight), weight)


def sharded_axes(tensor: Tensor) -> set[str]:
    """The mesh axes, of replicas or of tensor ranks, along which the tensor is sharded, if it is a DTensor."""
    if not isinstance(tensor, DTensor):
        return set()
    names = tensor.device_mesh.mesh_dim_names or (TENSOR_AXIS,)
    sharded = (name for name, placement in zip(names, tensor.placements) if not placement.is_replicate())
    return {DATA_AXIS if name == DATA_AXIS else TENSOR_AXIS for name in sharded}


def is_a_box(tensor: Tensor) -> bool:
    """Whether this rank's share of the tensor is one rectangular block, which it is not under a strided placement."""
    return not isinstance(tensor, DTensor) or all(type(each) in (Shard, Replicate) for each in tensor.placements)


def box_of(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes))]


class ShardDim(NamedTuple):
    """How a tensor is sharded: along `dim`, of this `length`, over so many `ranks`, as by DTensor's `Shard`."""

    dim: int
    length: int
    ranks: int

    def bounds(self, rank: int) -> tuple[int, int]:
        """The start and the length of a rank's shard along the dimension. Rank 0 has the longest."""
        size = -(-self.length // self.ranks)
        start = min(rank * size, self.length)
        return start, min(size, self.length - start)

    def shard(self, tensor: Tensor, rank: int) -> Tensor:
        return tensor.narrow(self.dim, *self.bounds(rank))


def choose_cut(weight: Tensor, replicas: int) -> ShardDim | None:
    """How to shard a weight over replicas: along its first undivided dimension that leaves no replica's shard empty.

    None if there is no such dimension or only one replica, or the weight is sparse or has a strided placement.
    """
    if replicas == 1 or weight.layout is not torch.strided or not is_a_box(weight):
        return None
    placements = weight.placements if isinstance(weight, DTensor) else ()
    taken = {each.dim for each in placements if isinstance(each, Shard)}
    cuts = [ShardDim(dim, length, replicas) for dim, length in enumerate(weight.shape) if dim not in taken]
    return next((cut for cut in cuts if cut.bounds(replicas - 1)[1]), None)


def buckets_of(items: Iterable[T], measure: Callable[[T], tuple[torch.dtype, int]]) -> Iterator[list[T]]:
    """Group items into buckets of one dtype and about `BUCKET_BYTES`, each for one collective.

    `measure` gives an item's dtype and number of elements.
    """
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


def padded_sizes(tensors: Sequence[tuple[Tensor, ShardDim]]) -> list[int]:
    """The number of elements in each tensor's largest shard, to which all ranks pad theirs in a collective's buffer."""
    return [cut.shard(tensor, 0).numel() for tensor, cut in tensors]


def shards_in_buffer(
    flat: Tensor, tensors: Sequence[tuple[Tensor, ShardDim]], rank: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each tensor, yield `rank`'s shard of it, and the slot for that shard in a collective's buffer, `flat`.

    Nothing is copied. `tensors` pairs each full-sized tensor with how it is sharded.
    """
    for (tensor, cut), view in zip(tensors, flat.split(padded_sizes(tensors))):
        shard = cut.shard(tensor, rank)
        yield shard, view[: shard.numel()].view(shard.shape)


@torch.no_grad()
def all_gather_in_place(tensors: Iterable[tuple[Tensor, ShardDim]], group: Group) -> None:
    """Complete full-sized tensors, of which only this rank's shard is up to date, with the other ranks' shards."""
    for bucket in buckets_of(tensors, lambda pair: (pair[0].dtype, pair[0].numel())):
        own = bucket[0][0].new_empty(sum(padded_sizes(bucket)))
        for shard, view in shards_in_buffer(own, bucket, group.rank):
            view.copy_(shard)
        for rank, flat in enumerate(group.all_gather(own)):
            for shard, view in shards_in_buffer(flat, bucket, rank) if rank != group.rank else ():
                shard.copy_(view)


@torch.no_grad()
def copy_from(source: int, tensors: Iterable[Tensor], group: Group) -> None:
    """Broadcast the tensors in place from rank `source` of the group, in buckets. Collective."""
    for bucket in buckets(tensors):
        flat = flatten(bucket)
        group.broadcast(flat, source)
        for tensor, value in zip(bucket, unflatten(flat, bucket)) if group.rank != source else ():
            tensor.copy_(value)
