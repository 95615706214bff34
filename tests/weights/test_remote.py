"""The proxies for weights that other ranks hold."""

import copy
import pickle

import pytest
import torch
from torch import nn

from lightning_pipe.graph.weights import RemoteWeightError
from lightning_pipe.weights.remote import Remote, give_up, take_over


@pytest.fixture
def module():
    """Its second half is on another rank."""
    module = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.BatchNorm1d(4))
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not name.startswith("0."):
            give_up(tensor, name, "rank 1")
    return module


@pytest.mark.parametrize(
    "read",
    [
        lambda module: module(torch.ones(2, 3)),
        lambda module: module[1].weight.norm(),
        lambda module: module[1].weight.data[0, 0].item(),
        lambda module: module[1].weight.detach().cpu().numpy(),
        lambda module: module[1].weight.tolist(),
        lambda module: module.state_dict()["1.weight"] * 2,
        lambda module: torch.cat([module[0].weight, module[1].weight], dim=1),
        lambda module: torch.zeros(4, 4).copy_(module[1].weight),
        lambda module: copy.deepcopy(module).half()[1].weight.sum(),
    ],
)
def test_reading_names_the_weight_and_its_owner(module, read):
    with pytest.raises(RemoteWeightError, match=r"`1\.weight` is held by rank 1"):
        read(module)


def test_the_state_dict_is_complete_and_loads_back(module):
    state = module.state_dict()
    assert [name for name, tensor in state.items() if not tensor.is_meta] == ["0.weight", "0.bias"]
    assert state["1.weight"].shape == (4, 4)
    module.load_state_dict(state)
    assert isinstance(module[1].weight, Remote)


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_a_whole_state_dict_loads_the_own_part(module):
    donor = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.BatchNorm1d(4))
    module.load_state_dict(donor.state_dict())
    assert torch.equal(module[0].weight, donor[0].weight)
    assert isinstance(module[1].weight, Remote)


def test_a_weight_out_of_reach_is_never_saved_without_its_data(module):
    with pytest.raises(RemoteWeightError, match=r"`1\.weight` is held by rank 1"):
        pickle.dumps(module)


def test_copies_keep_shapes_ties_and_flags(module):
    module[1].bias.requires_grad_(False)
    module[2].bias = module[1].bias
    clone = copy.deepcopy(module)
    assert torch.equal(clone[0].weight, module[0].weight)
    assert clone[2].bias is clone[1].bias is not module[1].bias
    for copied, original in zip(clone.parameters(), module.parameters(), strict=True):
        assert isinstance(copied, nn.Parameter)
        assert (copied.shape, copied.is_meta) == (original.shape, original.is_meta)
        assert copied.requires_grad == original.requires_grad


@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (nn.Module.half, torch.float16),
        (nn.Module.cpu, torch.float32),
        (lambda module: module.to("cpu", torch.float64), torch.float64),
        (lambda module: module.to(torch.ones(1, dtype=torch.bfloat16)), torch.bfloat16),
    ],
)
def test_conversions_keep_the_parameter_objects(module, convert, dtype):
    weight = module[1].weight
    convert(module)
    assert module[1].weight is weight
    for tensor in (weight, module[2].running_mean):
        assert isinstance(tensor, Remote)
        assert tensor.dtype is dtype


def test_writes_reach_only_the_own_weights(module):
    with torch.no_grad():
        for parameter in module.parameters():
            nn.init.normal_(parameter)
            parameter.data = torch.ones(parameter.shape)
            parameter[0] = 5
            parameter.data.mul_(2).clamp_(max=3)
        torch._foreach_add_(list(module.parameters()), 1)
    assert module[0].bias.tolist() == [4, 3, 3, 3]
    assert repr(module[1].weight) == "<1.weight, shape (4, 4), held by rank 1>"


class Tagged(nn.Parameter):
    pass


def test_a_weight_comes_back_with_its_class_attributes_and_hooks():
    weight, seen = Tagged(torch.ones(2)), []
    weight.no_decay = True
    weight.register_hook(lambda gradient: gradient * 3)
    give_up(weight, "weight", "rank 1")
    weight.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter.grad.tolist()))
    take_over(weight, torch.full((2,), 2.0))
    weight.square().sum().backward()
    assert seen == [[12, 12]]
    assert (type(weight), vars(weight)) == (Tagged, {"no_decay": True})
