"""Pins the private names of torch that the tensor axis relies on."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from lightning_pipe.compat import internals, module_hooks
from lightning_pipe.compat.distributed import local_tensor
from lightning_pipe.runtime.distributed_tensors import whole


def inspect_a_styled_layer():
    mesh = init_device_mesh("cpu", (2,))
    layer = parallelize_module(nn.Linear(4, 4), mesh, ColwiseParallel())
    assert local_tensor(layer.weight).shape == (2, 4)
    assert [hook.__module__.startswith("torch.distributed.tensor") for hook in module_hooks.forward_hooks(layer)] == [
        True
    ] * 2
    assert type(whole(DTensor.from_local(torch.ones(2), mesh, [Shard(0)]))) is torch.Tensor


def test_a_styled_layer(ranks):
    ranks.run(2, inspect_a_styled_layer)


def test_gradient_hooks():
    plain, early, late = (nn.Parameter(torch.ones(1)) for _ in range(3))
    early.register_hook(print)
    late.register_post_accumulate_grad_hook(print)
    assert list(map(internals.has_gradient_hooks, (plain, early, late))) == [False, True, True]
