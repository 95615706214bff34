"""Detects and repairs loaders that the script has sharded over all processes instead of over the replicas.

Only one rank of each replica reads its loader, so the shards of the other ranks would never be trained on.
"""

import heapq
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise, permutations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler

from lightning_pipe import randomness
from lightning_pipe.comm import Topology
from lightning_pipe.comm.script_ranks import script_ranks
from lightning_pipe.compat.lightning import CombinedLoader, every, rank_zero_warn
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.trainer.data import sharding
from lightning_pipe.trainer.data import state as data_state
from lightning_pipe.trainer.lifecycle.world import with_fallback_to_replica

MOST_RECORDS = 8192  # of a sequence, that are compared between ranks
_SAMPLE = 16
_REMEDY = (
    "Before a run, torch.distributed and the launcher's variables count processes. Shard in `setup` or later, by "
    "`trainer.world_size` or `trainer.distributed_sampler_kwargs`."
)


def build_for_replicas(build: Callable[[], Any], topology: Topology, *, adds_samplers: bool) -> Any:
    """Call `build`, such as `train_dataloader`, and make sure that its loaders are not sharded over all processes.

    If they are, fix their samplers, or else build them again with the replica's number as the rank. Collective.
    """
    if topology.replicas.size == topology.world.size:
        return build()
    generators = randomness.torch_state(topology.device), randomness.host_state()
    loaders, ranks = with_fallback_to_replica(topology, build), script_ranks(topology)
    if _find_shard(loaders, topology, adds_samplers) is None:
        return loaders
    _fit_samplers(loaders, topology)
    if _find_shard(loaders, topology, adds_samplers) is None:
        return loaders
    del loaders
    randomness.set_torch_state(generators[0], topology.device)
    randomness.set_host_state(generators[1])
    with ranks.showing(ranks.replica, is_delegate=False):
        loaders = build()
    # If a hook has sharded by the Trainer's world size, the rank that reads has its replica's shard.
    if (shard := _find_shard(loaders, topology, adds_samplers)) is not None and not ranks.has_hook_asked:
        facts = f"`{shard.name}` differs between the ranks of a pipeline, of which only the first reads the loader."
        if shard.is_certain:
            raise PipeConfigError(f"{facts} It is a shard, so the others' records would never be seen. {_REMEDY}")
        rank_zero_warn(f"{facts} That is fine if it is random, but not if it is a shard. {_REMEDY}")
    return loaders


def _flattened(loaders: Any) -> list[Any]:
    combined = loaders if isinstance(loaders, every(CombinedLoader)) else CombinedLoader(loaders)
    return [getattr(each, "__wrapped__", each) for each in combined.flattened]


def _fit_samplers(loaders: Any, topology: Topology) -> None:
    """Change each `DistributedSampler` that shards over all processes to shard over the replicas, in place.

    Customized samplers and batch samplers are left alone, since they may have kept values from the old sharding.
    """
    size, rank = topology.replicas.size, topology.replicas.rank
    for loader in _flattened(loaders):
        batch_sampler = getattr(loader, "batch_sampler", None)
        sampler = getattr(loader if batch_sampler is None else batch_sampler, "sampler", None)
        if (
            isinstance(sampler, DistributedSampler)
            and type(sampler).__init__ is DistributedSampler.__init__
            and (batch_sampler is None or type(batch_sampler) is BatchSampler)
            and (sampler.num_replicas, sampler.rank) == (topology.world.size, topology.world.rank)
        ):
            fitted: DistributedSampler = DistributedSampler(
                sampler.dataset, size, rank, sampler.shuffle, sampler.seed, sampler.drop_last
            )
            vars(sampler).update(vars(fitted), epoch=sampler.epoch)


class _ShardSign(NamedTuple):
    """A sign that a loader is sharded by process: the attribute that differs between ranks, and whether it is proof."""

    name: str
    is_certain: bool


class _Numbers(NamedTuple):
    """The integer attributes of a dataset or sampler, to compare between two ranks for signs of sharding by rank."""

    named: dict[Any, int]

    def compare(self, first: "_Numbers", rank: int, size: int) -> bool | None:
        """Whether a dataset's or sampler's integer attributes on process `rank` of `size` show sharding by process.

        `first` has the same attributes on rank 0. True if two look like `(rank, world_size)` or a shard's `(start,
        stop)`; False, for a weak hint, if one is just 0 on rank 0 and positive here; None if there is no hint.
        """
        pairs = [(first.named[name], own) for name, own in self.named.items() if name in first.named]
        for (start, own_start), (other, own_other) in permutations(pairs, 2):
            if start == 0 < own_start:
                is_rank_and_size = own_start == rank and other == own_other == size
                is_later_interval = own_other > other > 1 and abs(own_start - rank * other) <= rank
                if is_rank_and_size or is_later_interval:
                    return True
        return False if any(start == 0 < own for start, own in pairs) else None


class _Records(NamedTuple):
    """A fingerprint of a dataset's items on one rank: a few of them, chosen regardless of their order.

    If two ranks' fingerprints have no item in common, the dataset may be sharded by process.
    """

    sample: frozenset[Any]
    is_no_accident: bool  # whether chance is ruled out, if another rank has none of these
    seed: str | None = None  # or else, if they have this in common

    def compare(self, first: "_Records", rank: int, size: int) -> bool | None:
        if self.sample & first.sample:
            return None
        return (self.is_no_accident and first.is_no_accident) or (self.seed is not None and self.seed == first.seed)


def _find_shard(loaders: Any, topology: Topology, adds_samplers: bool) -> _ShardSign | None:
    """Look for a sign that loaders are sharded by process, by comparing their attributes on two ranks of a replica."""
    world, peer = topology.world, 1 if topology.tensor.size > 1 else topology.replicas.size
    traits: dict[Any, Any] = {}
    for index, loader in enumerate(_flattened(loaders)) if world.rank in (0, peer) else ():
        traits |= {(index, path, type(trait)): trait for path, trait in _traits(loader, adds_samplers)}
    first, shards = world.broadcast_object(traits, what="a check of the loaders"), []
    for key, trait in traits.items() if world.rank == peer else ():
        if key in first and (is_certain := trait.compare(first[key], peer, world.size)) is not None:
            shards.append(_ShardSign(data_state.describe(key[1]), is_certain))
    worst = max(shards, key=lambda shard: shard.is_certain, default=None)
    return world.broadcast_object(worst, peer, what="a check of the loaders")


def _traits(loader: Any, adds_samplers: bool) -> Iterator[tuple[data_state.Path, _Numbers | _Records]]:
    is_stream = sharding.is_stream(loader)
    found = dict(data_state.objects_of(loader))
    for path, value in found.items():
        if path[:1] in (("collate_fn",), ("worker_init_fn",)) or _is_in_a_record(path, found):
            continue
        named = value if isinstance(value, dict) else data_state.attributes(value)
        if isinstance(value, tuple):
            named = dict(enumerate(value[:_SAMPLE]))
        if numbers := {name: each for name, each in islice((named or {}).items(), 100) if type(each) is int}:
            yield path, _Numbers({name: each for name, each in numbers.items() if isinstance(name, (str, int))})
        if not _is_sequence(value):
            continue
        if (steps := _even_steps(value)) is not None:
            yield path, _Records(frozenset(steps), True)
        elif is_stream or not adds_samplers:  # or the script counts on the Trainer to shard
            sample = frozenset(heapq.nsmallest(_SAMPLE, {repr(_summary(item)) for item in value[:MOST_RECORDS]}))
            is_telling = is_stream and len(value) <= MOST_RECORDS
            are_names = isinstance(value[0], (str, os.PathLike))
            seed = os.environ.get("PL_GLOBAL_SEED") if is_telling else None
            yield path, _Records(sample, is_telling and are_names, seed)


def _is_in_a_record(path: data_state.Path, found: dict[data_state.Path, Any]) -> bool:
    """Whether the value at `path` in a loader is inside a data sample, as in `dataset.rows[3]["id"]`.

    Such values are skipped in the search for signs of sharding by rank. `found` maps paths to the loader's objects.
    """
    while path and isinstance(parent := found[path := path[:-1]], (list, tuple, dict)):
        if isinstance(parent, list):
            return True
    return False


def _is_sequence(value: Any) -> bool:
    if type(value) is Tensor and not (value.is_cpu and value.layout is torch.strided and not value.is_nested):
        return False
    if type(value) is Tensor or isinstance(value, np.ndarray):
        return value.ndim > 0 and len(value) > 0
    return isinstance(value, (list, tuple, range)) and bool(value)


def _even_steps(values: Any) -> Sequence[int] | None:
    """A sequence's first few values if they are evenly spaced integers, like a shard's indices `1, 5, 9`, or None."""
    head = values[:_SAMPLE]
    if isinstance(head, range):
        return head
    if isinstance(head, (Tensor, np.ndarray)):
        head = head.tolist() if head.ndim == 1 else ()
    if len(head) < 4 or any(type(item) is not int for item in head):
        return None
    return head if {after - before for before, after in pairwise(head)} == {head[1] - head[0] or None} else None


def _summary(record: Any, depth: int = 3) -> Any:
    """A short summary of a dataset's record to compare between ranks, without memory addresses or directories."""
    if isinstance(record, (str, os.PathLike)):
        return os.path.basename(record)[:200] or os.fspath(record)[:200]
    if isinstance(record, (int, float, np.number)):
        return record
    if isinstance(record, (Tensor, np.ndarray)):
        is_readable = record.ndim == 0 or _is_sequence(record)
        return record.reshape(-1)[:_SAMPLE].tolist() if is_readable and not getattr(record, "is_meta", False) else None
    if not isinstance(record, (list, tuple)):
        record = (record if isinstance(record, dict) else data_state.attributes(record) or {}).values()
    return [_summary(each, depth - 1) for each in islice(record, _SAMPLE)] if depth else None
