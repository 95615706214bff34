"""Pins the private names of torch that the update relies on, by what they do."""

import torch
from torch import nn

from lightning_pipe.compat import autograd, devices, internals


def test_the_tables_of_a_weights_hooks():
    weight = nn.Parameter(torch.ones(1))
    weight.register_hook(abs)
    weight.register_post_accumulate_grad_hook(print)
    assert [list(getattr(weight, name).values()) for name in internals.GRADIENT_HOOK_TABLES] == [[abs], [print]]


def test_a_replaced_cast_sees_autocast_and_keeps_numbers_exact():
    weight, seen = nn.Parameter(torch.ones(2, 2)), []

    def cast(original, source, options):
        seen.append((source is weight, options, torch.is_autocast_enabled("cpu")))
        return original(source, **options)

    with devices.cast_kernel_replaced(torch.device("cpu"), cast):
        with torch.autocast("cpu", cache_enabled=False):
            (weight @ torch.ones(2, 2, dtype=torch.bfloat16)).sum()
        assert seen[0] == (True, {"dtype": torch.bfloat16}, False)
        assert torch.ones(1, dtype=torch.complex128) * 0.1 + (2**40 + 1) == 0.1 + (2**40 + 1)
    seen.clear()
    weight.half()
    assert seen == []


def test_the_tables_of_an_optimizers_hooks():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    registers = [name for name in dir(optimizer) if name.startswith("register_")]
    for name in registers:
        getattr(optimizer, name)(print)
    assert sum(len(vars(optimizer)[name]) for name in internals.hook_table_names(optimizer)) == len(registers) > 0


def test_backward_is_told_from_forward():
    weight, seen = nn.Parameter(torch.ones(())), [autograd.is_in_backward()]
    weight.register_hook(lambda _: seen.append(autograd.is_in_backward()))
    weight.backward()
    assert seen == [False, True]
