"""The simulated device and its NCCL refuse what the real ones do. Otherwise the other tests would prove little."""

import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.gpu.devices import simulator
from tests.gpu.models import Gpt, train
from tests.parity.case import assert_close, held
from tests.trainer.helpers import on_one_device


def device_rules():
    before, threads = torch.cuda.memory_allocated(), []
    x = torch.ones(250, device="cuda", requires_grad=True)
    assert torch.cuda.memory_allocated() - before == 1000
    for other in (torch.ones(250), torch.ones(0, 1, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    with simulator().host_syncs() as syncs:
        (x * torch.tensor(2.0)).sum().backward()
        assert syncs == []
        x.grad.sum().item(), x.grad.cpu(), x.grad[x.grad > 0], torch.ones(1).cuda()
    assert len(syncs) == 4
    assert threads[0] is not threading.main_thread()
    host, state, drawn = torch.get_rng_state(), torch.cuda.get_rng_state(), torch.rand(9, device="cuda")
    assert not drawn.equal(torch.rand(9, device="cuda"))
    torch.cuda.set_rng_state(state)
    assert drawn.equal(torch.rand(9, device="cuda"))
    assert host.equal(torch.get_rng_state())
    before = simulator().pageable_bytes()
    assert drawn.to("cpu", non_blocking=True).is_pinned()
    assert not drawn.cpu().is_pinned()
    assert simulator().pageable_bytes() - before == drawn.nbytes


def test_the_device_keeps_the_rules_of_cuda(simulated):
    simulated.run(1, device_rules)


def test_it_computes_what_the_cpu_does(simulated):
    expected = on_one_device(simulated, train, accelerator="cpu")
    assert_close([on_one_device(simulated, train)], held(Gpt()), *expected)


def nccl_rules():
    rank, group, host = dist.get_rank(), dist.new_group(), dist.new_group(backend="gloo")
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1), group=group)
    dist.all_reduce(total := torch.ones(1, device="cuda"), group=group)
    assert total.item() == 2
    values = [torch.full((1,), 1.0 + index - 9 * rank, device="cuda") for index in range(2)]
    if rank == 0:
        works = [dist.isend(value, 1, group, tag=index) for index, value in enumerate(values)]
        time.sleep(0.1)
        assert not works[0].is_completed()
    dist.barrier(host)
    if rank == 1:
        works = [dist.irecv(value, 0, group, tag=1 - index) for index, value in enumerate(values)]
    torch.cuda.synchronize()
    assert all(work.is_completed() for work in works)
    assert [value.item() for value in values] == [1, 2]
    # Both send first, so each receive is queued behind a send that cannot end.
    dist.isend(values[0], 1 - rank, group), dist.irecv(values[1], 1 - rank, group)
    with mock.patch.object(simulator(), "timeout", 0.2), pytest.raises(RuntimeError, match="unmatched: send to"):
        torch.cuda.synchronize()
    dist.barrier(host)
    group.abort()


def test_its_nccl_is_ordered_unbuffered_and_tagless(simulated):
    simulated.run(2, nccl_rules)
