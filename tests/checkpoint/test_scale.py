"""What a save costs in messages and in host memory."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from lightning_pipe.checkpoint import snapshots
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.shares import LocalShard
from lightning_pipe.checkpoint.writer import Save
from tests.checkpoint.models import assert_same
from tests.checkpoint.test_storage import load, with_both_writers


class Counting:
    """A rank that is a thread."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.slots, self.barrier, self.received = rank, slots, barrier, 0

    def gather_object(self, obj, what):
        return self._exchange(obj, [] if self.rank else range(len(self.slots))) or None

    def broadcast_object(self, obj, what):
        return self._exchange(obj, [0])[0]

    def _exchange(self, obj, sources):
        self.slots[self.rank] = pickle.dumps(obj)
        self.barrier.wait()
        messages = [self.slots[source] for source in sources]
        self.barrier.wait()
        self.received += sum(map(len, messages))
        return list(map(pickle.loads, messages))


def bytes_of_a_save(size, path, writer):
    """Replicas that share out one tensor, and all have another."""
    slots, barrier = [None] * size, threading.Barrier(size, timeout=60)

    def save(rank):
        part = LocalShard(torch.tensor([rank]), (size,), (rank,))
        ranks = Counting(rank, slots, barrier)
        Save({"state_dict": {"same": torch.ones(3)}, "shared": part}, writer(Location.of(path), {}), ranks).write(ranks)
        return ranks.received

    with ThreadPoolExecutor(size) as threads, mock.patch("os.fsync"):
        received = sum(threads.map(save, range(size)))
    assert_same(load(path)["shared"], torch.arange(size))
    return received


@with_both_writers
def test_the_bytes_between_ranks_grow_no_faster_than_the_ranks(tmp_path, writer):
    few, many = (bytes_of_a_save(size, tmp_path / "a", writer) for size in (4, 64))
    assert many / 64 < 1.1 * few / 4


def test_a_snapshot_takes_the_size_of_the_share_and_its_memory_is_used_again():
    grid = torch.arange(60.0).view(6, 10)
    tensors = [torch.tensor([True]), grid.T, torch.empty(0), torch.tensor(1 + 2j).conj(), grid.double()]
    expected = [tensor.resolve_conj().numpy().tobytes() for tensor in tensors]
    taker = snapshots.Snapshots()
    with mock.patch.object(snapshots, "SLAB", 128):
        _, first = taker.take([torch.zeros_like(tensor) for tensor in tensors])
        _, queued = taker.take(tensors)
        taker.spare = first
        copies, slabs = taker.take(tensors)
    grid.zero_()
    assert [b"".join(part.numpy().tobytes() for part in parts) for parts in copies] == expected
    assert sum(map(len, slabs)) == sum(map(len, expected))
    assert all(again is slab is not other for again, slab, other in zip(slabs, first, queued, strict=True))
