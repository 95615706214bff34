"""Makes sure that each replica reads its own shard of the data: checks samplers, and shards iterable datasets."""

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
    """Raise unless the replicas' `DistributedSampler`s, given as `(num_replicas, rank)`, cover the data just once."""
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
    """Whether a loader is a plain iterable or has an `IterableDataset`, so Lightning cannot shard it by a sampler."""
    if isinstance(loader, DataLoader):
        return isinstance(loader.dataset, IterableDataset)
    return sampler_shard(loader) is None


class _ContentPickler(pickle.Pickler):
    """A pickler that writes equal bytes for equal tensors, to hash batches and compare them between processes.

    A plain pickle of a tensor holds the address of its storage.
    """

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


def round_robin(batches: Iterator[Any], replicas: int, rank: int, *, pad: bool) -> Iterator[Any]:
    """Shard an iterable among replicas: of every `replicas` batches, yield the one at index `rank`.

    With `pad`, a short last group is filled from the first batches. Every replica reads whole groups, so that a
    resumable loader has the same position on all.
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


def round_robin_length(length: int, replicas: int, rank: int, *, pad: bool) -> int:
    return len(range(0 if pad else rank, length, replicas))
