"""The ways to reduce a bucket of gradients over ranks: all-reduce, reduce-scatter, or a DDP communication hook."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.comm import Group, Topology
from lightning_pipe.comm.script_ranks import as_replica
from lightning_pipe.weights.shards import ShardDim, flatten, padded_sizes, shards_in_buffer, unflatten

Totals = Callable[[], list[Tensor]]  # waits for the sums


@dataclass
class Bucket:
    """A bucket of gradients that are reduced together, with their weights and its index among the step's buckets."""

    weights: list[Tensor]
    gradients: list[Tensor]
    position: int
    is_last: bool


class AllReduce:
    """A gradient reduction in which every rank gets the whole sum or mean. `wire` is a narrower dtype to send in."""

    may_start_early = True
    keeps_sparse = True

    def __init__(self, group: Group, wire: torch.dtype | None = None, averages: bool = False) -> None:
        self.group, self._wire, self._averages = group, wire, averages

    def start(self, bucket: Bucket) -> Totals:
        flat = self._compressed(flatten(bucket.gradients))
        pending = self.group.all_reduce(flat, async_op=True)

        def totals() -> list[Tensor]:
            pending.wait()
            return unflatten(flat, bucket.gradients)

        return totals

    def target(self, weight: Tensor, gradient: Tensor) -> Tensor:
        """The view of a weight's gradient into which the reduced result is copied: for an all-reduce, all of it."""
        return gradient

    def _compressed(self, flat: Tensor) -> Tensor:
        flat = flat.div_(self.group.size) if self._averages else flat
        is_wider = self._wire is not None and flat.is_floating_point() and flat.itemsize > self._wire.itemsize
        return flat.to(self._wire) if is_wider else flat


class ReduceScatter(AllReduce):
    """A gradient reduction in which each rank gets the mean of its own shard only.

    `cuts` gives the dimension along which each weight is sharded, by the weight's id.
    """

    keeps_sparse = False

    def __init__(self, group: Group, wire: torch.dtype | None, cuts: Mapping[int, ShardDim]) -> None:
        super().__init__(group, wire, averages=True)
        self._cuts = cuts

    def start(self, bucket: Bucket) -> Totals:
        sharded = [(gradient, self._cuts[id(weight)]) for weight, gradient in zip(bucket.weights, bucket.gradients)]
        rows = bucket.gradients[0].new_zeros(self.group.size, sum(padded_sizes(sharded)))
        for rank, row in enumerate(rows):
            for shard, room in shards_in_buffer(row, sharded, rank):
                room.copy_(shard)
        rows = self._compressed(rows)
        own = torch.empty_like(rows[0])
        work = self.group.reduce_scatter(own, rows.view(-1))

        def totals() -> list[Tensor]:
            work.wait()
            return [room for _, room in shards_in_buffer(own, sharded, self.group.rank)]

        return totals

    def target(self, weight: Tensor, gradient: Tensor) -> Tensor:
        return self._cuts[id(weight)].shard(gradient, self.group.rank)


class NoExchange(AllReduce):
    """A gradient reduction that sends nothing: for 1-bit Adam, whose replicas exchange momenta instead."""

    may_start_early = keeps_sparse = False

    def start(self, bucket: Bucket) -> Totals:
        return lambda: bucket.gradients


class Hooked(AllReduce):
    """A gradient reduction through a DDP communication hook, such as PowerSGD, which averages."""

    # Hooks such as PowerSGD keep state for each bucket, and must be told which is the last.
    may_start_early = False

    def __init__(self, topology: Topology, hook: Callable[..., Any], state: Any) -> None:
        super().__init__(group := topology.replicas)
        self._topology = topology
        # To torch's hooks None means all ranks, which would mix the stages.
        if getattr(state, "process_group", False) is None:
            state.process_group = group.process_group
        self._hook, self._state = hook, group.process_group if state is None else state

    def start(self, bucket: Bucket) -> Totals:
        with as_replica(self._topology):
            future = self._hook(self._state, GradBucket(bucket, flatten(bucket.gradients)))
        return lambda: unflatten(future.wait(), bucket.gradients)


class GradBucket:
    """A stand-in for `torch.distributed.GradBucket`, which Python cannot construct, for DDP communication hooks."""

    def __init__(self, bucket: Bucket, flat: Tensor) -> None:
        self._bucket, self._flat = bucket, flat

    def index(self) -> int:
        return self._bucket.position

    def is_last(self) -> bool:
        return self._bucket.is_last

    def buffer(self) -> Tensor:
        return self._flat

    def set_buffer(self, buffer: Tensor) -> None:
        self._flat = buffer

    def gradients(self) -> list[Tensor]:
        return unflatten(self._flat, self._bucket.gradients)

    def parameters(self) -> list[Tensor]:
        return self._bucket.weights
