"""Pins the private names of torch that checkpoints rely on, by what they do."""

import torch
from torch import nn

from lightning_pipe.compat import internals
from lightning_pipe.compat.serialization import is_extra_state, module_versions, set_module_versions


def test_the_name_of_a_compiled_module():
    assert list(torch.compile(nn.Linear(1, 1, bias=False)).state_dict()) == [f"{internals.COMPILED}.weight"]


def test_extra_state_is_told_from_weights():
    class Noting(nn.Linear):
        def get_extra_state(self):
            return "note"

    state = nn.Sequential(Noting(1, 1)).state_dict()
    assert [value for name, value in state.items() if is_extra_state(name)] == ["note"]


def test_a_module_is_told_the_version_that_is_set():
    module, told = nn.BatchNorm1d(1), []
    module.register_load_state_dict_pre_hook(lambda module, state, prefix, metadata, *_: told.append(metadata))
    state = module.state_dict()
    assert module_versions(state) == {"": {"version": 2}}
    assert module_versions(dict(state)) is None
    set_module_versions(state, {"": {"version": 3}})
    module.load_state_dict(state)
    assert told == [{"version": 3}]
