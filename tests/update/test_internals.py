"""Pins the private names of torch that the update relies on, by what they do."""

import torch
from torch import nn

from lightning_pipe.compat import internals


def test_the_tables_of_a_weights_hooks():
    weight = nn.Parameter(torch.ones(1))
    weight.register_hook(abs)
    weight.register_post_accumulate_grad_hook(print)
    assert [list(getattr(weight, name).values()) for name in internals.GRADIENT_HOOK_TABLES] == [[abs], [print]]


def test_the_tables_of_an_optimizers_hooks():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    registers = [name for name in dir(optimizer) if name.startswith("register_")]
    for name in registers:
        getattr(optimizer, name)(print)
    assert sum(len(vars(optimizer)[name]) for name in internals.hook_table_names(optimizer)) == len(registers) > 0
