"""Chooses the shard of each weight that this rank's optimizer updates and keeps state for, as in ZeRO.

The choice does not depend on the stage, so a weight can move to another stage with the optimizer state that it has.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from lightning_pipe.comm import Topology
from lightning_pipe.options import UpdateOptions
from lightning_pipe.weights.shards import DATA_AXIS, ShardDim, choose_cut, is_a_box, local_of, sharded_axes


@dataclass(frozen=True)
class OptimizerShard:
    """The slice of one weight that this rank's optimizer updates, with the dtype and device in which it does so.

    If the optimizer needs whole weights, one rank updates all of this weight, and `is_here` is false on the others.
    """

    weight: Tensor
    whole: tuple[int, ...]  # its shape, which a resting weight tells only through its class
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype  # in which the optimizer works
    device: torch.device
    has_master: bool
    cut: ShardDim | None  # among the replicas
    index: int  # of this replica's shard along `cut`
    replica: int | None  # the only one that updates the weight
    gatherer: int | None  # the rank of the tensor axis that updates it, whole
    is_here: bool

    def of(self, tensor: Tensor) -> Tensor:
        """This rank's shard of the weight or its gradient, as a view.

        If the optimizer needs a divided weight whole, it is gathered instead, which is collective.
        """
        tensor = tensor.detach()
        if self.gatherer is not None and isinstance(tensor, DTensor):
            return tensor.full_tensor()
        if self.cut is None or DATA_AXIS in sharded_axes(tensor):
            return local_of(tensor)
        return self.cut.shard(local_of(tensor).to_dense(), self.index)

    def empty(self, dtype: torch.dtype) -> Tensor:
        """An uninitialized tensor for this shard's optimizer state, with the shard's shape and strides."""
        if self.cut is None and self.gatherer is None:
            return torch.empty_like(local_of(self.weight), dtype=dtype, device=self.device)
        return torch.empty(self.shape, dtype=dtype, device=self.device)


def choose_shards(
    weights: Sequence[Tensor], topology: Topology, options: UpdateOptions, elementwise: bool
) -> dict[int, OptimizerShard]:
    """Choose what this rank's optimizer updates of each weight that it holds, by the weight's id.

    Unless the optimizer is `elementwise`, weights are not cut: each is given whole to one rank.
    """
    replicas = topology.replicas.size if options.sharding != "none" else 1
    shards = {}
    for weight, owner in _assign_owners(weights, replicas * topology.tensor.size):
        if weight.is_meta:
            continue
        is_gathered = bool(sharded_axes(weight)) and not (elementwise and is_a_box(weight))
        cut = choose_cut(weight, replicas) if elementwise else None
        replica = owner % replicas if replicas > 1 and not elementwise else None
        gatherer = owner // replicas if is_gathered else None
        cuts = [] if is_gathered else _tensor_cuts(weight)
        offsets, shape = [0] * weight.dim(), list(weight.shape)
        for each, rank in [*cuts, (cut, topology.replicas.rank)] if cut else cuts:
            offsets[each.dim], shape[each.dim] = each.bounds(rank)
        has_master = options.master_weights and weight.is_floating_point() and weight.itemsize < 4
        shards[id(weight)] = OptimizerShard(
            weight, tuple(weight.shape), tuple(offsets), tuple(shape), torch.float32 if has_master else weight.dtype,
            torch.device("cpu") if options.offload_optimizer else topology.device, has_master,
            cut, topology.replicas.rank, replica, gatherer,
            replica in (None, topology.replicas.rank) and gatherer in (None, topology.tensor.rank),
        )  # fmt: skip
    return shards


def _assign_owners(weights: Sequence[Tensor], ranks: int) -> Iterator[tuple[Tensor, int]]:
    """Yield each weight with the rank that is to update it, for optimizers that cannot work on slices of a weight.

    Each goes to the one of `ranks` ranks with the fewest elements so far. That balances any run of consecutive weights,
    and so each stage.
    """
    loads = [0] * ranks
    for weight in weights:
        owner = loads.index(min(loads))
        loads[owner] += weight.numel()
        yield weight, owner


def _tensor_cuts(weight: Tensor) -> list[tuple[ShardDim, int]]:
    if not isinstance(weight, DTensor):
        return []
    mesh = weight.device_mesh
    return [
        (ShardDim(each.dim, weight.shape[each.dim], mesh.size(axis)), mesh.get_local_rank(axis))
        for axis, each in enumerate(weight.placements)
        if isinstance(each, Shard)
    ]
