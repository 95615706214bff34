"""Fits an optimizer to the split module at the start of a run: its lists of parameters, and any state that it has."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_pipe.comm import Group
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.tree import Arguments, replace_tensors
from lightning_pipe.weights.optimizers import weights_of


def drop_remote_state(optimizer: Optimizer) -> set[int]:
    """Delete the optimizer's state for weights that other ranks hold. Returns the ids of all weights that had state."""
    had = set()
    for weight in weights_of(optimizer):
        state = optimizer.state.pop(weight, None) if weight.is_meta else optimizer.state.get(weight)
        if not all(each.is_meta for each in Arguments([state], {}).tensors):
            had.add(id(weight))
    return had


def complete_optimizers(optimizers: Sequence[Optimizer], module: nn.Module, pipeline: Group) -> None:
    """Add the other ranks' parameters to optimizers that list only this rank's, since weights may move. Collective."""
    weights = dict(module.named_parameters())
    names = {id(weight): name for name, weight in weights.items()}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    own = [[names.get(id(weight), "") for weight in group["params"]] for group in groups]
    if len(found := pipeline.distinct(own, what="the optimizers")) == 1:
        return
    joined = [{name for listed in same for name in listed if name} for same in zip(*found)]
    if len(set(map(len, found))) > 1 or sum(map(len, joined)) > len(set().union(*joined)):
        raise PipeConfigError(
            "The ranks have built optimizers with different parameter groups. Give every rank's optimizer all the "
            "parameters, also those with `is_meta`: weights move between ranks later."
        )
    for group, listed, wanted in zip(groups, own, joined):
        strangers = [weight for weight, name in zip(group["params"], listed) if not name]
        group["params"][:] = [*(weight for name, weight in weights.items() if name in wanted), *strangers]
        if "param_names" in group:
            group["param_names"] = [name for name in weights if name in wanted]


def refuse_lost_state(
    optimizer: Optimizer, module: nn.Module, had: set[int], elsewhere: set[int], world: Group
) -> None:
    """Raise if an optimizer reused from another layout has a weight's state only on ranks that no longer update it.

    `had` has the ids of the weights with state here, and `elsewhere` of those that another rank updates. Collective.
    """
    names = {id(weight): name for name, weight in module.named_parameters()}
    lacking = {
        id(each) for each in weights_of(optimizer) if not (each.is_meta or optimizer.state.get(each))
    } - elsewhere
    flags = torch.tensor([[key in keys for key in names] for keys in (had, lacking)], device="cpu")
    world.all_reduce(flags)
    for name, is_lost in zip(names.values(), flags.all(0).tolist()):
        if is_lost:
            raise PipeConfigError(
                f"The {type(optimizer).__name__} has state for `{name}` from a run on another layout, and a rank "
                "that updates the weight now lacks it. Pass a checkpoint of that run to fit, with a new optimizer."
            )


def move_state(optimizer: Optimizer, device: torch.device) -> None:
    """Move an optimizer's state to the device. `step` stays on the host, unless the group is fused or capturable."""
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for weight in group["params"]:
            state = optimizer.state.get(weight)
            if isinstance(state, dict):
                moved = {key: value for key, value in state.items() if key != "step" or counts_on_device}
                state.update(replace_tensors(moved, lambda tensor: tensor.to(device)))
            elif state is not None:
                optimizer.state[weight] = replace_tensors(state, lambda tensor: tensor.to(device))
