"""Makes sure that each replica reads its own share of the data."""

import copy
import hashlib
import io
import pickle
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_pipe.errors import PipeConfigError


def sampler_shard(loader: object) -> tuple[int, int] | None:
    """The `num_replicas` and `rank` of the loader's DistributedSampler, if it has one."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    for sampler in (getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)):
        if isinstance(sampler, DistributedSampler):
            return sampler.num_replicas, sampler.rank
    return None


def check_sampler_shards(shards: list[tuple[int, int] | None]) -> None:
    """Raise unless the samplers of the replicas' readers cover the data once between them."""
    expected = {(len(shards), rank) for rank in range(len(shards))}
    if any(shards) and set(shards) != expected:
        found = ", ".join(f"num_replicas={shard[0]} and rank={shard[1]}" if shard else "none" for shard in shards)
        raise PipeConfigError(
            f"The loader's DistributedSampler does not fit the {len(shards)} data-parallel replica(s), which have: "
            f"{found}. All stages of a pipeline read the same shard, so samples would be skipped or repeated. Build it "
            "as `DistributedSampler(dataset, **trainer.distributed_sampler_kwargs)`, or leave it to the Trainer."
        )


def common_length(lengths: list[int | None]) -> int | None:
    if len(set(lengths)) > 1:
        raise PipeConfigError(
            f"The replicas' loaders have different numbers of batches, {lengths}, so some would wait for the others "
            "forever. Give every replica as many batches, by padding or dropping the last ones."
        )
    return lengths[0]


def is_stream(loader: object) -> bool:
    """Whether the Trainer has no sampler to shard this loader by."""
    if isinstance(loader, DataLoader):
        return isinstance(loader.dataset, IterableDataset)
    return sampler_shard(loader) is None


class _ContentPickler(pickle.Pickler):
    """A pickler that writes a tensor's values. A plain pickle of one holds the address of its storage."""

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        parts = value.unbind() if value.is_nested else [value.to_dense()]
        flat = [part.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format) for part in parts]
        return [tuple(part.shape) for part in parts], [part.view(torch.uint8).numpy().tobytes() for part in flat]


def fingerprint(batch: Any) -> bytes:
    """A digest that is equal in two processes if their batches are."""
    buffer = io.BytesIO()
    _ContentPickler(buffer).dump(batch)
    return hashlib.sha256(buffer.getbuffer()).digest()


def deal(batches: Iterator[Any], replicas: int, rank: int, *, pad: bool) -> Iterator[Any]:
    """Shard a stream round-robin: yield every `replicas`-th batch. `pad` fills a short last round from the start.

    Whole rounds are read, so that a stateful loader is at the same place on every replica.
    """
    opening: list[Any] = []
    while group := list(islice(batches, replicas)):
        if pad and not opening:
            opening = copy.deepcopy(group[:rank])  # the loader's consumer may write to a batch
        if rank < len(group):
            yield group[rank]
        elif pad:
            yield opening[(rank - len(group)) % len(opening)]
        if len(group) < replicas:
            return  # some iterators start over when asked again


def dealt_length(length: int, replicas: int, rank: int, *, pad: bool) -> int:
    return len(range(0 if pad else rank, length, replicas))
