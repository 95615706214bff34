import os
import signal
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_pipe.comm import Channels, Message, PeerFailure, PointToPoint, device_watch
from lightning_pipe.comm.faults import sever
from lightning_pipe.errors import PipeError
from tests.comm.helpers import build, near_and_far, opened
from tests.ranks import LOOPBACK, host_store

PROMPTLY = 8  # seconds; the topologies' own timeout is far longer


def receive(topology):
    rank = topology.pipeline.rank
    p2p = PointToPoint(topology.channels, range(topology.pipeline.size))
    return p2p.recv_forward(rank, 3) if rank else p2p.recv_backward(0, 3)


def flush(topology):
    channels = topology.channels
    for microbatch in range(20):
        channels.send(1, ("forward", 1, microbatch), Message(None, [torch.ones(200_000)]))  # overfills a socket
    channels.flush()


OPERATIONS = {
    "receive": receive,
    "flush": flush,
    "barrier": lambda topology: topology.world.barrier(),
    "broadcast_object": lambda topology: topology.world.broadcast_object(None, src=1),
    "all_reduce": lambda topology: topology.world.all_reduce(torch.ones(2), async_op=True).wait(),
    "subgroup": lambda topology: topology.pipeline_subgroup((0, 2)),
}


def abort_during(operation, one_machine):
    topology = build(one_machine=one_machine)
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(0.02)
        topology.abort("out of cheese \udcff")
    else:
        for _ in range(2):
            with pytest.raises(PeerFailure, match="Rank 1 stopped the job: out of cheese"):
                OPERATIONS[operation](topology)
        topology.abort("a later reason")
    assert topology.closed and "out of cheese" in topology.reason
    dist.barrier()
    with opened() as again:
        assert again.world.all_gather_object(again.reason) == [None] * 3


@near_and_far
@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_abort_ends_every_wait_and_a_new_topology_works(ranks, operation, one_machine):
    ranks.run(3, abort_during, operation, one_machine, time_limit=20)


def abort_behind_a_busy_rank():
    """Rank 2 waits for rank 1, which never touches the topology; a forked child holds rank 0's sockets open."""
    topology, rank = build(), dist.get_rank()
    channels = Channels(topology, separate_payloads=True)
    dist.barrier()
    if rank == 0:
        if not (child := os.fork()):
            time.sleep(30)
            os._exit(0)
        topology.abort("out of cheese")
    if rank == 2:
        with pytest.raises(PeerFailure, match="out of cheese"):
            PointToPoint(channels, range(3)).recv_forward(2, 0)
    dist.barrier()
    topology.close()
    if rank == 0:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def test_an_abort_reaches_ranks_that_no_closed_socket_would_wake(ranks):
    ranks.run(3, abort_behind_a_busy_rank, time_limit=20)


def stall(operation, one_machine):
    topology = build(seconds=1, one_machine=one_machine)
    try:
        if dist.get_rank() == 0:
            OPERATIONS[operation](topology)
        while not topology.closed:
            time.sleep(0.01)
        topology.world.barrier()
    finally:
        topology.close()


@pytest.mark.parametrize(
    ("operation", "one_machine", "what"),
    [
        ("receive", True, "the backward message of microbatch 3 for stage 0 from rank 1"),
        ("receive", False, "the backward message of microbatch 3 for stage 0 from rank 1"),
        ("flush", True, "its messages to be read by rank 1"),
        ("all_reduce", True, "an all-reduce with rank 1"),
    ],
)
@pytest.mark.slow
@pytest.mark.sample(2)
def test_a_timeout_says_who_waited_for_what_from_whom(ranks, operation, one_machine, what):
    waiting, stalled = ranks.errors(2, stall, operation, one_machine)
    assert waiting.startswith(f"PipeError: Rank 0 waited 1 s for {what}.")
    assert stalled.startswith(f"PeerFailure: Rank 0 waited 1 s for {what}.")


def block_on_a_device(seconds, rank_2_leaves):
    """Ranks 0 and 1 sit in a sync that only the communicator's abort ends, as on NCCL."""
    topology, aborted = build(seconds=seconds), threading.Event()
    try:
        if dist.get_rank() < 2:
            topology.faults.adopt(mock.Mock(abort=aborted.set), (0, 1, 2), "nccl")
            with mock.patch.object(device_watch, "SUSPICION_SECONDS", 0.3):
                topology.faults.watch_device(aborted.wait)
                assert aborted.wait(PROMPTLY)
            topology.world.barrier()
        elif rank_2_leaves:
            topology.close()
    finally:
        dist.barrier()
        topology.close()


@pytest.mark.parametrize(
    ("seconds", "leaves", "texts"),
    [(1, False, ["waited 1 s", "The stall is on rank 2,"]), (60, True, ["rank 2 vanished"])],
)
def test_ranks_that_wait_on_their_devices_name_the_missing_one(ranks, seconds, leaves, texts):
    for error in ranks.errors(3, block_on_a_device, seconds, leaves)[:2]:
        assert all(text in error for text in [*texts, "collective on its device"]), error


def idle_with_a_device():
    with opened() as topology:
        with mock.patch.object(topology.faults, "timeout", timedelta(seconds=0.2)):
            topology.faults.watch_device(finish := mock.Mock())
        while finish.call_count < 3:
            assert not topology.closed
            time.sleep(0.05)


def test_an_idle_device_raises_no_alarm(ranks):
    ranks.run(2, idle_with_a_device)


def rejoin_with_the_store_on_rank_0():
    """As under Lightning's launcher, where the store goes when rank 0 does."""
    rank, size = dist.get_rank(), dist.get_world_size()
    store = host_store() if rank == 0 else None
    port = [store.port if rank == 0 else None]
    dist.broadcast_object_list(port)
    dist.barrier()
    dist.destroy_process_group()
    store = store if rank == 0 else dist.TCPStore(LOOPBACK, port[0])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def die(victim, last_words, one_machine):
    rejoin_with_the_store_on_rank_0()
    topology = build(one_machine=one_machine)
    dist.barrier()
    if dist.get_rank() == victim:
        if last_words:
            topology.abort(last_words)
        os.kill(os.getpid(), signal.SIGKILL)
    if last_words:
        time.sleep(0.5)  # busy until the victim is gone
    start = time.monotonic()
    try:
        receive(topology)
    finally:
        assert time.monotonic() - start < PROMPTLY


@pytest.mark.parametrize(
    ("victim", "last_words", "one_machine", "text"),
    [
        (1, None, True, "rank 1 vanished"),
        (1, None, False, "rank 1 vanished"),
        (0, None, True, "usually rank 0"),
        (0, "out of cheese", True, "out of cheese"),
    ],
)
def test_survivors_name_a_dead_rank_even_if_it_hosted_the_store(ranks, victim, last_words, one_machine, text):
    errors = ranks.errors(3, die, victim, last_words, one_machine)
    assert "exited with code -9" in errors.pop(victim)
    assert all(error.startswith("PeerFailure") and text in error for error in errors), errors


def make_mistake(mistake):
    with opened() as topology:
        if mistake == "unpicklable":
            topology.world.broadcast_object(lambda: None)
        elif dist.get_rank() == 0:
            topology.world.all_gather_object(None)


def test_mistakes_stop_every_rank_with_the_cause(ranks):
    assert all("pickle" in error for error in ranks.errors(2, make_mistake, "unpicklable"))
    assert all("same collective calls" in error for error in ranks.errors(2, make_mistake, "mismatch"))


def leave_early(one_machine):
    topology, stage = build(one_machine=one_machine), dist.get_rank()
    p2p = PointToPoint(topology.channels, [0, 1])
    if stage == 0:
        p2p.send_forward(Message("bye", []), 0, 0)
        p2p.flush()
        topology.close()
    dist.barrier()
    if stage == 1:
        assert p2p.recv_forward(1, 0).header == "bye"
        with pytest.raises(PipeError, match="rank 0 vanished"):
            p2p.recv_forward(1, 1)


@near_and_far
def test_what_a_rank_sent_before_closing_still_arrives(ranks, one_machine):
    ranks.run(2, leave_early, one_machine)


def rely_on_gloo():
    group, rank = dist.new_group(timeout=timedelta(seconds=30)), dist.get_rank()
    if rank == 0:
        group.send([torch.ones(2)], 1, 5).wait()
        dist.barrier()
        sever(group)
    else:
        buffer = torch.zeros(4)
        group.recv([buffer], 0, 5).wait()
        assert buffer.tolist() == [1, 1, 0, 0]
        dist.barrier()
        with pytest.raises(RuntimeError, match=r"(?i)closed|reset"):
            group.recv([buffer], 0, 5).wait()
    dist.barrier()
    dist.destroy_process_group(group)


def test_gloo_takes_short_messages_and_can_be_severed(ranks):
    ranks.run(2, rely_on_gloo)
