import gc
import os
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_pipe.comm import Message, PointToPoint, Topology
from lightning_pipe.errors import PipeError
from tests.comm.helpers import CPU, build, opened


def describe(*sizes):
    with opened(*sizes) as topology:
        axes = [topology.pipeline, topology.replicas, topology.tensor]
        assert topology.mesh.mesh_dim_names == ("pipeline_parallel", "data_parallel", "tensor_parallel")
        for name, axis in zip(topology.mesh.mesh_dim_names, axes):
            assert axis.process_group is topology.mesh.get_group(name) is not dist.group.WORLD
            assert (axis.rank, axis.size) == (topology.mesh.get_local_rank(name), topology.mesh[name].size())
            sharded = distribute_tensor(torch.arange(4.0), topology.mesh[name], [Shard(0)])
            assert sharded.full_tensor().tolist() == [0, 1, 2, 3]
        return [axis.all_gather_object(dist.get_rank()) for axis in axes]


@pytest.mark.parametrize(
    ("sizes", "axes_of_rank_1"),
    [
        ((4, 1, 1), [[0, 1, 2, 3], [1], [1]]),
        ((2, 2, 1), [[1, 3], [0, 1], [1]]),
        ((2, 1, 2), [[1, 3], [1], [0, 1]]),
        ((1, 2, 2), [[1], [1, 3], [0, 1]]),
    ],
)
def test_axes(ranks, sizes, axes_of_rank_1):
    assert ranks.run(4, describe, *sizes)[1] == axes_of_rank_1


@pytest.mark.parametrize(
    ("sizes", "backend", "text"),
    [
        ((3, 1, 1), "gloo", "pipeline_parallel_size=3 x data_parallel_size=1 x tensor_parallel_size=1 does not fit 2"),
        ((-2, -1, 1), "gloo", "must be positive"),
        ((2, 1, 1), "mpi", "Choose from nccl, gloo, ucc"),
        ((2, 1, 1), "nccl", "needs CUDA devices"),
    ],
)
def test_bad_settings(ranks, sizes, backend, text):
    for error in ranks.errors(2, Topology, *sizes, CPU, backend, timedelta(seconds=5)):
        assert error.startswith("PipeConfigError") and text in error


def subgroup_members(pipeline, data, members):
    with opened(pipeline, data) as topology:
        group = topology.pipeline_subgroup(members)
        assert topology.pipeline_subgroup(members) is group
        return group and group.all_gather_object(dist.get_rank())


def test_subgroups(ranks):
    assert ranks.run(4, subgroup_members, 4, 1, (3, 0)) == [[0, 3], None, None, [0, 3]]
    assert ranks.run(4, subgroup_members, 2, 2, (0, 1)) == [[0, 2], [1, 3], [0, 2], [1, 3]]
    assert all("from 0 to 1" in error for error in ranks.errors(2, subgroup_members, 2, 1, (0, 2)))


def rebuild():
    counts = []
    for _ in range(3):
        with opened() as topology:
            assert not topology.closed
        topology.close()
        assert topology.closed and topology.reason is None
        with pytest.raises(PipeError, match="has been closed"):
            topology.world.barrier()
        del topology
        gc.collect(1)
        counts.append((len(os.listdir("/dev/fd")), threading.active_count()))
    dist.barrier()
    return counts


def test_closing_leaks_nothing_and_spares_the_default_group(ranks):
    for first, *later in ranks.run(2, rebuild):
        assert all(files <= first[0] and threads <= first[1] for files, threads in later)


def pretend_ucc():
    """Takes the branches for a device backend, with gloo underneath."""
    new_group = dist.new_group

    def new_gloo_group(ranks, timeout, backend, pg_options):
        return new_group(ranks, timeout=timeout, backend="gloo")

    with mock.patch.multiple(dist, new_group=new_gloo_group, is_backend_available=lambda name: True):
        topology = Topology(2, 2, 1, CPU, "ucc", timedelta(seconds=30))
    for group in (topology.world, topology.pipeline, topology.replicas):
        assert group.host is not group.process_group
        total = torch.ones(())
        group.all_reduce(total)
        group.broadcast(total)
        assert total == group.size == len(group.all_gather(total))
        assert group.all_gather_object(dist.get_rank()) == list(group.ranks)
    p2p, stage = PointToPoint(topology.channels, [0, 1]), topology.pipeline.rank
    p2p.send_forward(Message(None, [torch.tensor(dist.get_rank())]), stage, 0)
    message = p2p.recv_forward(stage, 0)
    p2p.flush()
    dist.barrier()
    topology.abort("the end")
    return message and message.tensors[0].item()


def test_a_device_backend_gets_host_groups_and_payload_groups(ranks):
    assert ranks.run(4, pretend_ucc) == [None, None, 0, 1]


def close_after_the_default_group():
    topology = build()
    dist.barrier()
    dist.destroy_process_group()
    topology.close()


def test_closing_after_the_default_group_is_gone(ranks):
    ranks.run(2, close_after_the_default_group)
