"""The rank processes that the other tests run on."""

import os
import socket
import time

import pytest
import torch
import torch.distributed as dist

from tests.ranks import LOOPBACK, RankFailure, free_port


def add_ranks(offset):
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return total


def misbehave(how):
    if dist.get_rank() == 0:
        return
    if how == "raise":
        raise ValueError("bad value")
    if how == "exit":
        os._exit(3)
    time.sleep(60)


def test_results_come_back_in_rank_order(ranks):
    assert ranks.run(2, os.getenv, "LOCAL_RANK") == ["0", "1"]
    assert ranks.run(2, add_ranks, offset=1) == [torch.tensor(3)] * 2


def test_errors_are_returned_and_the_ranks_stay_usable(ranks):
    assert ranks.errors(2, misbehave, "raise") == [None, "ValueError: bad value"]
    assert ranks.run(2, add_ranks, 0) == [torch.tensor(1)] * 2
    assert ranks.errors(2, misbehave, "exit") == [None, "the process exited with code 3"]
    assert ranks.run(2, add_ranks, 0) == [torch.tensor(1)] * 2


@pytest.mark.parametrize("how", ["raise", "hang"])
def test_a_failure_shows_where_and_replaces_the_pool(ranks, how):
    assert ranks.errors(2, misbehave, "raise")[1]  # has the ranks import this module
    before = ranks.run(2, os.getpid)
    with pytest.raises(RankFailure, match=r"(?s)rank 1.*in misbehave"):
        ranks.run(2, misbehave, how, time_limit=1)
    assert not set(before) & set(ranks.run(2, os.getpid))


def test_nothing_else_is_given_a_port_that_a_job_will_bind(monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", "2")
    ports = []
    for worker in ("gw0", "gw1"):
        monkeypatch.setenv("PYTEST_XDIST_WORKER", worker)
        ports.append({free_port() for _ in range(150)})
    assert not ports[0] & ports[1]
    for _ in range(300):
        with socket.create_server((LOOPBACK, 0)) as listener:
            assert listener.getsockname()[1] > max(ports[0] | ports[1])
