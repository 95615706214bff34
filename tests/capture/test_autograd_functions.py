"""Every way to call an autograd function reaches the capture, whether torch has `apply` in Python or in C."""

import inspect
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import _is_setup_context_defined

from lightning_pipe import PipeError
from lightning_pipe.capture.autograd_functions import autograd_functions_routed
from tests.trainer.helpers import Block, Net, assert_parity, fit


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, strength=0.5):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class WithSetup(Reverse):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, strength=0.5):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.strength = inputs[1]


class Overriding(Reverse):
    @classmethod
    def apply(cls, x):
        return super().apply(x, 0.5)


class InPlace(Reverse):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        ctx.mark_dirty(x)
        return x.mul_(0.9)


class Nesting(Reverse):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return WithSetup.apply(x)


def defined_late(x):
    return type("Late", (Reverse,), {}).apply(x, 0.5)


reverse = Reverse.apply
CALLS = {
    "looked up": lambda x: Reverse.apply(x, 0.5),
    "bound earlier": lambda x: reverse(x, 0.5),
    "keywords": partial(Reverse.apply, strength=0.5),
    "setup_context and a default": WithSetup.apply,
    "own apply": Overriding.apply,
    "in place": lambda x: InPlace.apply(x, 0.5),
    "nested": lambda x: Nesting.apply(x, 0.5),
    "defined late": defined_late,
}
try:
    CALLS["keywords"](torch.ones(1))
except TypeError:  # older versions of torch take none
    del CALLS["keywords"]


@contextmanager
def routing():
    """Yields the classes of the calls that were routed."""
    seen, inside = [], []

    def route(cls, apply, args, kwargs):
        seen.append(cls)
        inside.append(cls)
        try:
            return apply(*args, **kwargs)
        finally:
            inside.pop()

    with autograd_functions_routed(route, lambda: not inside):
        yield seen


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_is_routed_once_and_keeps_its_gradient(call):
    x = torch.ones(2, requires_grad=True)
    with routing() as seen:
        y = call(x.clone())
    call(x.clone())
    y.sum().backward()
    assert len(seen) == 1
    assert x.grad.tolist() == [-0.5, -0.5]


def test_the_result_of_the_route_is_returned_untouched():
    x, result = torch.ones(2, requires_grad=True), torch.ones(2)
    with autograd_functions_routed(lambda *_: result, lambda: True):
        assert reverse(x, 0.5) is result
    assert not result.requires_grad


def test_torch_is_none_the_wiser():
    with routing():
        assert not _is_setup_context_defined(Reverse.setup_context)
        with pytest.raises(TypeError):
            reverse()
        assert not torch._C._are_functorch_transforms_active()
        assert torch.func.grad(lambda x: torch.vmap(WithSetup.apply)(x).sum())(torch.ones(2)).tolist() == [-0.5, -0.5]
        with pytest.raises(RuntimeError, match="setup_context"):
            torch.vmap(reverse)(torch.ones(2))


@pytest.mark.skipif(inspect.ismethod(Function.apply), reason="An `apply` in Python is always routed")
def test_a_call_that_slips_through_is_refused():
    class Copied(Reverse):
        setup_context = staticmethod(Function.setup_context)

    with routing(), pytest.raises(PipeError, match=r"`Copied\.apply`.*inside the forward of a submodule"):
        Copied.apply(torch.ones(2), 0.5)


class InGlue(Net):
    def __init__(self):
        super().__init__(len(CALLS))

    def forward(self, x):
        for block, call in zip(self.blocks, CALLS.values()):
            x = call(block(x))
        return self.head(x)


def test_functions_between_the_blocks_train_as_on_one_device(ranks):
    assert_parity(ranks, 3, {"schedule": "zero_bubble", "num_microbatches": 3}, fit, InGlue)


class Reversing(Block):
    def forward(self, x):
        return WithSetup.apply(reverse(Reverse.apply(super().forward(x), 0.9), 0.8))


class InCompiledBlocks(Net):
    def __init__(self):
        super().__init__(4, lambda: torch.compile(Reversing(), backend="aot_eager"))


class InCompiledGlue(Net):
    def __init__(self):
        super().__init__(4)
        self.between = torch.compile(lambda x: reverse(Reverse.apply(x.sin(), 0.9), 0.8), backend="aot_eager")

    def forward(self, x):
        for block in self.blocks:
            x = self.between(block(x))
        return self.head(x)


@pytest.mark.slow
@pytest.mark.parametrize("model", [InCompiledBlocks, InCompiledGlue])
@pytest.mark.sample(1)
def test_functions_in_compiled_code(ranks, model):
    assert_parity(ranks, 2, {"num_microbatches": 2}, fit, model)
