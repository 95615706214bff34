"""Pins the private names of torch that replay uses, by what they do."""

import sys

import pytest
import torch
from lightning_pipe.replay.placeholder import CPU, Placeholder, PlaceholderError, placeholder
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_pipe.compat import internals
from lightning_pipe.operations import describe


def test_a_placeholder_has_a_shape_and_refuses_to_be_read():
    tensor = placeholder(((2, 3), torch.float16, True, True), CPU)
    assert (tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad) == ((2, 3), torch.float16, CPU, True)
    with pytest.raises(PlaceholderError):
        tensor + 1


def test_become_swaps_contents_even_while_autograd_holds_the_tensor():
    weight = nn.Parameter(torch.ones(3))
    loss = weight.square().sum()
    assert internals.held_by_torch(weight)
    internals.become(weight, placeholder(((5,), torch.float32, True, False), CPU))
    assert type(weight) is Placeholder
    assert weight.shape == (5,)
    assert not internals.held_by_torch(weight)
    references = sys.getrefcount(weight)
    loss.backward()
    del loss
    assert sys.getrefcount(weight) == references


def test_hooks_work_again_once_rearmed():
    weight, seen = nn.Parameter(torch.ones(1)), []
    weight.register_hook(lambda gradient: seen.append("before"))
    weight.register_post_accumulate_grad_hook(lambda _: seen.append("after"))
    internals.become(weight, nn.Parameter(torch.zeros(1)))
    internals.rearm_gradient_hooks(weight)
    weight.sum().backward()
    assert seen == ["before", "after"]


def test_replaced_calls_skip_hooks_and_leave_no_trace():
    module, hooked = nn.Identity(), []
    module.register_forward_hook(lambda *_: hooked.append(1))
    attributes, original = set(vars(module)), internals.current_call(module)
    with internals.calls_replaced({module: lambda x: x + 1}):
        assert (module(1), hooked) == (2, [])
        assert (original(1), hooked) == (1, [1])
    assert (module(1), set(vars(module))) == (1, attributes)


def test_compiled_modules_are_recognised():
    module = nn.Linear(1, 1)
    assert internals.uncompiled_call(module) is None
    assert internals.uncompiled_call(torch.compile(module)) is module
    module.compile()
    assert internals.uncompiled_call(module) not in (None, internals.current_call(module))


def test_checkpoint_regions_are_told_from_each_other_and_from_other_hooks():
    x = torch.ones(1, requires_grad=True)
    first, second = (checkpoint(lambda _: internals.checkpoint_region(), x, use_reentrant=False) for _ in range(2))
    assert None not in (first, second)
    assert first is not second
    with torch.autograd.graph.save_on_cpu():
        assert internals.top_saved_tensor_hooks() is not None
        assert internals.checkpoint_region() is None


def test_inference_mode_can_be_made_no_grad():
    with internals.inference_mode_as_no_grad(), torch.inference_mode():
        assert (torch.is_grad_enabled(), torch.ones(1).is_inference()) == (False, False)
    assert torch.is_grad_enabled()
    with torch.inference_mode():
        assert torch.ones(1).is_inference()


def test_views_share_storage_base_and_version():
    base = torch.ones(4)
    view = base[1:]
    view += 1
    assert internals.shares_storage(base, view)
    assert not internals.shares_storage(base, base.clone())
    assert internals.view_base(view) is base
    assert internals.version(base) == 1


@pytest.mark.parametrize("function", [torch.randn_like, torch.Tensor.normal_, nn.functional.dropout2d, torch.randperm])
def test_random_operations_are_known(function):
    assert describe(function).random
    assert not describe(torch.zeros_like).random
