"""Ranks as coroutines in one process, on connections at least as strict as NCCL's.

Nothing is buffered: bytes move only when a send meets a receive. Each end of a payload group runs its operations one
at a time and in order, like a stream, with no tags and with equal sizes and dtypes. When no rank can move, that is a
deadlock; no clock is involved. A rank may sync around any launch, which waits for all that it has launched.
"""

from collections import defaultdict, deque
from datetime import timedelta

import torch
import torch.distributed as dist
from greenlet import getcurrent, greenlet

from lightning_pipe.comm import Channels
from lightning_pipe.comm.faults import Faults
from lightning_pipe.comm.transport import Transport, ring_edges


class Deadlock(AssertionError):
    pass


class Operation:
    def __init__(self, kind, tensor):
        self.kind, self.tensor, self.ended, self.waited = kind, tensor, False, False

    def done(self):
        return self.ended

    def wait(self):
        assert not self.waited, "a second wait would never end on gloo"
        self.waited = True
        if not self.ended:
            getcurrent().parent.switch(self)


class Wire:
    """Two queues of operations, whose heads must be a send and a receive for either to go on."""

    def __init__(self, exact):
        self.exact, self.ends = exact, (deque(), deque())

    def post(self, end, kind, tensor):
        assert tensor.is_contiguous()
        operation = Operation(kind, tensor)
        self.ends[end].append(operation)
        left, right = self.ends
        while left and right and left[0].kind != right[0].kind:
            receive, send = sorted((left.popleft(), right.popleft()), key=lambda head: head.kind)
            assert send.tensor.dtype == receive.tensor.dtype
            source, target = send.tensor.numpy(), receive.tensor.numpy()
            assert source.size == target.size if self.exact else source.size <= target.size
            target[: source.size] = source
            send.ended = receive.ended = True
        return operation


class Device:
    """One rank's launches."""

    def __init__(self, syncs):
        self.syncs, self.launched, self.open, self.most_waiting_receives = syncs, [], [], 0

    def launch(self, post):
        self.maybe_sync()
        self.launched.append(operation := post())
        self.open = [each for each in (*self.open, operation) if not each.ended]
        self.most_waiting_receives = max(self.most_waiting_receives, sum(each.kind == "recv" for each in self.open))
        self.maybe_sync()
        return operation

    def maybe_sync(self):
        for operation in self.open if self.syncs() else ():
            if not operation.ended:
                getcurrent().parent.switch(operation)


class PayloadGroup:
    def __init__(self, wire, end, device):
        self.wire, self.end, self.device = wire, end, device

    def send(self, tensors, peer, tag, kind="send"):
        assert (peer, tag) == (1 - self.end, 0)
        return self.device.launch(lambda: self.wire.post(self.end, kind, *tensors))

    def recv(self, tensors, peer, tag):
        return self.send(tensors, peer, tag, "recv")


class HostGroup:
    """Like gloo, whose two directions are independent and whose receives take a shorter message; but without tags."""

    def __init__(self, wires, rank):
        self.wires, self.rank = wires, rank

    def send(self, tensors, peer, tag):
        return self.wires[self.rank, peer].post(0, "send", *tensors)

    def recv(self, tensors, peer, tag):
        return self.wires[peer, self.rank].post(1, "recv", *tensors)


class StrictTransport(Transport):
    def watch(self, work):
        return work


class StrictRank:
    """Stands in for a rank's Topology."""

    def __init__(self, rank, size, frames, payloads, device):
        self.rank, self.size, self.frames, self.payloads, self.device = rank, size, frames, payloads, device

    def connect(self, separate_payloads):
        edges = [edge for edge in ring_edges(self.size) if self.rank in edge and separate_payloads]
        groups = {edge: PayloadGroup(self.payloads(edge), int(self.rank == max(edge)), self.device) for edge in edges}
        faults = Faults(dist.HashStore(), self.rank, 1, timedelta(seconds=1))
        host = HostGroup(self.frames, self.rank)
        transport = StrictTransport(range(self.size), self.rank, torch.device("cpu"), faults, host, 0, groups)
        transport.warm_up()
        return transport


def run_strictly(size, program, separate_payloads=True, share_directions=False, devices=None):
    """Run `program(channels)` on each rank. `share_directions` gives each pair only one payload group: a mistake."""
    devices = devices or [Device(lambda: False) for _ in range(size)]
    frames, wires = defaultdict(lambda: Wire(exact=False)), defaultdict(lambda: Wire(exact=True))
    results = {}

    def payloads(edge):
        return wires[frozenset(edge) if share_directions else edge]

    def main(rank):
        channels = Channels(StrictRank(rank, size, frames, payloads, devices[rank]), separate_payloads)
        devices[rank].launched.clear()
        results[rank] = program(channels)

    coroutines = [greenlet(main) for _ in range(size)]
    try:
        awaited = [coroutine.switch(rank) for rank, coroutine in enumerate(coroutines)]
        while blocked := [rank for rank in range(size) if not coroutines[rank].dead]:
            if not (ready := [rank for rank in blocked if awaited[rank].ended]):
                raise Deadlock(", ".join(f"rank {rank} waits in a {awaited[rank].kind}" for rank in blocked))
            for rank in ready:
                awaited[rank] = coroutines[rank].switch()
    finally:
        for coroutine in coroutines:
            if coroutine:
                coroutine.throw()
    assert not any(end for wire in wires.values() for end in wire.ends), "a payload was never matched"
    return [results[rank] for rank in range(size)]
