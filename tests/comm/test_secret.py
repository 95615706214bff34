"""A process without the job's secret, played against the tests' own job on loopback."""

import os
import pickle
import resource
import socket
import threading
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from lightning_pipe.checkpoint.agreement import StoreRanks, agree
from lightning_pipe.comm import PeerFailure, handshake
from lightning_pipe.comm.rpc import Rpc
from lightning_pipe.comm.secret import Secret, SignedStore
from tests.comm.helpers import opened
from tests.ranks import LOOPBACK


class Marker:
    """Makes a folder if it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_value_counts_only_under_its_own_key_and_secret():
    raw = dist.HashStore()
    store = SignedStore(raw, Secret(b"ours"), "job")
    store.set("own", b"value")
    raw.set("job/moved", raw.get("job/own"))
    raw.set("job/plain", "value")
    raw.set("job/empty", "")
    SignedStore(raw, Secret(b"theirs"), "job").set("other", b"value")
    assert store.get("own") == store.setdefault("own", b"later") == b"value"
    for key in ("moved", "plain", "empty", "other", "absent"):
        assert store.get(key) is None
        assert store.setdefault(key, b"first") == store.setdefault(key, b"second") == b"first"


def agree_beside_forged_values(marker):
    with opened() as topology:
        world, faults = topology.world, topology.faults
        keys = ("save/1/0", "save/1/1", "reason", "verdict", "waits/1")
        for key in keys if world.rank == 0 else ():
            world.process_group.get_group_store().set(f"lightning_pipe/{key}", pickle.dumps(Marker(marker)))
        world.barrier()
        assert not faults._read_reason()
        ranks = StoreRanks(faults.store.under("save"), world.rank, 2, timedelta(seconds=30), faults)
        assert agree(ranks, "add", lambda: world.rank + 1, sum) == 3
        world.barrier()
        dist.barrier()
        if world.rank:
            topology.abort("out of cheese")
        topology.world.barrier()


def test_forged_values_in_the_store_are_not_unpickled_and_do_not_stop_the_job(ranks, tmp_path):
    for error in ranks.errors(2, agree_beside_forged_values, tmp_path / "marker"):
        assert error == f"{PeerFailure.__name__}: Rank 1 stopped the job: out of cheese"
    assert not (tmp_path / "marker").exists()


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def ask_behind_idle_connections(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with opened() as topology, ExitStack() as stack:
        world = topology.world
        service = Rpc(topology, lambda question: question + 1, world.ranks)
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1] if world.rank else 1024, limits[1]))
        before = descriptors(), threading.active_count()
        world.barrier()
        if world.rank:
            port = int(service._address(0, lambda: None)[0])
            for number in range(count):
                stranger = stack.enter_context(socket.create_connection((LOOPBACK, port)))
                stranger.sendall([b"", b"short", bytes(500)][number % 3])
            assert service.call(0, 1) == 2
        world.barrier()
        grown = descriptors() - before[0], threading.active_count() - before[1]
        world.barrier()
        return grown


def test_idle_connections_do_not_close_the_port(ranks):
    sockets, threads = ranks.run(2, ask_behind_idle_connections, 2000)[0]
    assert sockets <= handshake.MOST_UNPROVEN + 1
    assert threads <= 1


@pytest.mark.parametrize(("key", "rank"), [(b"theirs", 0), (b"ours", 1)], ids=["another secret", "another rank"])
def test_a_caller_is_admitted_only_with_the_secret(key, rank):
    listener, admitted = socket.create_server((LOOPBACK, 0)), []
    address, acceptor = listener.getsockname(), handshake.Acceptor(listener, Secret(b"ours"), 0)
    (thread := threading.Thread(target=admitted.extend, args=(acceptor,))).start()
    try:
        with pytest.raises(handshake.Dropped):
            handshake.connect(address, Secret(key), rank, 30)
        handshake.connect(address, Secret(b"ours"), 0, 30).close()
    finally:
        acceptor.close()
        thread.join()
    [connection] = admitted
    connection.close()


def test_a_listener_without_the_secret_is_left_and_does_not_learn_it():
    heard = []

    def pretend():
        with listener.accept()[0] as connection:
            connection.sendall(bytes(48))
            heard.append(connection.recv(1000))

    with socket.create_server((LOOPBACK, 0)) as listener:
        (thread := threading.Thread(target=pretend)).start()
        with pytest.raises(PermissionError):
            handshake.connect(listener.getsockname(), Secret(b"the job's own"), 0, 30)
        thread.join()
    assert heard[0] and b"the job's own" not in heard[0]
