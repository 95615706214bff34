"""The Unix sockets between the ranks of one machine."""

import random
import signal
import socket
from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_pipe.comm import local
from lightning_pipe.comm.codec import Buffer, Encoded, decode
from tests.comm.helpers import CPU, opened
from tests.comm.test_p2p import run_schedule


def test_frames_keep_their_order_whether_or_not_the_kernel_has_room():
    sender, receiver = (local.LocalLane(end, timedelta(seconds=10)) for end in socket.socketpair())
    generator, unread, works = random.Random(0), [], []

    def read():
        assert torch.equal(decode(receiver.receive(), CPU), unread.pop(0))

    for number in range(200):
        unread.append(torch.full((generator.choice([0, 1, 3000, 3000, 600_000]),), number))
        encoded = Encoded(unread[-1])
        encoded.write(buffer := Buffer(encoded.size))
        works += sender.send(buffer, encoded.size)
        while unread and generator.random() < 0.45:
            read()
    while unread:
        read()
    for work in works:
        work.wait()
    assert 0 < len(works) < 200


def wait_under_signals():
    ends = socket.socketpair()
    previous = signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        with ends[1], pytest.raises(RuntimeError, match="Timed out"):
            local.LocalLane(ends[0], timedelta(seconds=0.2)).receive()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_frequent_signals_do_not_put_off_the_timeout(ranks):
    ranks.run(2, wait_under_signals, time_limit=20)


def connect_behind_strangers():
    call = local._call

    def call_last(offer, rank):
        for greeting in (b"", b"short", local._GREETING.pack(bytes(16), rank)):
            stranger = strangers.enter_context(socket.socket(socket.AF_UNIX))
            stranger.connect(offer[0])
            stranger.sendall(greeting)
        return call(offer, rank)

    with ExitStack() as strangers, mock.patch.object(local, "_call", call_last), opened(seconds=5) as topology:
        return topology.world.all_gather_object(dist.get_rank()), set(map(type, topology.world._lanes.values()))


def test_only_a_caller_that_knows_the_secret_is_let_in(ranks):
    assert ranks.run(2, connect_behind_strangers) == [([0, 1], {local.LocalLane})] * 2


def train_on_two_machines():
    call = local._call
    with (
        mock.patch.object(local, "_call", lambda offer, rank: call(offer, rank) if rank < 2 else None),
        opened() as topology,
    ):
        run_schedule(topology.channels, "interleaved", [0, 1, 2, 0, 1, 2])
        assert topology.world.all_gather_object(dist.get_rank()) == [0, 1, 2]
        return [peer for peer, lane in topology.world._lanes.items() if isinstance(lane, local.LocalLane)]


def test_near_and_far_ranks_work_together(ranks):
    assert ranks.run(3, train_on_two_machines) == [[1], [0], []]
