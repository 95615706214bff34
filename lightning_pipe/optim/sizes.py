"""Estimates, for the planner, the bytes of each weight with its gradient, optimizer state and temporaries."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn, optim
from torch.optim import Optimizer

from lightning_pipe.optim.dry_run import states_per_weight
from lightning_pipe.options import Options
from lightning_pipe.plan.memory import Sizes, WeightSize
from lightning_pipe.plan.usage import bytes_of
from lightning_pipe.weights.placement import Placement


def sizes_of(
    placement: Placement, optimizers: Sequence[Optimizer], options: Options, replicas: int, device: torch.device
) -> Sizes:
    update, found = options.update, {}
    needs = {
        id(weight): (states, _temporaries(optimizer, group), _steps_all_at_once(group, device))
        for optimizer in optimizers
        for states in [states_per_weight(optimizer)]
        for group in optimizer.param_groups
        for weight in group["params"]
    }
    tables = [each for each in placement.module.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag))]
    sparse = {id(each.weight) for each in tables if each.sparse}
    wide = getattr(torch, update.gradient_dtype or "", None)
    for name, weight in placement.weights.tensors.items():
        elements = weight.numel() // (options.tensor.size if name in placement.divided else 1)
        if not weight.requires_grad:
            found[name] = WeightSize(elements * weight.itemsize)
            continue
        gradient = max(weight.itemsize, wide.itemsize if isinstance(wide, torch.dtype) else 0)
        states, temporaries, at_once = needs.get(id(weight), (0, 0, False))
        has_master = update.master_weights and weight.itemsize < 4
        width = 4 if has_master else weight.itemsize
        updated = elements // (1 if update.sharding == "none" else replicas)
        if id(weight) not in needs or (update.offload_optimizer and device.type != "cpu"):
            updated = 0
        found[name] = WeightSize(
            elements * weight.itemsize,
            elements * gradient * (id(weight) not in sparse),
            int(updated * width * (states + has_master)),
            updated * width * (temporaries * at_once + (gradient != width)),
            updated * width * (temporaries + (temporaries > 0)) * (not at_once),
        )
    unplaced = bytes_of(each for each in placement.module.buffers() if id(each) not in placement.weights.names)
    return Sizes(found, unplaced, has_replicas=replicas > 1, has_state=any(each.state for each in optimizers))


def _temporaries(optimizer: Optimizer, group: Mapping[str, Any]) -> int:
    """How many temporary tensors of a weight's size the optimizer allocates to update one weight of this group."""
    if group.get("fused"):
        return 0
    decays_gradient = bool(group.get("weight_decay")) and not group.get("decoupled_weight_decay")
    return (not isinstance(optimizer, optim.SGD)) + decays_gradient


def _steps_all_at_once(group: Mapping[str, Any], device: torch.device) -> bool:
    """Whether the optimizer updates this group with foreach kernels, which hold all weights' temporaries at once."""
    foreach = group.get("foreach", False)
    return device.type != "cpu" if foreach is None else bool(foreach)
