"""Pins the private names of torch that a capture uses, by what they do."""

import sys

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from lightning_pipe.compat import internals, modes, module_hooks
from lightning_pipe.operations import describe


class Dataless(torch.Tensor):
    __torch_function__ = internals.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def test_a_tensor_without_data_changes_its_shape_and_refuses_its_address():
    tensor = internals.make_dataless(Dataless, (2, 3), dtype=torch.float16)
    internals.refuse_data_pointer(tensor)
    internals.set_geometry(tensor, (3, 2), (1, 3))
    assert (tensor.shape, tensor.stride(), tensor.dtype) == ((3, 2), (1, 3), torch.float16)
    with pytest.raises(RuntimeError) as raised:
        tensor.data_ptr()
    assert internals.is_refused_data_pointer(raised.value)


def test_become_swaps_contents_even_while_autograd_holds_the_tensor():
    weight = nn.Parameter(torch.ones(3))
    loss = weight.square().sum()
    internals.become(weight, internals.make_dataless(Dataless, (5,)))
    assert (type(weight), weight.shape) == (Dataless, (5,))
    references = sys.getrefcount(weight)
    loss.backward()
    del loss
    assert sys.getrefcount(weight) == references


def test_a_restored_thread_has_none_of_the_later_modes_until_it_goes_back():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.extend(["function"] * (func is torch.mm))
            return func(*args, **kwargs or {})

    class Operators(internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.extend(["operator"] * (func is torch.ops.aten.mm.default))
            return func(*args, **kwargs or {})

    x, state = torch.ones(2, 2, requires_grad=True), modes.ThreadState.now()
    with torch.autocast("cpu"), torch.no_grad(), modes.saving_nothing(), Functions(), Operators():
        with state.restored():
            torch.mm(x, x).sum().backward()
            assert (torch.mm(x, x).dtype, seen) == (torch.float32, [])
        later = torch.mm(x, x)
    assert (later.dtype, later.requires_grad, seen) == (torch.bfloat16, False, ["function", "operator"])
    assert x.grad.eq(4).all()


def test_a_profiler_misses_what_is_not_profiled():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with modes.profiled(False):
            torch.ones(1).sin()
        torch.ones(1).cos()
    assert {each.name for each in profile.events()} & {"aten::sin", "aten::cos"} == {"aten::cos"}


def test_routed_calls_skip_hooks_and_leave_no_trace():
    module, hooked = nn.Identity(), []
    module.register_forward_hook(lambda *_: hooked.append(1))
    attributes, original = set(vars(module)), internals.current_call(module)
    with modes.module_calls_routed(lambda _, x: x + 1, lambda: True):
        assert (module(1), hooked) == (2, [])
        assert (original(1), hooked) == (1, [1])
    assert (module(1), set(vars(module))) == (1, attributes)


def test_global_forward_hooks_count_for_every_module():
    assert not module_hooks.has_forward_hooks(nn.Identity())
    for register in (
        nn.modules.module.register_module_forward_hook,
        nn.modules.module.register_module_forward_pre_hook,
    ):
        with register(lambda *_: None):
            assert module_hooks.has_forward_hooks(nn.Identity())


def test_compiled_modules_are_recognised():
    module = nn.Linear(1, 1)
    assert (internals.compiled_call(module), internals.compiled_original(module)) == (None, None)
    assert internals.compiled_original(torch.compile(module)) is module
    module.compile()
    assert internals.compiled_call(module) is internals.current_call(module) is not None


def test_custom_operators_are_told_from_torchs_own():
    @torch.library.custom_op("pinned::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    operators = torch.ops.pinned.copy, torch.ops.pinned.copy.default, torch.ops.aten.add, torch.ops.aten.add.Tensor
    assert list(map(internals.is_custom_operator, operators)) == [True, True, False, False]


def test_hooks_work_again_once_rearmed():
    weight, seen = nn.Parameter(torch.ones(1)), []
    weight.register_hook(lambda gradient: seen.append("before"))
    weight.register_post_accumulate_grad_hook(lambda _: seen.append("after"))
    internals.become(weight, nn.Parameter(torch.zeros(1)))
    internals.rearm_gradient_hooks(weight)
    weight.sum().backward()
    assert seen == ["before", "after"]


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


@pytest.mark.parametrize(
    "function",
    [
        torch.randn_like,
        torch.Tensor.normal_,
        nn.functional.dropout2d,
        torch.randperm,
        nn.functional.fractional_max_pool2d,
    ],
)
def test_random_operations_are_known(function):
    assert describe(function).random
    assert not describe(torch.zeros_like).random
