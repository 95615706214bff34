"""Connections, bytes and rounds of a job of 1,024 ranks, which are coroutines on a counted network."""

import gc
import os
from collections import Counter, defaultdict, deque
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from greenlet import getcurrent, greenlet
from torch import nn

from lightning_pipe.comm import faults, lane, local, topology
from lightning_pipe.trainer.data import feeding as data
from lightning_pipe.trainer.lifecycle import launch, lockstep
from lightning_pipe.weights.attributes import share_constants
from lightning_pipe.weights.inventory import agreeing, ranks_with_data
from tests.comm.helpers import CPU


class Transfer:
    """One end of a message, which moves only when both are posted. `round` counts the messages that led up to it."""

    def __init__(self, tensor):
        self.tensor, self.rank, self.has_ended, self.is_awaited = tensor, getcurrent(), False, False
        self.round = self.rank.round

    def wait(self):
        if not self.has_ended:
            self.is_awaited = True
            self.rank.parent.switch()
        self.rank.round = max(self.rank.round, self.round)


class Member:
    """A rank's view of a process group."""

    def __init__(self, network, name, ranks, is_gloo):
        self.network, self.name, self.ranks = network, name, ranks
        self.own = ranks.index(getcurrent().number)
        if is_gloo and os.environ.get("TORCH_GLOO_LAZY_INIT") != "1":
            network.peers[getcurrent().number] |= {(name, peer) for peer in range(len(ranks)) if peer != self.own}

    def rank(self):
        return self.own

    def size(self):
        return len(self.ranks)

    def get_group_store(self):
        return self

    def allreduce(self, *_):
        return SimpleNamespace(wait=lambda: None)

    def send(self, tensors, peer, tag):
        return self.network.post((self.name, self.own, peer, tag), 0, peer, *tensors)

    def recv(self, tensors, peer, tag):
        return self.network.post((self.name, peer, self.own, tag), 1, peer, *tensors)


class Network:
    """Stands in for `torch.distributed`."""

    def __init__(self, size):
        self.size, self.ready = size, deque()
        self.wires, self.peers, self.bytes = defaultdict(lambda: (deque(), deque())), defaultdict(set), Counter()

    def is_initialized(self, *_):
        return True

    is_backend_available = is_initialized

    def get_world_size(self):
        return self.size

    def get_rank(self):
        return getcurrent().number

    def new_group(self, ranks, timeout, backend, pg_options):
        rank = getcurrent()
        rank.groups += 1
        return Member(self, rank.groups, ranks, backend == "gloo") if rank.number in ranks else None

    def PrefixStore(self, prefix, beside):
        return beside

    def ProcessGroupGloo(self, beside, *_):
        return Member(self, -beside.name, beside.ranks, True)

    def post(self, wire, end, peer, tensor):
        self.peers[getcurrent().number].add((wire[0], peer))
        sends, receives = queues = self.wires[wire]
        queues[end].append(own := Transfer(tensor))
        if sends and receives:
            send, receive = sends.popleft(), receives.popleft()
            receive.tensor.numpy()[: len(send.tensor)] = send.tensor.numpy()
            send.round = receive.round = max(send.round, receive.round) + 1
            for each in (send, receive):
                each.has_ended = True
                self.bytes[each.rank.number] += send.tensor.nbytes
                if each.is_awaited:
                    self.ready.append(each.rank)
        return own

    def run(self, program):
        ranks = [greenlet(program) for _ in range(self.size)]
        for number, rank in enumerate(ranks):
            rank.number, rank.round, rank.groups = number, 0, 0
        self.ready.extend(ranks)
        while self.ready:
            self.ready.popleft().switch()
        assert all(rank.dead for rank in ranks)
        return SimpleNamespace(
            rounds=max(rank.round for rank in ranks),
            connections=max(map(len, self.peers.values())),
            mean_connections=sum(map(len, self.peers.values())) / self.size,
            mean_bytes=self.bytes.total() / self.size,
        )


def set_up_and_step(sizes):
    """The exchanges that a Trainer makes with all ranks or all replicas, on ranks that were seeded differently."""
    job = topology.Topology(*sizes, CPU, "ucc", timedelta(seconds=1))
    world = job.world
    launch.check_same_settings(None, None, {}, world)
    tensors = {"alike": torch.ones(2), "unlike": torch.full((2,), world.rank)}
    copies = ranks_with_data(tensors, world)
    assert copies == {name: list(range(world.size)) for name in tensors}
    assert agreeing(tensors, copies, world) == {"alike": set(range(world.size)), "unlike": {0}}
    (module := nn.Module()).constant = torch.ones(2)
    share_constants(module, job.pipeline)
    loader = data.share_loader(["only"], job, shard_iterables=False, predicting=False)
    assert list(loader) == ["only"]
    assert lockstep._on_any_rank((False, world.rank == world.size - 1), world, "a step") == (False, True)


def measure(*sizes):
    network = Network(sizes[0] * sizes[1] * sizes[2])
    with (
        mock.patch.multiple(topology, dist=network, DeviceMesh=mock.Mock(), clear_dtensor_caches=mock.Mock()),
        mock.patch.object(topology, "Faults", lambda store, rank, _, limit: faults.Faults(store, rank, 1, limit)),
        mock.patch.object(local, "sys", SimpleNamespace(platform="each rank on its own machine")),
        mock.patch.object(launch, "_settings", lambda *_: {"max_epochs": "2"}),
        mock.patch.object(data, "randomness", mock.Mock(torch_state=lambda _: None, host_state=lambda: None)),
        mock.patch.object(lane, "MIN_CAPACITY", 1 << 10),
    ):
        gc.disable()  # each collection would walk the state of all ranks
        try:
            cost = network.run(lambda: set_up_and_step(sizes))
        finally:
            gc.enable()
    print(sizes, cost)
    return cost


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ((2, 32, 1), (2, 128, 1)),
        ((32, 1, 1), (128, 1, 1)),
        pytest.param((8, 16, 2), (8, 64, 2), marks=pytest.mark.slow),
        pytest.param((256, 1, 1), (1024, 1, 1), marks=pytest.mark.slow),
    ],
)
@pytest.mark.sample(1)
def test_four_times_the_ranks_cost_each_no_more(small, large):
    few, many = measure(*small), measure(*large)
    assert many.mean_bytes < 1.15 * few.mean_bytes
    assert many.mean_connections < 1.15 * few.mean_connections
    assert many.connections <= 36  # a ring and a tree in each group, and four payload groups
    assert many.rounds < 1.6 * few.rounds  # the trees gain a level
