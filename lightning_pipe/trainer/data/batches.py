"""Keeps the batch equal on all ranks of a replica, even if a hook such as `on_after_batch_transfer` changes it."""

import io
import pickle
import zlib
from collections.abc import Collection, Iterator
from operator import or_
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.comm import Topology
from lightning_pipe.comm.codec import as_bytes
from lightning_pipe.comm.script_ranks import from_first_rank
from lightning_pipe.tree import fields_of, leaves, rebuild
from lightning_pipe.weights.digests import checksum

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_START_HOOKS = {
    "training_step": "on_train_batch_start",
    "validation_step": "on_validation_batch_start",
    "test_step": "on_test_batch_start",
    "predict_step": "on_predict_batch_start",
}
_WHAT = "the batch that the hooks have left"


def agreed_batch(batch: Any, step: str, overridden: Collection[str], topology: Topology) -> Any:
    """Give all ranks of a replica the first rank's batch, if an overridden hook may have changed it.

    Each rank runs such a hook on its own copy, perhaps with a generator that has no seed, or only if it is rank 0.
    Collective over the replica in that case.
    """
    is_touched = any(hook in overridden for hook in (*TRANSFER_HOOKS, _START_HOOKS[step]))
    if not is_touched or topology.replicas.size == topology.world.size or isinstance(batch, Iterator):
        return batch
    on_device: list[Tensor] = []
    digests = {tuple(_digest(leaf, on_device) for leaf in leaves(batch))}
    for group in (topology.pipeline, topology.tensor):
        digests = group.reduce_object(digests, or_, what=_WHAT) if group.size > 1 else digests
    if len(digests) == 1:
        _copy_from_first_rank(on_device, topology)
        return batch
    first = from_first_rank(batch, topology, _WHAT)
    return batch if topology.pipeline.rank == topology.tensor.rank == 0 else _updated(batch, first)


def _copy_from_first_rank(tensors: list[Tensor], topology: Topology) -> None:
    """Overwrite a batch's GPU tensors with those of the replica's first rank, in case a hook has made them differ.

    They are always broadcast, since checking whether they differ would make the host wait for the GPU.
    """
    for group in (each for each in (topology.tensor, topology.pipeline) if each.size > 1):
        for tensor in tensors:
            group.broadcast(as_bytes(dense := tensor.data.contiguous()))
            if group.rank and not tensor.is_contiguous():
                tensor.data.copy_(dense)


def _updated(own: Any, first: Any) -> Any:
    """Return the first rank's batch, `first`, and copy it into this rank's batch, `own`, in place where possible.

    Lightning still holds `own`, and passes it to hooks such as `on_train_batch_end`.
    """
    if type(own) is type(first) is dict:
        own.clear()
        own.update(first)
    elif type(own) is type(first) is list:
        own[:] = first
    elif type(own) is type(first) and (fields := fields_of(first)) and fields.keys() == (fields_of(own) or {}).keys():
        return rebuild(first, {key: _updated(each, fields[key]) for key, each in (fields_of(own) or {}).items()})
    elif type(own) is type(first) is Tensor and own.dtype == first.dtype and own.layout is first.layout:
        if not own.is_nested and not own.requires_grad:
            own.data = first.to(own.device)
        return first
    else:
        return first
    return own


class _Summarizer(pickle.Pickler):
    """A pickler for comparing batches between ranks, which writes a checksum for each CPU tensor instead of its data.

    Dense GPU tensors are only listed in `on_device`, since reading them would need a sync.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.on_device: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        is_dense = value.layout is torch.strided and not value.is_nested and 0 not in value.stride()
        if is_dense and value.numel() and value.device.type not in ("cpu", "meta"):
            self.on_device.append(value)
            return tuple(value.shape), str(value.dtype)
        parts = value.unbind() if value.is_nested else [value]
        return [(tuple(part.shape), str(part.dtype), checksum(part)) for part in parts]


def _digest(leaf: Any, on_device: list[Tensor]) -> int | str:
    """A checksum of one item of a batch, to compare between ranks, or its class's name if it cannot be pickled.

    The data of its GPU tensors is left out, and they are appended to `on_device`.
    """
    summarizer = _Summarizer(buffer := io.BytesIO())
    try:
        summarizer.dump(leaf)
    except (pickle.PicklingError, TypeError, AttributeError):
        return type(leaf).__name__
    on_device += summarizer.on_device
    return zlib.crc32(buffer.getbuffer())
