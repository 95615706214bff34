"""Topologies and awkward tensors for the tests of this folder."""

import contextlib
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_pipe.comm import Topology, local

CPU = torch.device("cpu")
near_and_far = pytest.mark.parametrize("one_machine", [True, False], ids=["one machine", "several machines"])


def far_apart():
    """While connections are made, no rank can reach another's Unix socket."""
    return mock.patch.object(local, "_call", return_value=None)


def build(pipeline=None, data=1, tensor=1, seconds=30, one_machine=True):
    with contextlib.nullcontext() if one_machine else far_apart():
        return Topology(pipeline or dist.get_world_size(), data, tensor, CPU, "gloo", timedelta(seconds=seconds))


@contextlib.contextmanager
def opened(*args, **kwargs):
    topology = build(*args, **kwargs)
    try:
        yield topology
        topology.world.barrier()
    finally:
        topology.close()


def awkward_tensors():
    """The same on every rank."""
    base = torch.arange(120.0).view(2, 3, 4, 5)
    dtypes = (torch.bool, torch.int16, torch.uint32, torch.bfloat16, torch.float8_e4m3fn, torch.complex128)
    return [
        base,
        base.transpose(0, 2),
        base.contiguous(memory_format=torch.channels_last),
        base[1],
        base[:, ::2, 1],
        base[0, 0, 0].expand(3, 5),
        base[:, :0],
        base[1, 1, 1, 1],
        torch.complex(base, base).conj(),
        torch.complex(base, base).conj().imag,
        *(base[0, 0, :3].to(dtype) for dtype in dtypes),
    ]


def assert_same(actual, expected):
    """Equal, in memory of its own, and with the same strides if those were dense."""
    assert (type(actual), actual.dtype, actual.shape) == (type(expected), expected.dtype, expected.shape)
    assert actual.tolist() == expected.tolist()
    assert actual.untyped_storage().nbytes() == actual.nbytes
    if expected.clone().stride() == expected.stride():
        assert actual.stride() == expected.stride()
