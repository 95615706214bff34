"""Every rank runs the step, so all must agree on each pass: on its graph, and on the constants in it."""

import zlib
from collections.abc import Collection
from enum import IntEnum
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lightning_pipe.capture.pending import compact
from lightning_pipe.comm import Topology
from lightning_pipe.comm.codec import as_bytes
from lightning_pipe.compat import internals
from lightning_pipe.graph.ir import Value, digest
from lightning_pipe.graph.job import Job

_LARGEST_COMPARED_BATCH = 1 << 20  # bytes. A larger tensor of the batch is believed to be as its reader sent it.


class Purpose(IntEnum):
    """Why a rank has paused its step to exchange requests with the others, such as to read a value or run backward."""

    READ = 0
    BACKWARD = 1
    UPDATE = 2
    END = 3
    PROBE = 4
    COLLECTIVE = 5
    GRADIENTS = 6


class Request(NamedTuple):
    purpose: Purpose
    digest: int = 0
    constants: int = 0  # a checksum
    is_compiled: bool = True
    may_wait: bool = False  # to share a schedule with later steps


def gather(topology: Topology, own: Any) -> list[Any]:
    """All-gather an object from all ranks of a replica, in the same order on each."""
    found = topology.pipeline.all_gather_object(own, what="the step's graph")
    return found if topology.tensor.size == 1 else topology.tensor.reduce_object(found, add, what="the step's graph")


class Constants:
    """Makes a job's constants, such as masks and seeds, equal on a replica's ranks by copying the first rank's.

    They may differ, as when a generator has no seed. CPU tensors are compared by checksum. GPU tensors, except the
    batch's, are always sent, since a comparison would wait for the GPU.
    """

    def __init__(self, job: Job, batch: Collection[UntypedStorage]) -> None:
        self._nodes = [node for node in job.nodes if node.numbers or node.form.is_random]
        dense = [each for each in job.constants if each.spec.strides is not None and not each.grad and each.spec.nbytes]
        dense = [each for each in dense if internals.has_memory(data_of(each))]
        self._on_host, self._on_device = [], []
        for each in dense:
            is_read = data_of(each).untyped_storage() in batch
            if each.spec.device.type == "cpu" and not (is_read and each.spec.nbytes > _LARGEST_COMPARED_BATCH):
                self._on_host.append(each)
            elif not is_read:
                self._on_device.append(each)

    def checksum(self) -> int:
        return digest((*map(checksum, self._on_host), *[(node.numbers, node.seed) for node in self._nodes]))

    def broadcast(self, topology: Topology, differ: bool) -> None:
        """Broadcast the first rank's constants: those on a GPU always, and the others if their checksums `differ`.

        Collective over the replica's ranks.
        """
        for group in (each for each in (topology.tensor, topology.pipeline) if each.size > 1):
            if differ:
                own = [data_of(each) for each in self._on_host], [(node.numbers, node.seed) for node in self._nodes]
                tensors, details = group.broadcast_object(own, what="the step's constants")
                for value, tensor in zip(self._on_host, tensors):
                    value.data = tensor
                for node, (numbers, seed) in zip(self._nodes, details):
                    node.numbers, node.seed = numbers, seed
            for value in self._on_device:
                data = compact(data_of(value))
                data = torch.empty_like(data) if group.rank else data
                group.broadcast(data)
                value.data = data.expand(value.spec.shape)


def data_of(value: Value) -> Tensor:
    assert value.data is not None
    return value.data


def checksum(value: Value) -> int:
    data = value.data
    if data is None or value.spec.strides is None or not value.spec.nbytes or not internals.has_memory(data):
        return 0
    with internals.without_overrides():
        return zlib.crc32(as_bytes(compact(data.detach()).resolve_conj().contiguous().cpu()).numpy())  # type: ignore[arg-type]
